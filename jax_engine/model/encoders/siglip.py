"""SigLIP's vision transformer, as Idefics3 and Gemma 3 use it. They differ in their projectors."""

from dataclasses import replace
from math import isqrt

from jax_engine.kernels.interface import Fusion, Normalization
from jax_engine.model.config_fields import ConfigFields
from jax_engine.model.encoders.description import (
    CHANNELS,
    ImageEncoding,
    Patches,
    Positions,
    Projector,
    Tower,
    even_head_size,
    layer_names,
    names_under,
    vision_config,
)
from jax_engine.model.families.common import ACTIVATIONS, read_layer_count
from jax_engine.model.weight_names import Spelling, Table

_DEFAULTS = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 12}
_DEFAULTS |= {"image_size": 224, "patch_size": 16}
_IDEFICS3_DEFAULTS = _DEFAULTS | {"hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32}
_LAYER_NAMES = {
    "attention_norm": "layer_norm1",
    "query_key_value": "self_attn.q_proj self_attn.k_proj self_attn.v_proj",
    "output": "self_attn.out_proj",
    "mlp_norm": "layer_norm2",
    "up": "mlp.fc1",
    "down": "mlp.fc2",
}


def _describe(vision: ConfigFields) -> ImageEncoding:
    """The tower, with a token for each patch."""
    vision.require(num_channels=CHANNELS)
    width = vision.size("hidden_size")
    heads = vision.size("num_attention_heads")
    head_size = even_head_size(width, heads)
    patch_size = vision.size("patch_size")
    return ImageEncoding(
        patches=Patches(patch_size),
        merge=1,
        positions=Positions("nearest", vision.size("image_size", lowest=patch_size) // patch_size),
        width=width,
        depth=read_layer_count(vision),
        heads=heads,
        head_size=head_size,
        attention_scale=head_size**-0.5,
        mlp_width=vision.size("intermediate_size"),
        mlp_fusion=Fusion(vision.choice("hidden_act", ACTIVATIONS | {"gelu": "gelu"}, "gelu_pytorch_tanh")),
        norm=Normalization(vision.number("layer_norm_eps", 1e-6), centred=True),
        projector=Projector(final_norm=True, averages=False),
    )


def _tower_names(encoding: ImageEncoding) -> dict[str, str | Spelling]:
    size = encoding.patches.size
    outer: dict[str, str | Spelling] = {
        "embedder.projection": Spelling("embeddings.patch_embedding", stored_as=(encoding.width, CHANNELS, size, size)),
        "embedder.positions": "embeddings.position_embedding",
        "projector.final_norm": "post_layernorm",
    }
    return outer | layer_names("encoder.layers", encoding.depth, _LAYER_NAMES)


def _describe_idefics3(config: ConfigFields, text: ConfigFields) -> ImageEncoding:
    return replace(_describe(vision_config(config, _IDEFICS3_DEFAULTS)), merge=config.size("scale_factor", 2))


def _idefics3_names(encoding: ImageEncoding) -> Table:
    return {
        **names_under(("model.vision_model.", "vision_model."), _tower_names(encoding)),
        **names_under(("model.", ""), {"projector.output": "connector.modality_projection.proj"}),
    }


def _describe_gemma3(config: ConfigFields, text: ConfigFields) -> ImageEncoding:
    vision = vision_config(config, _DEFAULTS)
    vision.require(model_type="siglip_vision_model")
    encoding = _describe(vision)
    tokens = config.size("mm_tokens_per_image", 256)
    side = isqrt(tokens)
    if side**2 != tokens or encoding.positions.side % side:
        raise ValueError(f"mm_tokens_per_image {tokens} in config.json must be a square that divides the patches")
    projector = Projector(final_norm=True, averages=True, norm=Normalization(encoding.norm.epsilon, weight_offset=1))
    return replace(encoding, merge=encoding.positions.side // side, projector=projector, two_way_layers="all")


def _gemma3_names(encoding: ImageEncoding) -> Table:
    towers = ("vision_tower.vision_model.", "model.vision_tower.vision_model.", "vision_tower.", "model.vision_tower.")
    projector: dict[str, str | Spelling] = {
        "projector.norm": "mm_soft_emb_norm",
        "projector.output": Spelling("mm_input_projection_weight", transposed=True, bare=True),
    }
    return {
        **names_under(towers, _tower_names(encoding)),
        **names_under(("multi_modal_projector.", "model.multi_modal_projector."), projector),
    }


IDEFICS3_TOWER = Tower(_describe_idefics3, _idefics3_names, r"^(model\.)?(vision_model|connector)\.")
GEMMA3_TOWER = Tower(_describe_gemma3, _gemma3_names, r"^(model\.)?(vision_tower|multi_modal_projector)\.")
