"""Measure how well a model predicts a text, and what quantising it has cost."""

import argparse
import json
import os
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from pathlib import Path

import numpy as np
from tqdm.auto import tqdm

from jax_engine.api.instance import ModelInstance
from jax_engine.api.quality import Quality
from jax_engine.cli.flags import add_engine_settings, engine_config
from jax_engine.cli.parser import CommandParser
from jax_engine.core import checks
from jax_engine.core.config import EngineConfig
from jax_engine.text.pieces import encode_blocks
from jax_engine.text.tokenizer import Tokenizer

_FORMATS = {"tokens": "d", "kl_divergence": ".5f", "top_token_agreement": ".2%"}
_BLOCK_CHARACTERS = 2**15  # read from the file at once
_POSITIONS_AT_ONCE = 32


def add_arguments(parser: CommandParser) -> None:
    add_engine_settings(parser)
    parser.add_argument("file", type=Path, help="a UTF-8 text")
    parser.add_argument("--context", type=int, default=512, help="the tokens in each window of the text [512]")
    parser.add_argument("--windows", type=int, help="score only this many windows, from the start")
    parser.add_argument(
        "--compare",
        nargs="?",
        const="",
        metavar="ORIGINAL",
        help="also report the KL divergence from this model; with no name, from the same one with nothing quantised",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def windows_of(blocks: Iterable[str], tokenizer: Tokenizer, context: int) -> Iterator[list[int]]:
    """Cuts a text into windows of tokens, so that each token is predicted once.

    Each window begins with a BOS if the tokenizer adds one. Otherwise it begins with the last token of the window
    before, and the text's first token is never predicted.
    """
    tokens = encode_blocks(tokenizer.encode_piece, blocks)
    bos = [id for id in tokenizer.added_special_tokens[0][:1] if id == tokenizer.bos_token_id]
    start = bos or list(islice(tokens, 1))
    while predicted := list(islice(tokens, context - 1)):
        yield start + predicted
        start = bos or predicted[-1:]


def read_blocks(file: Path) -> Generator[str, None, None]:
    with open(os.path.expanduser(file), encoding="utf-8-sig") as text:
        try:
            yield from iter(partial(text.read, _BLOCK_CHARACTERS), "")
        except UnicodeDecodeError as error:
            raise ValueError(f"{file} is not UTF-8 text: {error}") from error


def _logits(instance: ModelInstance, window: list[int]) -> Iterator[np.ndarray]:
    """Yields the logits after each token but the last, in batches of one size whatever the runner's tiles are."""
    rows = (row for tile in instance.runner.logits(window[:-1]) for row in tile)
    for first in range(1, len(window), _POSITIONS_AT_ONCE):
        yield np.stack([next(rows) for _ in window[first : first + _POSITIONS_AT_ONCE]])


def _measure(
    windows: Iterable[list[int]], instances: list[ModelInstance], file: Path, max_windows: int | None
) -> Quality:
    quality = Quality()
    windows = islice(windows, max_windows)
    for window in tqdm(windows, total=max_windows, desc="Scoring", unit="window", leave=False, disable=None):
        checks.token_ids(f"the tokens of {file}", [max(window)], instances[0].limits.vocab_size, 1)
        batches = zip(*(_logits(instance, window) for instance in instances), strict=True)
        for first, logits in zip(range(1, len(window), _POSITIONS_AT_ONCE), batches, strict=True):
            quality.add(np.array(window[first : first + _POSITIONS_AT_ONCE]), *logits)
    return quality


def _configs(arguments: argparse.Namespace) -> list[EngineConfig]:
    context = checks.integer("--context", arguments.context, 2, 2**24)
    config = replace(engine_config(arguments, max_num_seqs=1), max_model_len=context)
    config.require_one_host("perplexity")
    if config.lora_modules:
        raise ValueError("perplexity does not support --lora-modules")
    if arguments.compare is None:
        return [config]
    original = replace(config, quantization=None, kv_cache_dtype="auto")
    if arguments.compare:
        return [config, replace(original, model=arguments.compare, revision=None)]
    if config.quantization not in ("int8", "int4", "fp8") and config.cache_quantization == "auto":
        raise ValueError(
            "--compare needs the original model's name, unless --quantization is int8, int4 or fp8, "
            "or --kv-cache-dtype has 8 bits"
        )
    return [config, original]


def run(arguments: argparse.Namespace) -> None:
    configs = _configs(arguments)
    blocks = read_blocks(arguments.file)
    if not (first_block := next(blocks, "")):  # Report a bad file before the model loads.
        raise ValueError(f"{arguments.file} is empty")
    max_windows = (
        None if arguments.windows is None else checks.integer("--windows", arguments.windows, 1, checks.INT64_MAX)
    )
    with ExitStack() as stack:
        stack.callback(blocks.close)
        instances = [stack.enter_context(closing(ModelInstance(config))) for config in configs]
        first, *others = instances
        for other in others:
            same_size = other.limits.vocab_size == first.limits.vocab_size
            if not same_size or other.tokenizer.get_vocab() != first.tokenizer.get_vocab():
                raise ValueError(f"{other.config.model} has another vocabulary than {first.config.model}")
        windows = windows_of(chain([first_block], blocks), first.tokenizer, arguments.context)
        if not (window := next(windows, None)):
            raise ValueError(f"{arguments.file} is too short to predict anything in")
        quality = _measure(chain([window], windows), instances, arguments.file, max_windows)
        figures = quality.figures(compared=bool(others))
    if arguments.json:
        print(json.dumps(figures))
    else:
        print(*(f"{name:20} {value:{_FORMATS.get(name, '.3f')}}" for name, value in figures.items()), sep="\n")
