"""Phi-3: Mistral, with Q, K and V stored as one matrix, and the MLP's gate and up projections as another."""

from jax_engine.model.architecture import Architecture
from jax_engine.model.config_fields import ConfigFields
from jax_engine.model.families import llama, mistral
from jax_engine.model.families.common import Family
from jax_engine.model.rope import rope_type


def describe(config: ConfigFields) -> Architecture:
    config.require(layer_types=None)
    # In this family even "yarn" means a RoPE that depends on the sequence's length so far.
    if (kind := rope_type(config)) != "default":
        raise ValueError(f"rope_scaling or rope_parameters of type {kind!r} in config.json is not supported for phi3")
    return mistral.describe(config)


WEIGHT_NAMES = llama.WEIGHT_NAMES.with_layer(
    {
        "attention.query_key_value": ["self_attn.qkv_proj"],
        "mlp.up": ["mlp.gate_up_proj"],
    }
)

DEFAULTS = {
    "vocab_size": 32064,
    "hidden_size": 3072,
    "intermediate_size": 8192,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
}

FAMILY = Family("Phi3ForCausalLM", describe, WEIGHT_NAMES, DEFAULTS)
