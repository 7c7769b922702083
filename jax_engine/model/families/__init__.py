"""The registry of model families, and the function that turns a config.json into an `Architecture`."""

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from importlib import import_module
from typing import Any

from jax_engine.model.architecture import Architecture
from jax_engine.model.config_fields import ConfigFields
from jax_engine.model.encoders.description import ENCODER
from jax_engine.model.families.common import Family, Wrapper
from jax_engine.model.weight_names import WeightNames

# Each is a `model_type` of config.json. With _ for -, it names the file in this package that defines its `FAMILY`.
_MODEL_TYPES = (
    "bert",
    "deepseek_v3",
    "gemma3",
    "gemma3_text",
    "gemma4",
    "gemma4_text",
    "gemma4_unified",
    "gemma4_unified_text",
    "glm4_moe",
    "gpt2",
    "gpt_oss",
    "granite",
    "granitemoe",
    "granitemoehybrid",
    "idefics3",
    "lfm2",
    "llama",
    "ministral3",
    "mistral",
    "mistral3",
    "mixtral",
    "nemotron_h",
    "phi3",
    "qwen2",
    "qwen2_moe",
    "qwen3",
    "qwen3_5",
    "qwen3_5_moe",
    "qwen3_5_moe_text",
    "qwen3_5_text",
    "qwen3_moe",
    "qwen3_next",
    "roberta",
    "smollm3",
    "smolvlm",
    "xlm-roberta",
)
FAMILIES: dict[str, Family | Wrapper] = {
    name: import_module(f"{__name__}.{name.replace('-', '_')}").FAMILY for name in _MODEL_TYPES
}

# Any other value of these keys is refused, except by a family that has the key among its defaults and so reads it.
_NEUTRAL = {"rope_interleaved": False, "is_causal": True, "per_layer_config": {}, "configuration_files": []}
_NEUTRAL |= {"use_bidirectional_attention": False}


def _check_class_name(config_json: Mapping[str, Any], outer: Family | Wrapper) -> None:
    """Also accepts the class that has no head or no towers, and an older capitalisation such as LLaMAForCausalLM."""
    class_name = outer.class_name
    stem = class_name.removesuffix("ForCausalLM").removesuffix("LMHeadModel").removesuffix("ForConditionalGeneration")
    accepted = {name.lower() for name in (class_name, f"{stem}Model", f"{stem}TextModel", f"{stem}ForCausalLM")}
    if isinstance(outer, Family):
        accepted |= {name.lower() for name in outer.other_classes}
    listed = config_json.get("architectures") or [class_name]
    if not isinstance(listed, list) or not any(str(name).lower() in accepted for name in listed):
        raise ValueError(f"architectures {listed!r} in config.json is not supported; it must hold {class_name}")


def _text_config(config_json: Mapping[str, Any], wrapper: Wrapper) -> dict[str, Any]:
    """The decoder's config. As in transformers, the wrapper's own tie_word_embeddings overrides the decoder's."""
    fields = ConfigFields(config_json.get("text_config") or wrapper.default_text_config, "text_config in config.json")
    text_type = fields.choice("model_type", {name: name for name in wrapper.text_types}, wrapper.text_types[0])
    text_config = {**fields.values, "model_type": text_type}
    if config_json.get("tie_word_embeddings") is not None:
        text_config["tie_word_embeddings"] = config_json["tie_word_embeddings"]
    return text_config


def without_towers(config_json: Mapping[str, Any]) -> dict[str, Any]:
    """The config of the decoder as a model of its own. One that is not multimodal stays as it is."""
    if not isinstance(wrapper := FAMILIES[_model_type(config_json)], Wrapper):
        return dict(config_json)
    text_config = _text_config(config_json, wrapper)
    token_ids = {key: config_json.get(key) for key in ("bos_token_id", "eos_token_id", "pad_token_id")}
    text_config |= {key: value for key, value in token_ids.items() if value is not None}
    return text_config | {"architectures": [_text_family(text_config["model_type"]).class_name]}


