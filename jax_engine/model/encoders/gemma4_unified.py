"""The image embedder of Gemma 4's unified checkpoints. It has no layers, and each patch becomes a token."""

from jax_engine.kernels.interface import Fusion, Normalization
from jax_engine.model.config_fields import ConfigFields
from jax_engine.model.encoders.description import (
    ImageEncoding,
    Patches,
    Positions,
    Projector,
    Tower,
    names_under,
    vision_config,
)
from jax_engine.model.weight_names import Spelling, Table

_DEFAULTS = {"patch_size": 16, "pooling_kernel_size": 3, "mm_embed_dim": 3840, "mm_posemb_size": 1120}


def _describe(config: ConfigFields, text: ConfigFields) -> ImageEncoding:
    vision = vision_config(config, _DEFAULTS)
    patch_size = vision.size("patch_size") * vision.size("pooling_kernel_size")
    token_norm = Normalization(vision.number("rms_norm_eps", 1e-6))
    return ImageEncoding(
        patches=Patches(patch_size, channels_last=True, has_norms=True),
        merge=1,
        positions=Positions("axes", vision.size("mm_posemb_size"), interleaved=True),
        width=vision.size("mm_embed_dim"),
        depth=0,
        heads=0,
        head_size=0,
        attention_scale=1,
        mlp_width=0,
        mlp_fusion=Fusion(),
        norm=Normalization(1e-5, centred=True),
        projector=Projector(final_norm=True, averages=False, norm=token_norm, has_gains=False),
        two_way_layers="all" if text.values.get("use_bidirectional_attention") == "vision" else "none",
        lifts_window=True,
    )


def _weight_names(encoding: ImageEncoding) -> Table:
    embedder: dict[str, str | Spelling] = {
        "embedder.input_norm": "patch_ln1",
        "embedder.projection": "patch_dense",
        "embedder.output_norm": "patch_ln2",
        "embedder.positions": Spelling(
            "pos_embedding", bare=True, stored_as=(encoding.positions.side, 2, encoding.width)
        ),
        "projector.final_norm": "pos_norm",
    }
    # Published checkpoints have the first of each. transformers' own modules have the second.
    embedders = [f"{start}{name}." for start in ("model.", "") for name in ("vision_embedder", "embed_vision")]
    outputs = [f"{start}embed_vision.{name}" for start in ("model.", "") for name in ("", "multimodal_embedder.")]
    return {**names_under(embedders, embedder), **names_under(outputs, {"projector.output": "embedding_projection"})}


TOWER = Tower(_describe, _weight_names, r"^(model\.)?(vision_embedder|embed_vision)\.")
