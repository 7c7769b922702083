"""What `bench serve` sends, and when."""

import argparse
import json
import math
import os
import random
from itertools import accumulate, cycle, islice
from pathlib import Path
from typing import Any, NamedTuple

from jax_engine.core import checks

_MAX_PROMPTS = 2**20
_MAX_WORDS = 2**28
# After a space, each of these is one token in the common vocabularies, so a prompt's length needs no tokenizer.
_WORDS = (
    "the of and to in is that for it as was with be by on not he this are or his from at which but have an had they "
    "you were their one all we can her has there been if more when will would who so no time year people way day man "
    "thing life child world school state family group country problem hand part place case week company system "
    "question work number night point home water room mother area money story fact month book eye job word side kind"
)


class Workload(NamedTuple):
    """The requests of one run. `seconds_due` says when to send each prompt, counted from the start."""

    prompts: list[str]
    seconds_due: list[float]
    max_concurrency: int
    options: dict[str, Any]  # fields of every request


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("workload").add_argument
    add("--num-prompts", type=int, default=1000, help="requests to send [1000]")
    add("--request-rate", type=float, default=math.inf, help="requests a second, as a Poisson process [inf]")
    add("--max-concurrency", type=int, default=_MAX_PROMPTS, help="the most requests open at once [no limit]")
    add("--dataset-name", choices=["random", "custom"], help="random words, or the prompts of --dataset-path")
    add("--dataset-path", type=Path, help='a file with {"prompt": TEXT} on each line, repeated if it is too short')
    add("--input-len", "--random-input-len", type=int, help="words in a random prompt, each about a token [1024]")
    add("--output-len", "--random-output-len", "--custom-output-len", type=int, default=128, help="max_tokens [128]")
    add("--ignore-eos", action=argparse.BooleanOptionalAction, help="make all those tokens [on for random prompts]")
    add("--temperature", type=float, help="0 is greedy [the server's]")
    add("--seed", type=int, help="repeats the prompts and their times; repeated prompts may be cached [random]")


def random_text(generator: random.Random, words: int) -> str:
    return " " + " ".join(generator.choices(_WORDS.split(), k=words))


def _prompt(line: bytes, place: str) -> str:
    try:
        return checks.text("prompt", json.loads(line)["prompt"], checks.INT64_MAX)
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise ValueError(f'{place} is not a JSON object with a "prompt" that holds text') from error


def _file_prompts(path: Path, count: int) -> list[str]:
    with open(os.path.expanduser(path), "rb") as file:
        found = (_prompt(line, f"line {number} of {path}") for number, line in enumerate(file, 1) if line.strip())
        prompts = list(islice(cycle(found), count))
    if not prompts:
        raise ValueError(f"{path} has no prompts")
    return prompts


def _prompts(arguments: argparse.Namespace, count: int, generator: random.Random) -> list[str]:
    if arguments.dataset_name not in (None, "custom" if arguments.dataset_path else "random"):
        raise ValueError("--dataset-name custom needs --dataset-path, and random takes none")
    if arguments.dataset_path:
        if arguments.input_len is not None:
            raise ValueError("--input-len is for random prompts; those of --dataset-path are sent whole")
        return _file_prompts(arguments.dataset_path, count)
    length = 1024 if arguments.input_len is None else arguments.input_len
    checks.integer(f"--input-len for {count} prompts", length, 1, _MAX_WORDS // count)
    return [random_text(generator, length) for _ in range(count)]


def make(arguments: argparse.Namespace) -> Workload:
    count = checks.integer("--num-prompts", arguments.num_prompts, 1, _MAX_PROMPTS)
    rate = checks.number("--request-rate", arguments.request_rate, 0, math.inf, above=True)
    concurrency = checks.integer("--max-concurrency", arguments.max_concurrency, 1, checks.INT64_MAX)
    options: dict[str, Any] = {"max_tokens": checks.integer("--output-len", arguments.output_len, 1, checks.INT64_MAX)}
    if arguments.temperature is not None:
        options["temperature"] = checks.number("--temperature", arguments.temperature, 0, 2)
    if arguments.ignore_eos or (arguments.ignore_eos is None and not arguments.dataset_path):
        options["ignore_eos"] = True
    generator = random.Random(arguments.seed)
    due = list(accumulate((generator.expovariate(rate) for _ in range(count - 1)), initial=0.0))
    return Workload(_prompts(arguments, count, generator), due, concurrency, options)