def _text_family(model_type: str) -> Family:
    family = FAMILIES[model_type]
    assert isinstance(family, Family)
    return family


def _model_type(config_json: Mapping[str, Any]) -> str:
    """Some converters give a wrapper its decoder's model_type. It still has its own class, and a `text_config`."""
    stated: str = ConfigFields(config_json).choice("model_type", {name: name for name in FAMILIES})
    for name, wrapper in FAMILIES.items():
        is_listed = config_json.get("architectures") == [wrapper.class_name]
        if is_listed and isinstance(wrapper, Wrapper) and stated in wrapper.text_types and "text_config" in config_json:
            return name
    return stated


def read_architecture(
    config_json: Mapping[str, Any], max_model_len: int | None = None, pools: bool = False, images: bool = False
) -> Architecture:
    """A family whose maths depends on the engine's `max_model_len` finds it in its config, under that name.

    With `pools`, a decoder gives its last hidden state in place of logits, as an encoder always does. With `images`,
    the model must have an image encoder that the engine can run.
    """
    model_type = _model_type(config_json)
    outer = FAMILIES[model_type]
    _check_class_name(config_json, outer)
    text_config = _text_config(config_json, outer) if isinstance(outer, Wrapper) else config_json
    family = _text_family(text_config["model_type"])
    aliased = {key: text_config[alias] for alias, key in family.aliases.items() if alias in text_config}
    config = ConfigFields({**family.defaults, **text_config, **aliased, "max_model_len": max_model_len})
    config.require(**{key: value for key, value in _NEUTRAL.items() if key not in family.defaults})
    architecture = family.describe(config)
    if pools or architecture.is_bidirectional:
        architecture = replace(architecture, pools=True, tied_head=True, logit_scale=1, logit_cap=0)
    if images:
        if not isinstance(outer, Wrapper) or not outer.tower:
            raise ValueError(f"the image encoder of {model_type} is not supported")
        architecture = replace(architecture, images=outer.tower.describe(ConfigFields(config_json), config))
    length_limits = [rope.length_limit for rope in architecture.ropes if rope.length_limit]
    return replace(
        architecture,
        max_length=min([architecture.max_length, *length_limits]),
        family=model_type,
        class_name=outer.class_name,
        text_family=text_config["model_type"],
    )


def is_tower_weight(architecture: Architecture, name: str) -> bool:
    """Whether a checkpoint's or a canonical name is in the family's image encoder, whether or not that is running."""
    wrapper = FAMILIES[architecture.family]
    if not isinstance(wrapper, Wrapper) or not wrapper.tower:
        return False
    return name.startswith(f"{ENCODER}.") or bool(re.search(wrapper.tower.pattern, name))


def _wrapped_names(names: WeightNames, wrapper: Wrapper, architecture: Architecture) -> WeightNames:
    names = names.with_prefixes(wrapper.prefixes).skipping(*wrapper.skipped)
    if not (tower := wrapper.tower):
        return names
    if not architecture.images:
        return names.skipping(tower.pattern, rf"^{ENCODER}\.")
    return replace(
        names,
        outer={**names.outer, **tower.weight_names(architecture.images)},
        skipped=tuple(pattern for pattern in names.skipped if pattern != tower.pattern),
        saved_as=(),  # The decoder's family says how it is saved as a model of its own.
    )


@lru_cache(maxsize=4)
def weight_names(architecture: Architecture) -> WeightNames:
    names = _text_family(architecture.text_family).weight_names
    names = names if isinstance(names, WeightNames) else names(architecture)
    if isinstance(wrapper := FAMILIES[architecture.family], Wrapper):
        names = _wrapped_names(names, wrapper, architecture)
    if architecture.pools:
        names = names.with_headless_names().skipping(r"(^|\.)lm_head\.")
    if architecture.tied_head:  # A writer may keep the shared tensor under either name.
        names = replace(names, outer={**names.outer, "embedding": [*names.outer["embedding"], *names.outer["head"]]})
    return names
