"""Gemma 4's vision transformer, whose layers are like its decoder's. It takes a whole image, at its own aspect."""

from jax_engine.kernels.interface import Fusion, Normalization
from jax_engine.model.config_fields import ConfigFields
from jax_engine.model.encoders.description import (
    GridRope,
    ImageEncoding,
    Patches,
    Positions,
    Projector,
    Tower,
    grid_theta,
    layer_names,
    names_under,
    vision_config,
)
from jax_engine.model.families.common import ACTIVATIONS, read_layer_count
from jax_engine.model.weight_names import Spelling, Table

_DEFAULTS = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 16, "num_attention_heads": 12}
_DEFAULTS |= {"num_key_value_heads": 12, "head_dim": 64, "pooling_kernel_size": 3, "patch_size": 16}
_DEFAULTS |= {"position_embedding_size": 10240}
_NORM_NAMES = {
    "attention_norm": "input_layernorm",
    "query_norm": "self_attn.q_norm",
    "key_norm": "self_attn.k_norm",
    "attention_output_norm": "post_attention_layernorm",
    "mlp_norm": "pre_feedforward_layernorm",
    "mlp_output_norm": "post_feedforward_layernorm",
}
_PROJECTIONS = {
    "query_key_value": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "output": ("self_attn.o_proj",),
    "up": ("mlp.gate_proj", "mlp.up_proj"),
    "down": ("mlp.down_proj",),
}


def _padding_token(text: ConfigFields) -> int:
    if (token := text.size("pad_token_id", 0, lowest=0)) >= text.size("vocab_size"):
        raise ValueError(f"pad_token_id {token} in config.json is not in the vocabulary")
    return token


def _describe(config: ConfigFields, text: ConfigFields) -> ImageEncoding:
    vision = vision_config(config, _DEFAULTS)
    width = vision.size("hidden_size")
    heads = vision.size("num_attention_heads")
    vision.require(num_key_value_heads=heads)
    norm = Normalization(vision.number("rms_norm_eps", 1e-6))
    return ImageEncoding(
        patches=Patches(vision.size("patch_size"), channels_last=True, centred=True),
        merge=vision.size("pooling_kernel_size"),
        positions=Positions("axes", vision.size("position_embedding_size")),
        width=width,
        depth=read_layer_count(vision),
        heads=heads,
        head_size=vision.size("head_dim"),
        attention_scale=1,
        mlp_width=vision.size("intermediate_size"),
        mlp_fusion=Fusion(vision.choice("hidden_activation", ACTIVATIONS, "gelu_pytorch_tanh"), gated=True),
        norm=norm,
        projector=Projector(
            final_norm=False,
            averages=True,
            scale=width**0.5,
            standardizes=vision.flag("standardize", False),
            norm=norm,
            has_gains=False,
        ),
        rope=GridRope(grid_theta(vision, 100), by_axis=True),
        bias=False,
        head_norms=True,
        output_norms=True,
        clips=vision.flag("use_clipped_linears", False),
        two_way_layers="window" if text.values.get("use_bidirectional_attention") == "vision" else "none",
        padding_token=_padding_token(text),
    )


def _projection_names(clips: bool) -> dict[str, str | Spelling]:
    if not clips:
        return {path: " ".join(f"{name}.linear" for name in names) for path, names in _PROJECTIONS.items()}
    table: dict[str, str | Spelling] = {}
    for path, names in _PROJECTIONS.items():
        table |= {f"{path}.linears.{index}": f"{name}.linear" for index, name in enumerate(names)}
        for bounds, ending in (("lower", "min"), ("upper", "max")):
            scalars = " ".join(f"{name}.{side}_{ending}" for name in names for side in ("input", "output"))
            table[f"{path}.{bounds}"] = Spelling(scalars, bare=True, stored_as=())
    return table


def _weight_names(encoding: ImageEncoding) -> Table:
    tower: dict[str, str | Spelling] = {
        "embedder.projection": "patch_embedder.input_proj",
        "embedder.positions": Spelling(
            "patch_embedder.position_embedding_table", bare=True, stored_as=(2, encoding.positions.side, encoding.width)
        ),
        "projector.standardization": Spelling("std_bias std_scale", bare=True),
    }
    tower |= layer_names("encoder.layers", encoding.depth, {**_NORM_NAMES, **_projection_names(encoding.clips)})
    return {
        **names_under(("model.vision_tower.", "vision_tower."), tower),
        **names_under(("model.", ""), {"projector.output": "embed_vision.embedding_projection"}),
    }


TOWER = Tower(_describe, _weight_names, r"^(model\.)?(vision_tower|embed_vision)\.")
