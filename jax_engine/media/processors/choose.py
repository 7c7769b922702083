"""Reads a checkpoint's processor files, and builds its family's image processor."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from jax_engine.core import checks
from jax_engine.media.processors.gemma import Gemma3Processor, Gemma4Processor
from jax_engine.media.processors.idefics3 import Idefics3Processor
from jax_engine.media.processors.processor import Processor, ProcessorFiles
from jax_engine.media.processors.qwen3_5 import Qwen35Processor

_FAMILIES: dict[str, type[Processor]] = {
    "idefics3": Idefics3Processor,
    "smolvlm": Idefics3Processor,
    "qwen3_5": Qwen35Processor,
    "qwen3_5_moe": Qwen35Processor,
    "gemma3": Gemma3Processor,
    "gemma4": Gemma4Processor,
    "gemma4_unified": Gemma4Processor,
}


class TextOnlyError(Exception):
    """The model still loads, but takes no images. The message says why."""


def _settings(folder: Path) -> dict[str, Any]:
    """Newer checkpoints keep the image processor inside the processor's file, and older ones in a file of its own."""
    outer = checks.json_object(folder / "processor_config.json")
    inner = outer.get("image_processor") or checks.json_object(folder / "preprocessor_config.json")
    if not inner:
        raise TextOnlyError("its folder has no preprocessor_config.json, and no processor_config.json that holds one")
    if not isinstance(inner, Mapping):
        raise ValueError("image_processor in processor_config.json must be an object")
    return {name: value for layer in (outer, inner) for name, value in layer.items() if value is not None}


def _check_tokens(processor: Processor, config: Mapping[str, Any], encode: Callable[[str], list[int]]) -> None:
    for marker in filter(None, processor.markers):
        if len(encode(marker)) != 1:
            raise ValueError(f"the tokenizer has no token {marker}")
    token = processor.markers.token
    declared = config.get("image_token_id", config.get("image_token_index"))
    if declared is not None and [declared] != encode(token):
        raise ValueError(f"the image token is {checks.shown(declared)} in config.json, but {token} has another id")


def read_processor(
    folder: Path,
    config: Mapping[str, Any],
    named_tokens: Mapping[str, str],
    encode: Callable[[str], list[int]],
    options: Mapping[str, Any],
) -> Processor:
    """`config` is config.json, and `options` are mm_processor_kwargs.

    A fault in the files raises `TextOnlyError`. One in the options is the operator's, and raises a ValueError.
    """
    model_type = str(config.get("model_type"))
    if (family := _FAMILIES.get(model_type)) is None:
        has_encoder = config.get("vision_config")
        raise TextOnlyError(
            f"the encoder of {model_type} is not supported" if has_encoder else "it is a text-only model"
        )
    try:
        files = ProcessorFiles(_settings(folder), config, named_tokens)
        processor = family(files)
        _check_tokens(processor, config, encode)
    except (ValueError, OSError) as error:
        raise TextOnlyError(f"its image processor cannot be followed: {error}") from error
    if unknown := [name for name in options if name not in family.options]:
        accepted = ", ".join(family.options) or "none"
        raise ValueError(f"mm_processor_kwargs has {unknown[0]}, which {model_type} does not take; it takes {accepted}")
    try:
        return family(files._replace(settings=family.overridden(files.settings, options)))
    except ValueError as error:
        raise ValueError(f"in mm_processor_kwargs, {error}") from None
