"""Qwen3: Qwen2 with a norm on each head's query and key, and with biases only if the config asks for them."""

from jax_engine.model.architecture import Architecture
from jax_engine.model.config_fields import ConfigFields
from jax_engine.model.families import llama, qwen2
from jax_engine.model.families.common import Family, with_attention, with_attention_bias


def describe(config: ConfigFields) -> Architecture:
    architecture = with_attention_bias(qwen2.describe(config), config)
    return with_attention(architecture, qk_norm=True)


WEIGHT_NAMES = llama.WEIGHT_NAMES.with_layer(
    {
        "attention.query_norm": ["self_attn.q_norm"],
        "attention.key_norm": ["self_attn.k_norm"],
    }
)

DEFAULTS = qwen2.DEFAULTS | {"head_dim": 128}

FAMILY = Family("Qwen3ForCausalLM", describe, WEIGHT_NAMES, DEFAULTS)
