"""Measure prefill and decode rates and the time to first token."""

import argparse
import json
import random
import statistics
from dataclasses import asdict

from jax_engine.cli.flags import add_engine_settings, engine_config
from jax_engine.core import checks
from jax_engine.core.sampling import SamplingParams
from jax_engine.llm import LLM

_COLUMNS = ("batch", "input", "output", "prefill tokens/s", "decode tokens/s", "first token ms")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_engine_settings(parser)
    work = parser.add_argument_group("workload", "Distinct random prompts, greedy, with no prefix cache.")
    work.add_argument("--batch-size", type=int, nargs="+", default=[1, 8, 32], help="requests at once [1 8 32]")
    work.add_argument("--input-len", type=int, nargs="+", default=[128], help="tokens in each prompt [128]")
    work.add_argument("--output-len", type=int, default=64, help="tokens to decode after the first [64]")
    work.add_argument("--repeats", type=int, default=3, help="runs to take the median of [3]")
    work.add_argument("--json", action="store_true", help="print a JSON object for each row")


def _run_once(llm: LLM, prompts: list[list[int]], tokens: int) -> tuple[float, float]:
    """Seconds until the last request has ended, and the median seconds to a first token."""
    params = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)
    results = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params, use_tqdm=False)
    if failed := [result.outputs[0] for result in results if result.outputs[0].finish_reason == "error"]:
        raise ValueError(failed[0].stop_reason)
    times = [result.metrics for result in results]
    start = min(each.arrival_time for each in times)
    return max(each.finished_time for each in times) - start, statistics.median(
        t.first_token_time for t in times
    ) - start


def _measure(llm: LLM, batch: int, length: int, output: int, repeats: int) -> tuple[float, ...]:
    """Decode time is what the further tokens add to a run that makes only the first."""
    ids = sorted(llm.get_tokenizer().get_vocab().values())[:-256] or [0]
    generator = random.Random(0)

    def run(tokens: int) -> tuple[float, float]:
        return _run_once(llm, [generator.choices(ids, k=length) for _ in range(batch)], tokens)

    run(min(1 + output, 1 + batch))  # This one compiles the steps that the others use.
    prefill, first_token = map(statistics.median, zip(*(run(1) for _ in range(repeats)), strict=True))
    decode = statistics.median(run(1 + output)[0] for _ in range(repeats)) - prefill
    return batch, length, output, batch * length / prefill, batch * output / decode, first_token * 1000


def run(arguments: argparse.Namespace) -> None:
    for name in ("batch_size", "input_len", "output_len", "repeats"):
        value = getattr(arguments, name)
        for each in value if isinstance(value, list) else [value]:
            checks.integer(f"--{name.replace('_', '-')}", each, 1, 2**24)
    length = max(arguments.input_len) + arguments.output_len + 1
    config = engine_config(
        arguments, max_model_len=length, max_num_seqs=max(arguments.batch_size), enable_prefix_caching=False
    )
    if config.max_model_len and config.max_model_len < length:
        raise ValueError(f"this workload needs max_model_len {length}, not {config.max_model_len}")
    with LLM(**asdict(config)) as llm:
        if not arguments.json:
            print(*_COLUMNS, sep="  ")
        for input_length in arguments.input_len:
            for batch in arguments.batch_size:
                figures = _measure(llm, batch, input_length, arguments.output_len, arguments.repeats)
                row = dict(zip(_COLUMNS, figures, strict=True))
                cells = (f"{figure:{len(name)}.0f}" for name, figure in row.items())
                print(json.dumps(row) if arguments.json else "  ".join(cells), flush=True)
