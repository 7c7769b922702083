"""Reads a flag in any of the ways that vLLM lets it be spelt."""

import json
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from jax_engine.core.settings import read_size

# Each stands for another flag, or for one key of its JSON value. A command's own flag of the same name wins.
ALIASES = {
    "-ac": "--attention-config",
    "-asc": "--api-server-count",
    "-cc": "--compilation-config",
    "-dcp": "--decode-context-parallel-size",
    "-dp": "--data-parallel-size",
    "-dpa": "--data-parallel-address",
    "-dpb": "--data-parallel-backend",
    "-dpe": "--data-parallel-external-lb",
    "-dph": "--data-parallel-hybrid-lb",
    "-dpl": "--data-parallel-size-local",
    "-dpm": "--data-parallel-multi-port-external-lb",
    "-dpn": "--data-parallel-rank",
    "-dpp": "--data-parallel-rpc-port",
    "-dpr": "--data-parallel-start-rank",
    "-ep": "--enable-expert-parallel",
    "-n": "--nnodes",
    "-O": "--optimization-level",
    "-pcp": "--prefill-context-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-q": "--quantization",
    "-r": "--node-rank",
    "-sc": "--speculative-config",
    "-tp": "--tensor-parallel-size",
    "--device-memory-utilization": "--gpu-memory-utilization",
    "--rope-scaling": "--hf-overrides.rope_scaling",
    "--rope-theta": "--hf-overrides.rope_theta",
    "--spec-method": "--speculative-config.method",
    "--spec-model": "--speculative-config.model",
    "--spec-tokens": "--speculative-config.num_speculative_tokens",
}
_FLAG = re.compile(r"(?P<name>--?[A-Za-z][\w-]*)(?P<keys>(\.[^.=\s]+)*)(=(?P<value>.*))?", re.DOTALL)
_PYTHON_CONSTANTS = {"True": True, "False": False, "None": None}


def flag_of(setting: str) -> str:
    return f"--{setting.replace('_', '-')}"


def setting_of(flag: str) -> str:
    """The setting that a flag sets, whether it turns it on or off."""
    return flag.removeprefix("--no-").lstrip("-").replace("-", "_")


@dataclass(frozen=True)
class Flag:
    """One use of a flag, on the command line or in a config file."""

    name: str  # its full name, or as it was typed if the command has no such flag
    typed: str
    keys: tuple[str, ...] = ()  # the path into its JSON value, if it was dotted
    value: str | None = None  # None if its values are the words after it, or if it is a switch


def read_flag(word: str, known: Collection[str], real: Collection[str]) -> Flag | None:
    """Returns None if the word is not a flag.

    `known` holds the command's own flags. `real` holds flags that mean something elsewhere, and so abbreviate nothing.
    """
    word = re.sub(r"^-O(?=\w+$)", "-O=", word)  # -O3 is the one flag whose value may follow it with no gap.
    if not (parts := _FLAG.fullmatch(word)):
        return None
    typed = parts["name"]
    name = typed.replace("_", "-")
    keys = parts["keys"]
    if name not in known:
        longer = [flag for flag in known if flag.startswith(name)]
        if name in ALIASES and ALIASES[name].partition(".")[0] in known:
            name, dot, key = ALIASES[name].partition(".")
            keys = dot + key + keys
        elif name.startswith("--") and name not in real and len(longer) == 1:
            name = longer[0]
    return Flag(name, typed, tuple(keys.split(".")[1:]), parts["value"])


def read_words(words: Sequence[str], known: Collection[str], real: Collection[str]) -> Iterator[Flag | str]:
    """Yields the flags, and the other words as they are. What follows a bare -- is never a flag."""
    remaining = iter(words)
    for word in remaining:
        if word == "--":
            yield from (word, *remaining)
        elif not (flag := read_flag(word, known, real)):
            yield word
        elif flag.value is None and (flag.keys or flag.name in ("--model", "--config")):
            yield replace(flag, value=next(remaining, None))  # argparse never sees these, so they take their own.
        else:
            yield flag


def json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return _PYTHON_CONSTANTS[text] if text in _PYTHON_CONSTANTS else read_size(text)


def with_key(mapping: object, keys: Sequence[str], text: str) -> dict[str, Any]:
    """A copy of the mapping with one dotted key set. A last key that ends in + adds comma-separated items to a list."""
    result = dict(mapping) if isinstance(mapping, dict) else {}
    key, *inner = keys
    if inner:
        result[key] = with_key(result.get(key), inner, text)
    elif key.endswith("+"):
        earlier = result.get(key[:-1])
        result[key[:-1]] = [*(earlier if isinstance(earlier, list) else []), *text.split(",")]
    else:
        result[key] = json_or_text(text)
    return result
