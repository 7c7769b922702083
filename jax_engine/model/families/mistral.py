"""Mistral: Llama with a sliding window on every layer."""

from jax_engine.model.architecture import Architecture
from jax_engine.model.config_fields import ConfigFields
from jax_engine.model.families import llama
from jax_engine.model.families.common import Family, base_architecture, with_windows


def describe(config: ConfigFields) -> Architecture:
    return with_windows(base_architecture(config), config, lambda _: True)


DEFAULTS = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
}

FAMILY = Family("MistralForCausalLM", describe, llama.WEIGHT_NAMES, DEFAULTS)
