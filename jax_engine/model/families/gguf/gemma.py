"""Gemma 3 and Gemma 4."""

from dataclasses import replace

from jax_engine.model.architecture import Architecture
from jax_engine.model.families.gguf.common import (
    NAMES,
    ROPE_DIVISORS,
    Config,
    GgufFamily,
    Metadata,
    base_config,
    fraction,
)
from jax_engine.model.mixers.attention import AttentionKind
from jax_engine.model.weight_names import Spelling

_LAYERS_OF_GEMMA3_27B = 62
_STOPPED = 1e29  # A larger divisor stands for a pair of features that does not turn.


def _gemma(metadata: Metadata, model_type: str) -> Config:
    """The keys that both generations have."""
    config = base_config(metadata, model_type)
    window = metadata.size("attention.sliding_window", 0, lowest=0)
    key = "attention.sliding_window_pattern"
    if isinstance(metadata.values.get(key), list):
        is_local = [bool(item) for item in metadata.by_layer(key)]
    else:
        is_local = [window > 0 and (index + 1) % metadata.size(key, 6) > 0 for index in range(metadata.layers)]
    local_rope = {"rope_type": "default", "rope_theta": metadata.number("rope.freq_base_swa", 10_000)}
    if config.pop("partial_rotary_factor") != 1:
        raise ValueError(f"rope.dimension_count in {metadata.place} must be a whole head")
    return config | {
        "sliding_window": window or None,
        "layer_types": ["sliding_attention" if local else "full_attention" for local in is_local],
        "rope_parameters": {"full_attention": config["rope_parameters"], "sliding_attention": local_rope},
        "final_logit_softcapping": metadata.values.get("final_logit_softcapping") or None,
    }


def _gemma3(metadata: Metadata) -> Config:
    """A file lacks the scale of the scores. As in llama.cpp, the one model that differs is told by its depth."""
    config = _gemma(metadata, "gemma3_text")
    is_27b = metadata.layers == _LAYERS_OF_GEMMA3_27B
    scalar = config["hidden_size"] // config["num_attention_heads"] if is_27b else config["head_dim"]
    return config | {"query_pre_attn_scalar": scalar}


def _proportional_rope(metadata: Metadata, rope: Config) -> Config:
    divisors = rope.get("divisors", [1])
    turning = divisors.count(1)
    if not all(divisor > _STOPPED for divisor in divisors[turning:]):
        raise ValueError(f"the tensor {ROPE_DIVISORS!r} in {metadata.place} must leave or stop each frequency")
    proportion = fraction(turning, len(divisors))
    return {"rope_type": "proportional", "rope_theta": rope["rope_theta"], "partial_rotary_factor": proportion}


def _gemma4(metadata: Metadata) -> Config:
    config = _gemma(metadata, "gemma4_text")
    ropes = config["rope_parameters"]
    metadata.shape(ROPE_DIVISORS, axes=1)
    ropes["full_attention"] = _proportional_rope(metadata, ropes["full_attention"])
    kv_heads = metadata.by_layer("attention.head_count_kv")
    local_size = metadata.head_size("attention.key_length_swa")
    metadata.require(**{"rope.dimension_count_swa": local_size})
    sizes = {"full_attention": config["head_dim"], "sliding_attention": local_size}
    mlp_widths = metadata.by_layer("feed_forward_length")
    config |= {
        "per_layer_config": {
            str(index): {"head_dim": sizes[layer_type], "num_key_value_heads": kv_heads[index]}
            for index, layer_type in enumerate(config["layer_types"])
        },
        "intermediate_size": mlp_widths[0],
        "use_double_wide_mlp": mlp_widths[-1] != mlp_widths[0],
        "attention_k_eq_v": metadata.layers_with("attn_k.weight") != metadata.layers_with("attn_v.weight"),
        "num_kv_shared_layers": metadata.size("attention.shared_kv_layers", 0, lowest=0),
        "hidden_size_per_layer_input": metadata.size("embedding_length_per_layer_input", 0, lowest=0),
    }
    if config["hidden_size_per_layer_input"]:
        config["vocab_size_per_layer_input"] = metadata.shape("per_layer_token_embd.weight", axes=2)[0]
    if not metadata.values.get("expert_count"):
        return config
    return config | {
        "enable_moe_block": True,
        "num_experts": metadata.size("expert_count"),
        "top_k_experts": metadata.largest("expert_used_count"),
        "moe_intermediate_size": metadata.largest("expert_feed_forward_length"),
    }


def _unused_keys_and_values(architecture: Architecture) -> list[str]:
    """Files hold projections of keys and values even in the layers that read another's."""
    return [
        rf"^blk\.{index}\.attn_(k|v|k_norm)\."
        for index, mixer in enumerate(architecture.mixers)
        if isinstance(mixer, AttentionKind) and mixer.kv_layer is not None
    ]


_GEMMA3_NAMES = NAMES.with_layer(
    {"attention_output_norm": ["post_attention_norm"], "mlp_norm": ["ffn_norm"], "mlp_output_norm": ["post_ffw_norm"]}
)
_PER_LAYER_NAMES = {
    "layer_embedding.table": ["per_layer_token_embd"],
    "layer_embedding.projection": ["per_layer_model_proj"],
    "layer_embedding.norm": ["per_layer_proj_norm"],
}
_GEMMA4_NAMES = replace(_GEMMA3_NAMES, outer={**NAMES.outer, **_PER_LAYER_NAMES}).with_layer(
    {
        "input_gate.gate": ["inp_gate"],
        "input_gate.output": ["proj"],
        "input_gate.output_norm": ["post_norm"],
        "scale": ["layer_output_scale"],
        "mlp.shared.up": ["ffn_gate ffn_up"],
        "mlp.shared.down": ["ffn_down"],
        "mlp.shared_output_norm": ["post_ffw_norm_1"],
        "mlp.router_norm": [Spelling("ffn_gate_inp.scale", bare=True)],
        "mlp.expert_scales": [Spelling("ffn_down_exps.scale", bare=True)],
        "mlp.experts_norm": ["pre_ffw_norm_2"],
        "mlp.experts_output_norm": ["post_ffw_norm_2"],
    }
)
_GEMMA4_MARKERS = (
    *("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>"),
    *("<|tool_response>", "<tool_response|>", '<|"|>'),
)

FAMILIES = {
    "gemma3": GgufFamily(_gemma3, _GEMMA3_NAMES),
    "gemma4": GgufFamily(_gemma4, _GEMMA4_NAMES, unused=_unused_keys_and_values, special_tokens=_GEMMA4_MARKERS),
}
