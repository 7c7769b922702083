"""Qwen3.5's text model with Qwen2's mixture of experts in every layer."""

from jax_engine.model.architecture import Architecture
from jax_engine.model.config_fields import ConfigFields
from jax_engine.model.families import qwen2_moe, qwen3_5_text
from jax_engine.model.families.common import Family, with_experts


def describe(config: ConfigFields) -> Architecture:
    experts = qwen2_moe.read_shared_mixture(config, renormalized=True)
    # No layer keeps its plain MLP, so the config has no width for one.
    return with_experts(qwen3_5_text.describe(config.with_values(intermediate_size=1)), experts)


WEIGHT_NAMES = qwen3_5_text.WEIGHT_NAMES.with_layer(qwen2_moe.SHARED_MIXTURE_NAMES)

DEFAULTS = qwen3_5_text.DEFAULTS | {
    "hidden_size": 2048,
    "num_hidden_layers": 40,
    "num_key_value_heads": 2,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}

FAMILY = Family("Qwen3_5MoeForCausalLM", describe, WEIGHT_NAMES, DEFAULTS)
