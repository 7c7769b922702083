"""Llama, which in GGUF is also Mistral and Mixtral, and the families that differ from it in only a few keys."""

from jax_engine.model.families.gguf.common import (
    NAMES,
    Config,
    GgufFamily,
    Metadata,
    base_config,
    expert_counts,
    paired_halves,
)
from jax_engine.model.rope import ORIGINAL_LENGTH


def _llama(metadata: Metadata) -> Config:
    if metadata.values.get("expert_count"):
        return base_config(metadata, "mixtral") | expert_counts(metadata, "num_local_experts")
    return base_config(metadata, "llama")


def _mistral3(metadata: Metadata) -> Config:
    config = base_config(metadata, "ministral3")
    rope = config["rope_parameters"]
    if strength := metadata.values.get("rope.scaling.yarn_log_multiplier"):
        rope |= {"mscale": 1, "mscale_all_dim": strength}
    rope["llama_4_scaling_beta"] = metadata.values.get("attention.temperature_scale", 0)
    rope.setdefault(ORIGINAL_LENGTH, config["max_position_embeddings"])
    return config


def _smollm3(metadata: Metadata) -> Config:
    has_pattern = "attention.rope_pattern" in metadata.values
    has_rope = metadata.by_layer("attention.rope_pattern") if has_pattern else None
    return base_config(metadata, "smollm3") | {"no_rope_layers": has_rope}


def _phi3(metadata: Metadata) -> Config:
    config = base_config(metadata, "phi3")
    return config | {
        ORIGINAL_LENGTH: config["rope_parameters"].get(ORIGINAL_LENGTH, config["max_position_embeddings"]),
        "sliding_window": metadata.values.get("attention.sliding_window") or None,
    }


def _gpt_oss(metadata: Metadata) -> Config:
    metadata.require(**{"attention.sliding_window_pattern": 2})
    config = base_config(metadata, "gpt_oss") | expert_counts(metadata, "num_local_experts")
    if config["rope_parameters"]["rope_type"] == "yarn":  # Earlier converters left this key out.
        config["rope_parameters"].setdefault("truncate", False)
    return config | {
        "intermediate_size": metadata.largest("expert_feed_forward_length"),
        "sliding_window": metadata.size("attention.sliding_window"),
    }


def _gpt2(metadata: Metadata) -> Config:
    config = base_config(metadata, "gpt2")
    return config | {"n_inner": config["intermediate_size"], "layer_norm_epsilon": config["rms_norm_eps"]}


def _lfm2(metadata: Metadata) -> Config:
    metadata.require(**{"attention.sliding_window": 0})
    config = base_config(metadata, "lfm2")
    return config | {
        "layer_types": [
            "full_attention" if heads else "conv" for heads in metadata.by_layer("attention.head_count_kv")
        ],
        "norm_eps": config["rms_norm_eps"],
        "block_auto_adjust_ff_dim": False,
        "conv_L_cache": metadata.size("shortconv.l_cache"),
    }


_ONE_UP_MATRIX = NAMES.with_layer({"mlp.up": ["ffn_up"]})  # It joins the gate too, in a family that has one.
_LFM2_NAMES = NAMES.with_layer(
    {
        "short_convolution.input": ["shortconv.in_proj"],
        "short_convolution.convolution": ["shortconv.conv"],
        "short_convolution.output": ["shortconv.out_proj"],
    }
)

FAMILIES = {
    "llama": GgufFamily(_llama, reordering=paired_halves),
    "mistral3": GgufFamily(_mistral3, reordering=paired_halves),
    "smollm3": GgufFamily(_smollm3, reordering=paired_halves),
    "phi3": GgufFamily(_phi3, _ONE_UP_MATRIX, strips_after_markers=True),
    "gpt-oss": GgufFamily(_gpt_oss),
    "gpt2": GgufFamily(_gpt2, _ONE_UP_MATRIX),
    "lfm2": GgufFamily(_lfm2, _LFM2_NAMES),
}
