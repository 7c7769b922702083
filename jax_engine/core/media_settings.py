"""Checks of the settings for images, which have vLLM's names and shapes."""

import os
from collections.abc import Mapping
from typing import Any

from jax_engine.core import checks
from jax_engine.core.settings import INT32_MAX, json_mapping, path_or_name

MOST_IMAGES = 999  # in a prompt, unless limit_mm_per_prompt says otherwise
_MODALITIES = ("image", "video", "audio")
_PROCESSOR_KEYS = ("size", "max_image_size", "min_pixels", "max_pixels", "do_image_splitting", "max_soft_tokens")
_SIZE_KEYS = ("shortest_edge", "longest_edge")


def modality_limits(name: str, value: Any) -> dict[str, int] | None:
    """A limit is a count, or an object with one. The object's other keys only size vLLM's trial inputs."""
    limits = {}
    for modality, limit in (json_mapping(name, value) or {}).items():
        if modality not in _MODALITIES:
            raise ValueError(f"{name} has the key {checks.shown(modality)}; its keys are: {', '.join(_MODALITIES)}")
        count = limit.get("count", MOST_IMAGES) if isinstance(limit, Mapping) else limit
        limits[modality] = checks.integer(f"{name}.{modality}", count, 0, INT32_MAX)
    return limits or None


def processor_options(name: str, value: Any) -> dict[str, Any] | None:
    """The model's processor checks the values, and that it takes each key."""
    options = {key: option for key, option in (json_mapping(name, value) or {}).items() if option is not None}
    if unknown := [checks.shown(key) for key in options if key not in _PROCESSOR_KEYS]:
        raise ValueError(f"{name} does not support {', '.join(unknown)}; its keys are: {', '.join(_PROCESSOR_KEYS)}")
    size = options.get("size", {})
    if not isinstance(size, dict) or not size.keys() <= set(_SIZE_KEYS):
        raise ValueError(f"size in {name} must be an object with {' or '.join(_SIZE_KEYS)}, not {checks.shown(size)}")
    return options or None


def media_folder(name: str, value: Any) -> str | None:
    if value == "":  # vLLM's default
        return None
    folder = os.path.abspath(os.path.expanduser(path_or_name(name, value)))
    if not os.path.isdir(folder):
        raise ValueError(f"{name} must be a folder, and {folder!r} is not one")
    return folder


def media_domains(name: str, value: Any) -> tuple[str, ...] | None:
    listed = checks.items(name, [value] if isinstance(value, str) else value, 4096)
    return tuple(checks.text(name, domain, 260, is_item=True) for domain in listed) or None
