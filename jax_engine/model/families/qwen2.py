"""Qwen2: Llama with biases on Q, K and V, and an optional sliding window on the later layers."""

from collections.abc import Callable

from jax_engine.model.architecture import Architecture
from jax_engine.model.config_fields import ConfigFields
from jax_engine.model.families import llama
from jax_engine.model.families.common import Family, base_architecture, with_attention, with_windows


def windowed_architecture(config: ConfigFields, has_window: Callable[[int, int], bool]) -> Architecture:
    """The base of every Qwen. Each has its own rule, `has_window(layer, max_window_layers)`, for the window."""
    enabled = config.flag("use_sliding_window", False)
    boundary = config.size("max_window_layers", 28, lowest=0)
    architecture = with_windows(
        base_architecture(config), config, lambda index: enabled and has_window(index, boundary)
    )
    if not enabled and architecture.window:
        raise ValueError("layer_types in config.json has sliding_attention, but use_sliding_window is false")
    return architecture


def describe(config: ConfigFields) -> Architecture:
    architecture = windowed_architecture(config, lambda index, boundary: index >= boundary)
    return with_attention(architecture, qkv_bias=True)


DEFAULTS = {
    "vocab_size": 151936,
    "hidden_size": 4096,
    "intermediate_size": 22016,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
}

FAMILY = Family("Qwen2ForCausalLM", describe, llama.WEIGHT_NAMES, DEFAULTS)
