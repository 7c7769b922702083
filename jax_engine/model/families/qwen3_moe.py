"""Qwen3-MoE: Qwen3 with routed experts."""

from jax_engine.model.architecture import Architecture
from jax_engine.model.config_fields import ConfigFields
from jax_engine.model.families import qwen2, qwen2_moe, qwen3
from jax_engine.model.families.common import MIXTURE_NAMES, Family, read_experts, with_attention, with_attention_bias


def describe(config: ConfigFields) -> Architecture:
    # transformers puts this family's window on every layer or on none, whatever layer_types says.
    architecture = qwen2.windowed_architecture(config.with_values(layer_types=None), lambda index, boundary: True)
    architecture = with_attention(with_attention_bias(architecture, config), qk_norm=True)
    experts = read_experts(config, "num_local_experts", "moe_intermediate_size", config.flag("norm_topk_prob", False))
    return qwen2_moe.with_sparse_layers(architecture, config, experts)


WEIGHT_NAMES = qwen3.WEIGHT_NAMES.with_layer(MIXTURE_NAMES)

DEFAULTS = qwen2.DEFAULTS | {
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 24,
    "num_key_value_heads": 4,
    "num_local_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
}

FAMILY = Family("Qwen3MoeForCausalLM", describe, WEIGHT_NAMES, DEFAULTS, aliases={"num_experts": "num_local_experts"})
