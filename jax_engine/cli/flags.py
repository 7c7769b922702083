"""Builds command-line flags from the dataclasses that declare the settings."""

import argparse
import os
from collections.abc import Collection, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

from jax_engine.api.instance import show_log
from jax_engine.cli.parser import CommandParser
from jax_engine.cli.spelling import flag_of
from jax_engine.core.config import EngineConfig
from jax_engine.core.settings import Settings
from jax_engine.core.vllm_settings import VLLM_SETTINGS, VllmSetting
from jax_engine.serve.config import ServerConfig
from jax_engine.serve.vllm_settings import VLLM_SERVER_SETTINGS

_OPTIONAL_VALUES = {"hf_token": {"nargs": "?", "const": True}}
_SPELLINGS = "vLLM's spellings work too, such as -tp 2, --max_model_len=8k and --speculative-config.method ngram."


def add_flag(group: Any, name: str, kind: Any, **options: Any) -> None:
    """Adds the flag for one setting. If it is left out it sets nothing, so the setting's own default applies."""
    parsing: dict[str, Any]
    if kind is bool:
        parsing = {"action": argparse.BooleanOptionalAction}
    elif kind is list:
        parsing = {"nargs": "+", "action": "extend"}
    else:
        parsing = {"type": kind}
    group.add_argument(flag_of(name), **{"default": argparse.SUPPRESS, **parsing, **options})


def add_settings(
    parser: CommandParser,
    settings: type[Settings],
    title: str,
    optional_model: bool = False,
    only: Collection[str] = (),
) -> None:
    group = parser.add_argument_group(title)
    parser.declarations.append(settings)
    for declared in fields(settings):
        name = declared.name
        if only and name not in only:
            continue
        help = declared.metadata["help"]
        parser.kinds[name] = kind = declared.metadata["kind"]
        if name == "model":
            parser.add_argument("model", help=f"{help}; also as --model", nargs="?" if optional_model else None)
        else:
            help += "" if declared.default is None else f" [{declared.default}]"
            # A value stays text here. The parser converts it later, so that it can report every mistake together.
            add_flag(group, name, kind if kind in (bool, list) else str, help=help, **_OPTIONAL_VALUES.get(name, {}))


def _add_vllm_settings(parser: CommandParser, settings: Mapping[str, VllmSetting]) -> None:
    for name, rule in settings.items():
        if name not in parser.kinds:
            parser.vllm_settings[name] = rule
            add_flag(parser, name, rule.kind, help=argparse.SUPPRESS)


def add_engine_settings(parser: CommandParser, optional_model: bool = False) -> None:
    add_settings(parser, EngineConfig, "engine", optional_model)
    _add_vllm_settings(parser, VLLM_SETTINGS)
    parser.epilog = _SPELLINGS


def add_server_settings(parser: CommandParser, title: str, only: Collection[str] = ()) -> None:
    """Adds the settings of the server and of its engine, and a file that may hold any of them."""
    parser.add_argument("--config", metavar="FILE", help="a YAML mapping of flags, which the command line overrides")
    add_settings(parser, ServerConfig, title, only=only)
    add_engine_settings(parser, optional_model=True)
    _add_vllm_settings(parser, VLLM_SERVER_SETTINGS)
    parser.needs_model = True


def add_template_variables(parser: CommandParser) -> None:
    add_settings(parser, ServerConfig, "chat template", only=["default_chat_template_kwargs"])


def template_variables(arguments: argparse.Namespace) -> dict[str, Any]:
    return getattr(arguments, "default_chat_template_kwargs", None) or {}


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
    show_log(getattr(arguments, "log_level", None))
    return EngineConfig.from_settings(defaults | passed_flags(arguments, EngineConfig))
