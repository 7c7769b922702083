"""Measure prefill and decode rates and the time to first token."""

import argparse
import json
import logging
import random
from dataclasses import asdict
from itertools import cycle, islice, product
from statistics import median
from typing import NamedTuple

from jax_engine.api.adapters import LoRARequest
from jax_engine.api.llm import LLM
from jax_engine.cli.flags import add_engine_settings, engine_config
from jax_engine.cli.parser import CommandParser
from jax_engine.core import checks
from jax_engine.core.request.sampling import SamplingParams

logger = logging.getLogger(__name__)

_HEADINGS = ("batch", "input", "output", "prefill tokens/s", "decode tokens/s", "first token ms")
_LARGEST = {"batch_size": 2**14, "input_len": 2**24, "output_len": 2**24, "repeats": 2**24}


class Row(NamedTuple):
    """One line of the results."""

    batch_size: int
    input_len: int
    output_len: int
    prefill_tokens_per_s: float
    decode_tokens_per_s: float | None  # None if the decode time is lost in the prefill time's noise
    first_token_ms: float


def add_arguments(parser: CommandParser) -> None:
    add_engine_settings(parser)
    work = parser.add_argument_group(
        "workload", "Distinct random prompts, greedy, with no prefix cache. They take --lora-modules in turn."
    )
    work.add_argument("--batch-size", type=int, nargs="+", default=[1, 8, 32], help="requests at once [1 8 32]")
    work.add_argument("--input-len", type=int, nargs="+", default=[128], help="tokens in each prompt [128]")
    work.add_argument("--output-len", type=int, default=64, help="tokens to decode after the first [64]")
    work.add_argument("--repeats", type=int, default=3, help="runs to take the median of [3]")
    work.add_argument("--json", action="store_true", help="print a JSON object for each row")


def _run_once(llm: LLM, prompts: list[list[int]], tokens: int) -> tuple[float, float]:
    """Returns the seconds until the last request ends, and the median seconds to a first token."""
    params = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)
    adapters = [LoRARequest(name) for name in llm.config.lora_modules or ()]
    in_turn = list(islice(cycle(adapters), len(prompts))) or None
    results = llm.generate(
        [{"prompt_token_ids": prompt} for prompt in prompts], params, use_tqdm=False, lora_request=in_turn
    )
    if failed := [result.outputs[0] for result in results if result.outputs[0].finish_reason == "error"]:
        raise ValueError(failed[0].stop_reason)
    times = [result.metrics for result in results]
    start = min(metrics.arrival_time for metrics in times)
    total = max(metrics.finished_time - start for metrics in times)
    return total, median(metrics.first_token_time - start for metrics in times)


def measure(llm: LLM, generator: random.Random, batch: int, length: int, output: int, repeats: int) -> Row:
    """Measures one row. The decode time is a full run's time, less that of a run that stops after one token."""
    ids = sorted(llm.get_tokenizer().get_vocab().values())
    ids = ids[: len(ids) // 2]  # Added tokens come last, and the model may have no embedding for them.

    def medians(tokens: int) -> tuple[float, ...]:
        batches = ([generator.choices(ids, k=length) for _ in range(batch)] for _ in range(1 + repeats))
        # The first run compiles, so it is dropped.
        _, *timed = (_run_once(llm, prompts, tokens) for prompts in batches)
        return tuple(map(median, zip(*timed, strict=True)))

    prefill, first_token = medians(1)
    decode = medians(1 + output)[0] - prefill
    decode_rate = batch * output / decode if decode > 0 else None
    return Row(batch, length, output, batch * length / prefill, decode_rate, first_token * 1000)


def _table_line(row: Row) -> str:
    cells = ("-" if figure is None else f"{figure:.0f}" for figure in row)
    return "  ".join(cell.rjust(len(heading)) for heading, cell in zip(_HEADINGS, cells, strict=True))


def run(arguments: argparse.Namespace) -> None:
    for name, largest in _LARGEST.items():
        value = getattr(arguments, name)
        for number in value if isinstance(value, list) else [value]:
            checks.integer(f"--{name.replace('_', '-')}", number, 1, largest)
    length = max(arguments.input_len) + arguments.output_len + 1
    largest_batch = max(arguments.batch_size)
    config = engine_config(arguments, max_model_len=length, max_num_seqs=largest_batch, enable_prefix_caching=False)
    if config.max_model_len and config.max_model_len < length:
        raise ValueError(f"this workload needs max_model_len {length}, not {config.max_model_len}")
    generator = random.Random(0)
    with LLM(**asdict(config)) as llm:
        if (llm.config.kv_cache_tokens or 0) < largest_batch * length:
            logger.warning(
                "The KV pool cannot hold %d requests of %d tokens, so some will wait.", largest_batch, length
            )
        if not arguments.json:
            print(*_HEADINGS, sep="  ", flush=True)
        for input_length, batch in product(arguments.input_len, arguments.batch_size):
            row = measure(llm, generator, batch, input_length, arguments.output_len, arguments.repeats)
            print(json.dumps(row._asdict()) if arguments.json else _table_line(row), flush=True)
