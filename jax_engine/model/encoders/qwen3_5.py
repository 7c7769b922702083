"""Qwen3.5's vision transformer, which takes a whole image of any size. The decoder's RoPE follows the image's grid."""

from math import isqrt

from jax_engine.kernels.interface import Fusion, Normalization
from jax_engine.model.config_fields import ConfigFields
from jax_engine.model.encoders.description import (
    CHANNELS,
    GridRope,
    ImageEncoding,
    Patches,
    Positions,
    Projector,
    Tower,
    even_head_size,
    grid_theta,
    layer_names,
    names_under,
    vision_config,
)
from jax_engine.model.families.common import ACTIVATIONS, read_layer_count
from jax_engine.model.rope import rope_settings
from jax_engine.model.weight_names import Spelling, Table

_DEFAULTS = {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16, "patch_size": 16}
_DEFAULTS |= {"spatial_merge_size": 2, "temporal_patch_size": 2, "num_position_embeddings": 2304}
_LAYER_NAMES = {
    "attention_norm": "norm1",
    "query_key_value": "attn.qkv",
    "output": "attn.proj",
    "mlp_norm": "norm2",
    "up": "mlp.linear_fc1",
    "down": "mlp.linear_fc2",
}


def _rope_axes(text: ConfigFields) -> tuple[int, ...]:
    """The axes take turns. Once the row or the column has had its share of the frequencies, time takes its turns."""
    rope = ConfigFields(rope_settings(text), "the RoPE settings of config.json")
    rope.require(mrope_interleaved=True)
    shares = rope.values.get("mrope_section", [11, 11, 10])
    if not isinstance(shares, list) or len(shares) != 3 or any(type(share) is not int for share in shares):
        raise ValueError(f"mrope_section in {rope.place} must be a list of 3 integers, not {shares!r}")
    frequencies = int(text.size("head_dim") * rope.number("partial_rotary_factor", 0.25)) // 2
    return tuple(index % 3 if index // 3 < shares[index % 3] else 0 for index in range(frequencies))


def _describe(config: ConfigFields, text: ConfigFields) -> ImageEncoding:
    vision = vision_config(config, _DEFAULTS)
    vision.require(in_channels=CHANNELS, deepstack_visual_indexes=[])
    width = vision.size("hidden_size")
    heads = vision.size("num_heads")
    head_size = even_head_size(width, heads)
    positions = vision.size("num_position_embeddings")
    if isqrt(positions) ** 2 != positions:
        raise ValueError(f"num_position_embeddings {positions} in {vision.place} must be a square")
    return ImageEncoding(
        patches=Patches(vision.size("patch_size"), frames=vision.size("temporal_patch_size")),
        merge=vision.size("spatial_merge_size"),
        positions=Positions("bilinear", isqrt(positions)),
        width=width,
        depth=read_layer_count(vision.with_values(num_hidden_layers=vision.size("depth"))),
        heads=heads,
        head_size=head_size,
        attention_scale=head_size**-0.5,
        mlp_width=vision.size("intermediate_size"),
        mlp_fusion=Fusion(vision.choice("hidden_act", ACTIVATIONS | {"gelu": "gelu"}, "gelu_pytorch_tanh")),
        norm=Normalization(1e-6, centred=True),
        projector=Projector(final_norm=True, averages=False, is_mlp=True),
        rope=GridRope(grid_theta(vision, 10_000)),
        rope_axes=_rope_axes(text),
    )


def _weight_names(encoding: ImageEncoding) -> Table:
    patches = encoding.patches
    kernel = (encoding.width, CHANNELS, patches.frames, patches.size, patches.size)
    names: dict[str, str | Spelling] = {
        "embedder.projection": Spelling("patch_embed.proj", stored_as=kernel),
        "embedder.positions": "pos_embed",
        "projector.final_norm": "merger.norm",
        "projector.up": "merger.linear_fc1",
        "projector.output": "merger.linear_fc2",
    }
    return names_under(("model.visual.", "visual."), names | layer_names("blocks", encoding.depth, _LAYER_NAMES))


TOWER = Tower(_describe, _weight_names, r"^(model\.)?visual\.")
