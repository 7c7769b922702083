"""Phi-3 to Phi-4: Mistral, with a RoPE that may turn only the start of a head.

Q, K and V are stored as one matrix, and the MLP's gate and up projections as another.
"""

from jax_engine.model.architecture import Architecture
from jax_engine.model.config_fields import ConfigFields
from jax_engine.model.families import llama
from jax_engine.model.families.common import Family, base_architecture, with_windows
from jax_engine.model.rope import rope_settings, rope_type


def describe(config: ConfigFields) -> Architecture:
    config.require(layer_types=None)
    kind = rope_type(config)
    if kind in ("su", "yarn"):  # In this family, both are older names of longrope.
        config = config.with_values(rope_scaling=rope_settings(config) | {"rope_type": "longrope"})
    elif kind not in ("default", "longrope"):
        raise ValueError(f"rope_scaling or rope_parameters of type {kind!r} in config.json is not supported for phi3")
    return with_windows(base_architecture(config, rotary_factor=1), config, lambda _: True)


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
    "original_max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
}

FAMILY = Family("Phi3ForCausalLM", describe, WEIGHT_NAMES, DEFAULTS)
