"""What a family consists of, and the config keys and weight names that several families share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from jax_engine.kernels.interface import Fusion, Normalization
from jax_engine.model.architecture import Architecture, Experts, LayerKind
from jax_engine.model.config_fields import ConfigFields
from jax_engine.model.encoders.description import Tower
from jax_engine.model.mixers.attention import AttentionKind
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
    weight_names: WeightNames | Callable[[Architecture], WeightNames]  # a function, if they depend on the config
    defaults: Mapping[str, Any]  # transformers' values for keys that are missing. They do not replace a null.
    aliases: Mapping[str, str] = field(default_factory=dict)  # An alias in the config overrides the key it maps to.
    other_classes: tuple[str, ...] = ()  # that `architectures` may list instead


@dataclass(frozen=True)
class Wrapper:
    """A multimodal `model_type`, whose `text_config` describes its decoder."""

    class_name: str
    text_types: tuple[str, ...]  # the decoder's possible families, with the default first
    prefixes: tuple[tuple[str, str], ...]  # pairs of the start of a name in that family, and what stands for it here
    skipped: tuple[str, ...] = ()  # regular expressions for the tensors that the engine never runs, such as audio's
    default_text_config: Mapping[str, Any] = field(default_factory=dict)  # transformers', for a config that has none
    tower: Tower | None = None  # Its tensors are skipped too, if the model runs without images.


def read_layer_count(config: ConfigFields) -> int:
    if (layers := config.size("num_hidden_layers")) > MAX_LAYERS:
        raise ValueError(f"num_hidden_layers {layers} in config.json is above the limit of {MAX_LAYERS}")
    return layers


def base_architecture(config: ConfigFields, rotary_factor: float | None = None) -> Architecture:
    """A decoder with RMS norms, RoPE and a gated MLP, and with no biases, windows or experts.

    `rotary_factor` is as in `read_rope`.
    """
    width = config.size("hidden_size")
    heads = config.size("num_attention_heads")
    kv_heads = config.size("num_key_value_heads", heads)
    head_size = config.size("head_dim", width // heads)
    if heads % kv_heads:
        raise ValueError(f"num_key_value_heads {kv_heads} in config.json must divide num_attention_heads {heads}")
    if head_size % 2:
        raise ValueError(f"head_dim {head_size} in config.json must be even")
    layers = read_layer_count(config)
    max_length = config.size("max_position_embeddings", 2048)
    rope = read_rope(config, head_size, max_length, rotary_factor)
    attention = AttentionKind(heads, kv_heads, head_size, head_size**-0.5, rope)
    return Architecture(
        vocabulary=config.size("vocab_size"),
        width=width,
        layers=(LayerKind(attention, config.size("intermediate_size")),) * layers,
        mlp_fusion=Fusion(config.choice("hidden_act", ACTIVATIONS, "silu"), gated=True),
        max_length=max(max_length, rope.extended_length),
        norm=Normalization(config.number("rms_norm_eps", 1e-6)),
        tied_head=config.flag("tie_word_embeddings", False),
    )


def map_attention(architecture: Architecture, change: Callable[[int, AttentionKind], AttentionKind]) -> Architecture:
    """Replaces the mixer of each attention layer with `change(index, mixer)`."""
    layers = tuple(
        replace(layer, mixer=change(index, layer.mixer)) if isinstance(layer.mixer, AttentionKind) else layer
        for index, layer in enumerate(architecture.layers)
    )
    return replace(architecture, layers=layers)


def with_attention(architecture: Architecture, **changes: Any) -> Architecture:
    """Sets these fields of every attention layer."""
    return map_attention(architecture, lambda _, attention: replace(attention, **changes))


def with_attention_bias(architecture: Architecture, config: ConfigFields) -> Architecture:
    bias = config.flag("attention_bias", False)
    return with_attention(architecture, qkv_bias=bias, output_bias=bias)


def read_layer_types(config: ConfigFields, count: int, meanings: Mapping[str, Any]) -> list[Any] | None:
    """The meaning of each layer's item in `layer_types`, or None if the config has no such list."""
    if (layer_types := config.values.get("layer_types")) is None:
        return None
    if not isinstance(layer_types, list) or len(layer_types) != count:
        raise ValueError(f"layer_types in config.json must be a list of {count} items")
    return [ConfigFields({"layer_types": item}).choice("layer_types", meanings) for item in layer_types]


def with_windows(architecture: Architecture, config: ConfigFields, has_window: Callable[[int], bool]) -> Architecture:
    """Gives the sliding window to the layers that `layer_types` lists, or else to those that `has_window` picks."""
    count = len(architecture.layers)
    is_set = config.values.get("sliding_window") is not None
    windowed = read_layer_types(config, count, _HAS_WINDOW) or [is_set and has_window(index) for index in range(count)]

    def with_window(index: int, attention: AttentionKind) -> AttentionKind:
        return replace(attention, window=config.size("sliding_window")) if windowed[index] else attention

    return map_attention(architecture, with_window)


def read_experts(
    config: ConfigFields, count_key: str, width_key: str, renormalized: bool, per_token_key: str = "num_experts_per_tok"
) -> Experts:
    """A mixture with no options. The keys are the config's for the number of experts and for their width."""
    experts = Experts(config.size(count_key), config.size(per_token_key), config.size(width_key), renormalized)
    if experts.per_token > experts.count:
        raise ValueError(f"{per_token_key} {experts.per_token} in config.json is more than the {experts.count} experts")
    return experts


def with_experts(
    architecture: Architecture, experts: Experts, has_experts: Callable[[int], bool] = lambda _: True
) -> Architecture:
    """Replaces the MLP with the mixture, in the layers whose index `has_experts` picks."""
    layers = tuple(
        replace(layer, mlp_width=0, experts=experts) if has_experts(index) else layer
        for index, layer in enumerate(architecture.layers)
    )
    return replace(architecture, layers=layers)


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
