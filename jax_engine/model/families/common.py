"""What a family consists of, and the config keys and weight names that several families share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from jax_engine.kernels.interface import Fusion, Normalization
from jax_engine.model.architecture import Architecture, Experts, LayerKind
from jax_engine.model.config_fields import ConfigFields
from jax_engine.model.rope import read_rope
from jax_engine.model.weight_names import WeightNames

MAX_LAYERS = 4096
_TANH_GELUS = ("gelu_new", "gelu_pytorch_tanh", "gelu_python_tanh", "gelu_fast", "gelu_accurate")
ACTIVATIONS = {"silu": "silu", "swish": "silu"} | dict.fromkeys(_TANH_GELUS, "gelu_tanh")
_HAS_WINDOW = {"full_attention": False, "sliding_attention": True, "attention": False}  # by an item of layer_types


@dataclass(frozen=True)
class Family:
    """Everything that the engine knows about one `model_type`."""

    class_name: str  # the class of transformers that config.json lists under `architectures`
    describe: Callable[[ConfigFields], Architecture]  # It reads the config after the defaults and aliases are applied.
    weight_names: WeightNames
    defaults: Mapping[str, Any]  # transformers' values for keys that are missing. They do not replace a null.
    aliases: Mapping[str, str] = field(default_factory=dict)  # An alias in the config overrides the key it maps to.


def base_architecture(config: ConfigFields) -> Architecture:
    """A decoder with RMS norms, RoPE and a gated MLP, and with no biases, windows or experts."""
    width = config.size("hidden_size")
    heads = config.size("num_attention_heads")
    kv_heads = config.size("num_key_value_heads", heads)
    head_size = config.size("head_dim", width // heads)
    if heads % kv_heads:
        raise ValueError(f"num_key_value_heads {kv_heads} in config.json must divide num_attention_heads {heads}")
    if head_size % 2:
        raise ValueError(f"head_dim {head_size} in config.json must be even")
    if (layers := config.size("num_hidden_layers")) > MAX_LAYERS:
        raise ValueError(f"num_hidden_layers {layers} in config.json is above the limit of {MAX_LAYERS}")
    max_length = config.size("max_position_embeddings", 2048)
    rope = read_rope(config, head_size, max_length)
    return Architecture(
        vocabulary=config.size("vocab_size"),
        width=width,
        layers=(LayerKind(rope),) * layers,
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        mlp_width=config.size("intermediate_size"),
        mlp_fusion=Fusion(config.choice("hidden_act", ACTIVATIONS, "silu"), gated=True),
        max_length=max(max_length, rope.extended_length),
        norm=Normalization(config.number("rms_norm_eps", 1e-6)),
        attention_scale=head_size**-0.5,
        tied_head=config.flag("tie_word_embeddings", False),
    )


def with_attention_bias(architecture: Architecture, config: ConfigFields) -> Architecture:
    bias = config.flag("attention_bias", False)
    return replace(architecture, qkv_bias=bias, output_bias=bias)


def with_windows(architecture: Architecture, config: ConfigFields, has_window: Callable[[int], bool]) -> Architecture:
    """Gives the sliding window to the layers that `layer_types` lists, or else to those that `has_window` picks."""
    count = len(architecture.layers)
    layer_types = config.values.get("layer_types")
    if layer_types is None:
        windowed = [has_window(index) and config.values.get("sliding_window") is not None for index in range(count)]
    elif isinstance(layer_types, list) and len(layer_types) == count:
        windowed = [ConfigFields({"layer_types": item}).choice("layer_types", _HAS_WINDOW) for item in layer_types]
    else:
        raise ValueError(f"layer_types in config.json must be a list of {count} items")
    layers = tuple(
        replace(layer, window=config.size("sliding_window")) if is_windowed else layer
        for layer, is_windowed in zip(architecture.layers, windowed, strict=True)
    )
    return replace(architecture, layers=layers)


def with_experts(
    architecture: Architecture,
    config: ConfigFields,
    count_key: str,
    width: int,
    renormalized: bool,
    shared_width: int = 0,
) -> Architecture:
    """Replaces every layer's MLP with a mixture. `count_key` is the config's key for the number of experts."""
    count = config.size(count_key)
    experts = Experts(count, config.size("num_experts_per_tok"), width, renormalized, shared_width)
    if experts.per_token > count:
        raise ValueError(f"num_experts_per_tok {experts.per_token} in config.json is more than the {count} experts")
    return replace(architecture, layers=tuple(replace(layer, experts=experts) for layer in architecture.layers))


def _in_either_block(*spellings: str) -> list[str]:
    """transformers 5 renames a mixture's block, so each spelling is accepted under both of its names."""
    blocks = ("mlp", "block_sparse_moe")
    return [" ".join(f"{block}.{name}" for name in spelling.split()) for spelling in spellings for block in blocks]


# A mixture adds these to a layer's weight names. transformers can save the experts one by one or stacked.
MIXTURE_NAMES = {
    "mlp.router": _in_either_block("gate", "router.layer", "router"),
    "mlp.experts.up": _in_either_block(
        "experts.{expert}.gate_proj experts.{expert}.up_proj",
        "experts.{expert}.w1 experts.{expert}.w3",
        "experts.gate_up_proj",
        "input_linear",
    ),
    "mlp.experts.down": _in_either_block(
        "experts.{expert}.down_proj", "experts.{expert}.w2", "experts.down_proj", "output_linear"
    ),
}
