"""Applies `hf_overrides` to a config.json.

A config may spell one setting in several places, which depend on the version of transformers that wrote it. An override
holds whichever spelling it uses, so the other places are changed to agree with it.
"""

import logging
from collections.abc import Iterable, Mapping
from typing import Any

from jax_engine.model.config_fields import ConfigFields

logger = logging.getLogger(__name__)

Config = dict[str, Any]

_ROPE_OBJECTS = ("rope_scaling", "rope_parameters")
# These may stand beside the object of RoPE settings, or inside it.
_SHARED_ROPE_KEYS = (
    "rope_theta",
    "partial_rotary_factor",
    "max_position_embeddings",
    "original_max_position_embeddings",
)
_UNSCALED_ROPE_KEYS = ("rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved")
_LAYER_TYPES = ("full_attention", "sliding_attention")


def overridden(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> Config:
    """As in vLLM, a key replaces the config's own, but `text_config` is merged at every depth."""
    outer = dict(overrides)
    if "torch_dtype" in outer and "dtype" in config:  # The newer name would win.
        outer.setdefault("dtype", outer["torch_dtype"])
    if not isinstance(text_config := config.get("text_config"), Mapping):
        _warn_of_new_keys(overrides, config)
        return _with_overrides(config, outer, merges=False)
    inner = ConfigFields(outer.pop("text_config", None) or {}, "text_config in hf_overrides").values
    _warn_of_new_keys([*outer, *inner], [*config, *text_config])
    towers: Config = {
        key: _merged(config.get(key), outer[key]) for key in ("vision_config", "audio_config") if key in outer
    }
    # The decoder reads only `text_config`, so an override that stayed outside it would do nothing.
    misplaced = {key: value for key, value in outer.items() if key not in ("model_type", "architectures", *towers)}
    text_config = _with_overrides(_with_overrides(text_config, misplaced, merges=False), inner, merges=True)
    return {**config, **outer, **towers, "text_config": text_config}


def _warn_of_new_keys(given: Iterable[str], stored: Iterable[str]) -> None:
    """A file may leave out a key that its family reads, so a new one cannot be refused. It may well do nothing."""
    if new := sorted({*given} - {*stored, *_ROPE_OBJECTS, *_SHARED_ROPE_KEYS, "dtype", "torch_dtype"}):
        message = "config.json has no %s. hf_overrides adds such a key, but it does nothing unless this model reads it"
        logger.warning(message, " or ".join(map(repr, new)))


def _merged(stored: object, override: object) -> Any:
    if not (isinstance(stored, Mapping) and isinstance(override, Mapping)):
        return override
    return {**stored, **{key: _merged(stored.get(key), value) for key, value in override.items()}}


def _with_overrides(config: Mapping[str, Any], overrides: Mapping[str, Any], merges: bool) -> Config:
    plain = {key: value for key, value in overrides.items() if key not in _ROPE_OBJECTS}
    result: Config = _merged(config, plain) if merges else {**config, **plain}
    shared = {key: value for key, value in plain.items() if key in _SHARED_ROPE_KEYS}
    if shared:
        _override_rope(result, {key: value for key, value in shared.items() if key in _stored_rope(result)}, True)
    for name in _ROPE_OBJECTS:
        if name in overrides:
            given = ConfigFields(overrides[name] or {"rope_type": "default"}, f"{name} in hf_overrides").values
            _override_rope(result, given, merges)
    return result


def _has_layer_types(rope: object) -> bool:
    return isinstance(rope, Mapping) and any(layer_type in rope for layer_type in _LAYER_TYPES)


def _stored_rope(config: Config) -> Config:
    """The object of RoPE settings that is in force. Where layers differ, it is that of the full-attention layers."""
    parameters = ConfigFields(config.get("rope_parameters") or {}, "rope_parameters in config.json").values
    scaling = ConfigFields(config.get("rope_scaling") or {}, "rope_scaling in config.json").values
    if _has_layer_types(parameters):
        return {**(parameters.get("full_attention") or {}), **scaling}
    return dict(scaling or parameters)


def _changed_rope(stored: Mapping[str, Any], given: Mapping[str, Any], merges: bool) -> Config:
    """A scaling that replaces another inherits none of its settings, but keeps the frequencies that were scaled."""
    stored_type = stored.get("rope_type") or stored.get("type")
    given_type = given.get("rope_type") or given.get("type")
    if given_type is None or (merges and given_type == stored_type):
        return {**stored, **given}
    return {**{key: stored[key] for key in _UNSCALED_ROPE_KEYS if key in stored}, **given}


def _override_rope(config: Config, given: Mapping[str, Any], merges: bool) -> None:
    """Changes `config`, but none of the objects that it holds."""
    if not given:
        return
    parameters = config.get("rope_parameters")
    by_layer_type = dict(config["rope_parameters"]) if _has_layer_types(parameters) else {}
    if _has_layer_types(given):
        stored = by_layer_type | {"full_attention": _stored_rope(config)}
        for layer_type, rope in given.items():
            checked = ConfigFields(rope, f"rope_parameters.{layer_type} in hf_overrides").values
            stored[layer_type] = _changed_rope(stored.get(layer_type) or {}, checked, merges)
        config.update(rope_parameters=stored, rope_scaling=None)
        given = given.get("full_attention", {})
    elif by_layer_type:
        rope = _changed_rope(_stored_rope(config), given, merges)
        config.update(rope_parameters=by_layer_type | {"full_attention": rope}, rope_scaling=None)
    elif parameters:
        config.update(rope_parameters=_changed_rope(_stored_rope(config), given, merges), rope_scaling=None)
    else:
        config["rope_scaling"] = _changed_rope(_stored_rope(config), given, merges)
    config.update({key: given[key] for key in _SHARED_ROPE_KEYS if key in given and key in config})
