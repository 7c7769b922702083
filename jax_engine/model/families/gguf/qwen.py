"""The Qwens, from Qwen2 to Qwen3.5."""

from functools import partial

import numpy as np

from jax_engine.model.families.gguf.common import (
    NAMES,
    Config,
    GgufFamily,
    Metadata,
    Reordering,
    base_config,
    deinterleaved,
    expert_counts,
    joined,
)
from jax_engine.model.mixers.attention import AttentionKind
from jax_engine.model.mixers.delta_net import DeltaNetKind
from jax_engine.model.mixers.interface import MixerKind
from jax_engine.model.weight_names import Spelling


def _experts(metadata: Metadata, renormalized: bool) -> Config:
    """A file does not say whether the chosen experts' weights sum to 1, so a family has its published models' way."""
    return expert_counts(metadata, "num_experts") | {
        "moe_intermediate_size": metadata.largest("expert_feed_forward_length"),
        "shared_expert_intermediate_size": metadata.size("expert_shared_feed_forward_length", 0, lowest=0),
        "norm_topk_prob": renormalized,
    }


def _qwen2_moe(metadata: Metadata) -> Config:
    config = base_config(metadata, "qwen2_moe")
    return config | _experts(metadata, renormalized=False) | {"qkv_bias": config["attention_bias"]}


def _qwen3_moe(metadata: Metadata) -> Config:
    return base_config(metadata, "qwen3_moe") | _experts(metadata, renormalized=True)


def _hybrid(metadata: Metadata, model_type: str) -> Config:
    heads = metadata.size("ssm.time_step_rank")
    config = base_config(metadata, model_type) | {
        "linear_conv_kernel_dim": metadata.size("ssm.conv_kernel"),
        "linear_key_head_dim": metadata.size("ssm.state_size"),
        "linear_num_key_heads": metadata.size("ssm.group_count"),
        "linear_num_value_heads": heads,
        "linear_value_head_dim": metadata.size("ssm.inner_size") // heads,
        "full_attention_interval": metadata.size("full_attention_interval", 4),
    }
    if "attention.recurrent_layers" in metadata.values:
        recurrent = metadata.by_layer("attention.recurrent_layers")
        config["layer_types"] = ["linear_attention" if is_recurrent else "full_attention" for is_recurrent in recurrent]
    return config if model_type == "qwen3_5_text" else config | _experts(metadata, renormalized=True)


def _gates_by_head(attention: AttentionKind) -> Reordering:
    """Each head's query is followed by its gate."""
    queries = deinterleaved(attention.heads, [attention.head_size] * 2)
    keys_and_values = np.arange(2 * attention.kv_heads * attention.head_size)
    return Reordering({"attn_q": queries, "attn_qkv": joined(queries, keys_and_values)})


def _qwen3_next_order(mixer: MixerKind) -> Reordering:
    if isinstance(mixer, AttentionKind):
        return _gates_by_head(mixer)
    assert isinstance(mixer, DeltaNetKind)
    return Reordering({"ssm_ba": deinterleaved(mixer.key_heads, [mixer.heads // mixer.key_heads] * 2)})


def _qwen3_5_order(mixer: MixerKind) -> Reordering:
    """The stored value heads cycle through the key heads, where transformers keeps each key head's together."""
    if isinstance(mixer, AttentionKind):
        return _gates_by_head(mixer)
    assert isinstance(mixer, DeltaNetKind)
    if (turns := mixer.heads // mixer.key_heads) == 1:
        return Reordering()
    heads = deinterleaved(turns, [1] * mixer.key_heads)
    values = deinterleaved(turns, [mixer.value_size] * mixer.key_heads)
    channels = joined(np.arange(2 * mixer.key_heads * mixer.key_size), values)
    rows = dict.fromkeys(("ssm_beta", "ssm_alpha", "ssm_a", "ssm_dt"), heads)
    rows |= {"attn_qkv": channels, "ssm_conv1d": channels, "attn_gate": values}
    rows |= {"attn_qkv_gate": joined(channels, values), "ssm_beta_alpha": joined(heads, heads)}
    return Reordering(rows, columns={"ssm_out": values})


_HYBRID_NAMES = NAMES.with_layer(
    {
        "attention.query_key_value": [Spelling("attn_q attn_k attn_v", counts=(2, 1, 1)), "attn_qkv"],
        "delta_net.input": [
            Spelling("attn_qkv attn_gate ssm_beta ssm_alpha", counts=(3, 1, 1, 1)),
            Spelling("attn_qkv attn_gate ssm_ba", counts=(3, 1, 2)),
            Spelling("attn_qkv_gate ssm_beta_alpha", counts=(4, 2)),
        ],
        "delta_net.convolution": ["ssm_conv1d"],
        "delta_net.recurrence": [Spelling("ssm_a ssm_dt.bias", bare=True)],
        "delta_net.gated_norm": ["ssm_norm"],
        "delta_net.output": ["ssm_out"],
    }
)

FAMILIES = {
    "qwen2": GgufFamily(partial(base_config, model_type="qwen2")),
    "qwen2moe": GgufFamily(_qwen2_moe),
    "qwen3": GgufFamily(partial(base_config, model_type="qwen3")),
    "qwen3moe": GgufFamily(_qwen3_moe),
    "qwen3next": GgufFamily(partial(_hybrid, model_type="qwen3_next"), _HYBRID_NAMES, _qwen3_next_order),
    "qwen35": GgufFamily(partial(_hybrid, model_type="qwen3_5_text"), _HYBRID_NAMES, _qwen3_5_order),
    "qwen35moe": GgufFamily(partial(_hybrid, model_type="qwen3_5_moe_text"), _HYBRID_NAMES, _qwen3_5_order),
}
