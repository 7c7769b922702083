"""The registry of model families, and the function that turns a config.json into an `Architecture`."""

from collections.abc import Mapping
from dataclasses import replace
from importlib import import_module
from typing import Any

from jax_engine.model.architecture import Architecture
from jax_engine.model.config_fields import ConfigFields
from jax_engine.model.families.common import Family

# Each is a `model_type` of config.json, and also the name of the file in this package that defines its `FAMILY`.
_MODEL_TYPES = (
    "gemma3_text",
    "gpt2",
    "granite",
    "granitemoe",
    "llama",
    "mistral",
    "mixtral",
    "phi3",
    "qwen2",
    "qwen2_moe",
    "qwen3",
    "qwen3_moe",
)
FAMILIES: dict[str, Family] = {name: import_module(f"{__name__}.{name}").FAMILY for name in _MODEL_TYPES}


def _check_class_name(config_json: Mapping[str, Any], family: Family) -> None:
    """Also accepts the class that has no head, and an older capitalisation such as LLaMAForCausalLM."""
    stem = family.class_name.removesuffix("ForCausalLM").removesuffix("LMHeadModel")
    accepted = {name.lower() for name in (family.class_name, f"{stem}Model", f"{stem}TextModel")}
    listed = config_json.get("architectures") or [family.class_name]
    if not isinstance(listed, list) or not any(str(name).lower() in accepted for name in listed):
        raise ValueError(f"architectures {listed!r} in config.json is not supported; it must hold {family.class_name}")


def read_architecture(config_json: Mapping[str, Any]) -> Architecture:
    family: Family = ConfigFields(config_json).choice("model_type", FAMILIES)
    _check_class_name(config_json, family)
    aliased = {key: config_json[alias] for alias, key in family.aliases.items() if alias in config_json}
    config = ConfigFields({**family.defaults, **config_json, **aliased})
    config.require(rope_interleaved=False, is_causal=True, per_layer_config={}, configuration_files=[])
    return replace(family.describe(config), family=config_json["model_type"], class_name=family.class_name)
