"""Measure how well a model predicts a text, and what quantising it has cost."""

import argparse
import json
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

import numpy as np
from tqdm.auto import tqdm

from jax_engine.cli.flags import add_engine_settings, engine_config
from jax_engine.core import checks
from jax_engine.core.config import EngineConfig
from jax_engine.instance import Instance
from jax_engine.model.quality import Quality
from jax_engine.text.tokenizer import Tokenizer

_FORMATS = {"tokens": "d", "kl_divergence": ".5f", "top_token_agreement": ".2%"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_engine_settings(parser)
    parser.add_argument("file", type=Path, help="a UTF-8 text")
    parser.add_argument("--context", type=int, default=512, help="the tokens in each window of the text [512]")
    parser.add_argument("--windows", type=int, help="score only this many windows, from the start")
    parser.add_argument(
        "--compare",
        nargs="?",
        const="",
        metavar="ORIGINAL",
        help="also report the KL divergence from this model; with no name, from the same one without --quantization",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def windows_of(text: str, tokenizer: Tokenizer, context: int) -> list[list[int]]:
    """Every token but the text's first is predicted once. Each window begins with a BOS, if the tokenizer adds one."""
    start = [id for id in tokenizer.encode("")[:1] if id == tokenizer.bos_token_id]
    tokens, stride = tokenizer.encode(text, add_special_tokens=False), context - 1
    if start:
        return [start + tokens[first : first + stride] for first in range(0, len(tokens), stride)]
    return [tokens[first : first + context] for first in range(0, len(tokens) - 1, stride)]


def _read(file: Path) -> str:
    try:
        text = file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{file} is not UTF-8 text: {error}") from error
    if not text:
        raise ValueError(f"{file} is empty")
    return text


def _logits(instance: Instance, window: list[int], count: int) -> Iterator[np.ndarray]:
    """After each token but the last, `count` positions at a time, whatever the runner's own tiles are."""
    rows = (row for tile in instance.runner.logits(window[:-1]) for row in tile)
    for first in range(1, len(window), count):
        yield np.stack([next(rows) for _ in window[first : first + count]])


def _score(windows: list[list[int]], instances: list[Instance]) -> Quality:
    quality = Quality()
    for window in tqdm(windows, desc="Scoring", unit="window", leave=False, disable=None):
        tiles = zip(*(_logits(instance, window, 32) for instance in instances), strict=True)
        for first, logits in zip(range(1, len(window), 32), tiles, strict=True):
            quality.add(np.array(window[first : first + 32]), *logits)
    return quality


def _configs(arguments: argparse.Namespace) -> list[EngineConfig]:
    context = checks.integer("--context", arguments.context, 2, 2**24)
    config = replace(engine_config(arguments, max_num_seqs=1), max_model_len=context)
    config.require_one_host("perplexity")
    if arguments.compare is None:
        return [config]
    if arguments.compare:
        return [config, replace(config, model=arguments.compare, revision=None, quantization=None)]
    if config.quantization not in ("int8", "int4"):
        raise ValueError("--compare needs the original model's name, unless --quantization is int8 or int4")
    return [config, replace(config, quantization=None)]


def run(arguments: argparse.Namespace) -> None:
    configs, text = _configs(arguments), _read(arguments.file)
    most = None if arguments.windows is None else checks.integer("--windows", arguments.windows, 1, checks.INT64_MAX)
    with ExitStack() as stack:
        first, *others = instances = [stack.enter_context(closing(Instance(config))) for config in configs]
        for other in others:
            if (other.limits.vocab_size, other.tokenizer.get_vocab()) != (
                first.limits.vocab_size,
                first.tokenizer.get_vocab(),
            ):
                raise ValueError(f"{other.config.model} has another vocabulary than {first.config.model}")
        windows = windows_of(text, first.tokenizer, arguments.context)[:most]
        if not windows:
            raise ValueError(f"{arguments.file} is too short to predict anything in")
        checks.token_ids(f"the tokens of {arguments.file}", [max(map(max, windows))], first.limits.vocab_size, 1)
        figures = _score(windows, instances).figures(compared=bool(others))
    if arguments.json:
        print(json.dumps(figures))
    else:
        print(*(f"{name:20} {value:{_FORMATS.get(name, '.3f')}}" for name, value in figures.items()), sep="\n")
