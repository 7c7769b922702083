"""LFM2 and LFM2.5: most layers have a gated short convolution, and the others attention with a QK norm."""

from dataclasses import replace

from jax_engine.model.architecture import Architecture
from jax_engine.model.config_fields import ConfigFields
from jax_engine.model.families import llama
from jax_engine.model.families.common import Family, base_architecture, read_layer_types, with_attention
from jax_engine.model.mixers.short_convolution import ShortConvolutionKind
from jax_engine.model.weight_names import Spelling

_ATTENDS = {"conv": False, "full_attention": True, "attention": True}  # by an item of layer_types


def _mlp_width(config: ConfigFields) -> int:
    """The config may give the width of an MLP with no gate, which is then cut to keep as many weights."""
    width = config.size("intermediate_size")
    if not config.flag("block_auto_adjust_ff_dim", True):
        return width
    width = 2 * width // 3
    if config.values["block_ffn_dim_multiplier"] is None:
        return width
    multiple = config.size("block_multiple_of")
    scaled = int(config.number("block_ffn_dim_multiplier") * width)
    return -(-scaled // multiple) * multiple


def _listed_as_attention(config: ConfigFields, count: int) -> list[bool]:
    """Older configs list the indices of the attention layers. Without that list, every layer attends."""
    indices = config.values.get("full_attn_idxs")
    if indices is not None and not isinstance(indices, list):
        raise ValueError(f"full_attn_idxs in config.json must be a list, not {indices!r}")
    return [indices is None or index in indices for index in range(count)]


def describe(config: ConfigFields) -> Architecture:
    spelt_as_llama = config.with_values(
        intermediate_size=_mlp_width(config), rms_norm_eps=config.number("norm_eps"), hidden_act="silu"
    )
    architecture = with_attention(base_architecture(spelt_as_llama), qk_norm=True)
    count = len(architecture.layers)
    attends = read_layer_types(config, count, _ATTENDS) or _listed_as_attention(config, count)
    convolution = ShortConvolutionKind(
        channels=architecture.width, taps=config.size("conv_L_cache", lowest=2), bias=config.flag("conv_bias", False)
    )
    layers = tuple(
        layer if is_attention else replace(layer, mixer=convolution)
        for layer, is_attention in zip(architecture.layers, attends, strict=True)
    )
    return replace(architecture, layers=layers)


# Despite its name, embedding_norm follows the last layer.
_OUTER_NAMES = {**llama.WEIGHT_NAMES.outer, "final_norm": ["model.embedding_norm", "embedding_norm"]}
WEIGHT_NAMES = replace(llama.WEIGHT_NAMES, outer=_OUTER_NAMES).with_layer(
    {
        "attention_norm": ["operator_norm"],
        "attention.query_norm": ["self_attn.q_layernorm"],
        "attention.key_norm": ["self_attn.k_layernorm"],
        "attention.output": ["self_attn.out_proj"],
        "short_convolution.input": ["conv.in_proj"],
        "short_convolution.convolution": [Spelling("conv.conv", middle_axis=True)],
        "short_convolution.output": ["conv.out_proj"],
        "mlp_norm": ["ffn_norm"],
        "mlp.up": ["feed_forward.w1 feed_forward.w3"],
        "mlp.down": ["feed_forward.w2"],
    }
)

DEFAULTS = {
    "vocab_size": 65536,
    "hidden_size": 2560,
    "intermediate_size": 12288,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 128_000,
    "norm_eps": 1e-5,
    "tie_word_embeddings": True,
    "default_theta": 1e6,
    "conv_L_cache": 3,
    "block_multiple_of": 256,
    "block_ffn_dim_multiplier": 1.0,
}
ALIASES = {"tie_embedding": "tie_word_embeddings", "block_ff_dim": "intermediate_size"}

FAMILY = Family("Lfm2ForCausalLM", describe, WEIGHT_NAMES, DEFAULTS, ALIASES)
