"""GLM-4.5 and its successors: attention whose RoPE turns half of a head, and DeepSeek's experts."""

from dataclasses import replace

from jax_engine.model.architecture import Architecture
from jax_engine.model.config_fields import ConfigFields
from jax_engine.model.families import qwen3
from jax_engine.model.families.common import (
    MAX_LAYERS,
    MIXTURE_NAMES,
    Family,
    base_architecture,
    read_experts,
    with_attention,
    with_experts,
)
from jax_engine.model.weight_names import Spelling, WeightNames


def read_router_groups(config: ConfigFields, count: int, per_token: int) -> tuple[int, int]:
    groups = config.size("n_group")
    top_groups = config.size("topk_group")
    if count % groups:
        raise ValueError(f"n_group {groups} in config.json must divide the {count} experts")
    if top_groups > groups:
        raise ValueError(f"topk_group {top_groups} in config.json is more than n_group {groups}")
    if per_token > (candidates := top_groups * count // groups):
        raise ValueError(
            f"num_experts_per_tok {per_token} in config.json is more than the {candidates} experts in topk_group groups"
        )
    return groups, top_groups


def with_sigmoid_experts(architecture: Architecture, config: ConfigFields) -> Architecture:
    """Puts DeepSeek's mixture in all but the first layers, and counts the draft layers that follow the last."""
    config.require(scoring_func="sigmoid", topk_method="noaux_tc", moe_layer_freq=1)
    experts = read_experts(config, "n_routed_experts", "moe_intermediate_size", config.flag("norm_topk_prob", False))
    experts = replace(
        experts,
        shared_width=experts.width * config.size("n_shared_experts", 0, lowest=0),
        sigmoid_groups=read_router_groups(config, experts.count, experts.per_token),
        scale=config.number("routed_scaling_factor"),
    )
    dense_layers = config.size("first_k_dense_replace", lowest=0)
    architecture = with_experts(architecture, experts, lambda index: index >= dense_layers)
    return replace(architecture, draft_layers=min(config.size("num_mtp_layers", 0, lowest=0), MAX_LAYERS))


def describe(config: ConfigFields) -> Architecture:
    architecture = with_attention(
        base_architecture(config, rotary_factor=0.5),
        qkv_bias=config.flag("attention_bias", False),
        qk_norm=config.flag("use_qk_norm", False),
    )
    return with_sigmoid_experts(architecture, config)


_NAMES = qwen3.WEIGHT_NAMES.with_layer(
    {
        **MIXTURE_NAMES,
        "mlp.choice_bias": [Spelling("mlp.gate.e_score_correction_bias", bare=True)],
        "mlp.shared.up": ["mlp.shared_experts.gate_proj mlp.shared_experts.up_proj"],
        "mlp.shared.down": ["mlp.shared_experts.down_proj"],
    }
)


def weight_names(architecture: Architecture) -> WeightNames:
    first = len(architecture.layers)
    drafts = range(first, first + architecture.draft_layers)
    return _NAMES.skipping(*(rf"^(model\.)?layers\.{index}\." for index in drafts))


DEFAULTS = {
    "vocab_size": 151552,
    "hidden_size": 4096,
    "intermediate_size": 10944,
    "num_hidden_layers": 46,
    "num_attention_heads": 96,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "first_k_dense_replace": 1,
    "n_routed_experts": 128,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 1408,
    "n_group": 1,
    "topk_group": 1,
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.0,
    "num_mtp_layers": 1,
}
ALIASES = {"num_local_experts": "n_routed_experts", "num_nextn_predict_layers": "num_mtp_layers"}

FAMILY = Family("Glm4MoeForCausalLM", describe, weight_names, DEFAULTS, ALIASES)
