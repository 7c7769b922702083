"""SmolLM3: Llama, in which every fourth layer has no RoPE."""

from dataclasses import replace

from jax_engine.model.architecture import Architecture
from jax_engine.model.config_fields import ConfigFields
from jax_engine.model.families import llama
from jax_engine.model.families.common import Family, base_architecture, map_attention, with_attention_bias, with_windows
from jax_engine.model.rope import NO_ROPE


def _layers_with_rope(config: ConfigFields, count: int) -> list[bool]:
    """Despite its name, `no_rope_layers` has a 1 for each layer that has RoPE."""
    if (listed := config.values.get("no_rope_layers")) is None:
        interval = config.size("no_rope_layer_interval", 4)
        return [(index + 1) % interval > 0 for index in range(count)]
    if not isinstance(listed, list) or len(listed) < count or any(item not in (0, 1) for item in listed):
        raise ValueError(f"no_rope_layers in config.json must be a list with a 0 or a 1 for each of the {count} layers")
    return [item == 1 for item in listed[:count]]


def describe(config: ConfigFields) -> Architecture:
    architecture = with_attention_bias(base_architecture(config), config)
    has_rope = _layers_with_rope(config, len(architecture.layers))
    architecture = map_attention(
        architecture, lambda index, attention: attention if has_rope[index] else replace(attention, rope=NO_ROPE)
    )
    uses_windows = config.flag("use_sliding_window", False)
    architecture = with_windows(architecture, config, lambda index: uses_windows and not has_rope[index])
    if architecture.window and not uses_windows:
        raise ValueError("layer_types in config.json has sliding_attention, but use_sliding_window is false")
    return replace(architecture, mlp_bias=config.flag("mlp_bias", False))


DEFAULTS = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 11008,
    "num_hidden_layers": 36,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "max_position_embeddings": 32768,
    "tie_word_embeddings": True,
    "default_theta": 2e6,
}

FAMILY = Family("SmolLM3ForCausalLM", describe, llama.WEIGHT_NAMES, DEFAULTS)
