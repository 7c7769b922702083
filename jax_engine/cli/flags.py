"""Builds command-line flags from the dataclasses that declare the settings."""

import argparse
import json
import os
from collections.abc import Collection
from dataclasses import fields
from pathlib import Path
from typing import Any

from jax_engine.core.config import VLLM_SETTINGS, EngineConfig, Settings

_SHORT_FLAGS = {"tensor_parallel_size": ["-tp"]}


def add_flag(group: Any, name: str, kind: Any, **options: Any) -> None:
    """Adds the flag for one setting. If it is left out it sets nothing, so the setting's own default applies."""
    parsing: dict[str, Any]
    if kind is bool:
        parsing = {"action": argparse.BooleanOptionalAction}
    elif kind is list:
        parsing = {"nargs": "+", "action": "extend"}
    else:
        parsing = {"type": kind}
    flags = [f"--{name.replace('_', '-')}", *_SHORT_FLAGS.get(name, [])]
    group.add_argument(*flags, **{"default": argparse.SUPPRESS, **parsing, **options})


def add_settings(
    parser: argparse.ArgumentParser,
    settings: type[Settings],
    title: str,
    optional_model: bool = False,
    only: Collection[str] = (),
) -> None:
    group = parser.add_argument_group(title)
    for declared in fields(settings):
        if only and declared.name not in only:
            continue
        help = declared.metadata["help"]
        kind = declared.metadata["kind"]
        if declared.name == "model":
            parser.add_argument("model", help=help, nargs="?" if optional_model else None)
        else:
            default = "" if declared.default is None else f" [{declared.default}]"
            add_flag(group, declared.name, kind, help=help + default)


def _json_or_text(text: str) -> object:
    try:
        return json.loads(text)
    except ValueError:
        return text


def add_engine_settings(parser: argparse.ArgumentParser, optional_model: bool = False) -> None:
    add_settings(parser, EngineConfig, "engine", optional_model)
    for name, harmless in VLLM_SETTINGS.items():
        is_switch = any(value is False for value in harmless)
        add_flag(parser, name, bool if is_switch else _json_or_text, help=argparse.SUPPRESS)


def add_sampling(
    parser: argparse.ArgumentParser, max_tokens: int | None, unset: str = "no limit", temperature: float = 0
) -> None:
    """`unset` and `temperature` appear only in the help, as what applies without --max-tokens and --temperature."""
    sampling = parser.add_argument_group(
        "sampling", "A default in brackets applies unless the model's generation_config.json has one."
    )
    add_flag(sampling, "max_tokens", int, default=max_tokens, help=f"the longest answer [{max_tokens or unset}]")
    add_flag(sampling, "temperature", float, help=f"0 is greedy [{temperature}]")
    add_flag(sampling, "top_p", float, help="keep the best tokens that make up this probability [1]")
    add_flag(sampling, "top_k", int, help="keep this many of the best tokens [all]")
    add_flag(sampling, "min_p", float, help="drop tokens below this share of the best one's probability [0]")
    add_flag(sampling, "repetition_penalty", float, help="above 1 discourages tokens seen before [1]")
    add_flag(sampling, "stop", str, action="append", help="end the answer at this text; may be repeated")


def add_api_key(group: Any) -> None:
    group.add_argument("--api-key", help="its key [OPENAI_API_KEY]")


def passed_flags(arguments: argparse.Namespace, declaration: Any) -> dict[str, Any]:
    """Returns the values of the flags that were passed and that are named after this dataclass's fields."""
    return {field.name: getattr(arguments, field.name) for field in fields(declaration) if field.name in arguments}


def engine_config(arguments: argparse.Namespace, **defaults: Any) -> EngineConfig:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "jax-engine")
    defaults["compilation_cache_dir"] = os.environ.get("JAX_COMPILATION_CACHE_DIR") or cache
    vllm_settings = {name: getattr(arguments, name) for name in VLLM_SETTINGS if name in arguments}
    return EngineConfig.from_settings(defaults | vllm_settings | passed_flags(arguments, EngineConfig))
