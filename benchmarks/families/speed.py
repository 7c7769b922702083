"""Times Qwen3.5-0.8B, Gemma 4 E2B, SmolLM2-360M or Llama 3.1 8B with random weights, against their ceilings.

The columns are a prefill of 8 prompts of 128 tokens, and decoding of 1, 8 and 32 requests. The ceiling is that of
`cpu.model_ceiling`, from the machine's rates as measured between the runs.
"""

import argparse
import time
from collections.abc import Iterable
from functools import partial
from statistics import median

import jax.numpy as jnp

from benchmarks.cpu.ceilings import Ceilings
from benchmarks.cpu.model_ceiling import PROMPT, STEPS, Rates, ceiling
from benchmarks.families import models
from benchmarks.families.models import generate, random_prompts, recorded_launches, runner_of, start_engine
from jax_engine import LLM
from jax_engine.kernels.cpu.backend import CpuBackend
from jax_engine.model.decoder import Decoder

BATCHES = (1, 8, 32)
_STEP_TOKENS = 512  # the default on a CPU
_UNTIMED_STEPS = 2  # The engine launches a step ahead, so the first launches of a decode wait for the prefill.


def prefill_rate(llm: LLM, count: int) -> float:
    prompts = random_prompts(llm, count, PROMPT)
    start = time.perf_counter()
    generate(llm, prompts, 1)
    return count * PROMPT / (time.perf_counter() - start)


def answer_length(batch: int, context: int, steps: int) -> int:
    """The first requests decode while the last are prefilled, so they need more tokens than are timed."""
    return steps + _UNTIMED_STEPS + 1 + -(-batch * context // (_STEP_TOKENS - batch))


def decode_rate(llm: LLM, batch: int, context: int, steps: int) -> float:
    """Times the steps in which the whole batch decodes, so that one prefill is enough and its noise is left out."""
    with recorded_launches(llm) as launches:
        generate(llm, random_prompts(llm, batch, context), answer_length(batch, context, steps))
    times = [launch.time for launch in launches if launch.sequences == launch.tokens == batch][_UNTIMED_STEPS:]
    return batch * steps / (times[steps] - times[0])


def warm_up(llm: LLM, sizes: Iterable[int]) -> None:
    """Compiles the buckets for steps of these sizes."""
    runner = runner_of(llm)
    buckets = runner.programs.buckets
    runner.warm_up({buckets.holding(min(size, buckets.sizes[-1])) for size in sizes})
    generate(llm, random_prompts(llm, 1, 2), 2)


def measure(
    config: models.Config, weights: str, ceilings: Ceilings, arguments: argparse.Namespace
) -> tuple[list[float], list[float]]:
    """Returns the tokens a second in each column, and their ceilings."""
    context = arguments.context
    steps = arguments.new_tokens
    length = max(PROMPT + 1, context + answer_length(max(BATCHES), context, steps))
    settings = {"max_model_len": length, "max_num_seqs": max(BATCHES), "enable_prefix_caching": False}
    with start_engine(config, weights, **settings) as llm:
        warm_up(llm, [arguments.prompts * PROMPT, *BATCHES])
        columns = [partial(prefill_rate, llm, arguments.prompts)]
        columns += [partial(decode_rate, llm, batch, context, steps) for batch in BATCHES]
        samples = [Rates.sample(ceilings, weights)]
        figures = []
        for column in columns:
            runs = []
            for _ in range(arguments.repeats):
                runs.append(column())
                samples.append(Rates.sample(ceilings, weights))
            figures.append(median(runs))
        model = Decoder(runner_of(llm).programs.architecture, jnp.bfloat16)
    rates = Rates.median(samples)
    depths = [PROMPT] + [context + steps // 2] * len(BATCHES)
    work = (step._replace(depth=depth) for step, depth in zip(STEPS.values(), depths, strict=True))
    return figures, [ceiling(model, weights, step, rates) for step in work]


def measure_llama_cpp(config: models.Config, weights: str, threads: int, arguments: argparse.Namespace) -> list[float]:
    from benchmarks.families.random_gguf import random_file
    from benchmarks.peers.llama import LlamaCpp

    length = max(PROMPT, arguments.context + arguments.new_tokens + 1)
    with random_file(config, weights) as file, LlamaCpp(file, threads, max(BATCHES), length) as peer:
        columns = [partial(peer.prefill_rate, arguments.prompts, PROMPT)]
        columns += [partial(peer.decode_rate, batch, arguments.context, arguments.new_tokens) for batch in BATCHES]
        return [median(column() for _ in range(arguments.repeats)) for column in columns]


def _ratios(values: list[float], bases: list[float]) -> list[float]:
    return [value / base for value, base in zip(values, bases, strict=True)]


def print_row(name: str, cells: Iterable[object], form: str = "") -> None:
    print(f"{name:32}", *(f"{cell:>11{form}}" for cell in cells), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    names = ["smollm2", "qwen3_5", "gemma4", "llama_8b"]
    add("--models", nargs="+", choices=names, default=names[:3])
    add("--weights", nargs="+", choices=["bfloat16", "int4"], default=["bfloat16", "int4"])
    add("--periods", type=int, help="of the layer pattern; Qwen3.5 has 6 and Gemma 4 has 7. SmolLM2 is always whole")
    add("--prompts", type=int, default=8, help="in the prefill; four fill a step [8]")
    add("--context", type=int, default=PROMPT, help="tokens in each prompt of a decode, at least 2 [128]")
    add("--new-tokens", type=int, default=64, help="timed steps of a decode [64]")
    add("--repeats", type=int, default=3, help="runs to take the median of [3]")
    add(
        "--llama-cpp", action="store_true", help="time llama.cpp on the same shapes; it needs llama-cpp-python and gguf"
    )
    arguments = parser.parse_args()
    if arguments.context < 2:
        parser.error(f"--context must be at least 2, not {arguments.context}")
    periods = [arguments.periods] if arguments.periods else []
    configs = {"smollm2": models.smollm2(), "qwen3_5": models.qwen3_5(*periods), "gemma4": models.gemma4(*periods)}
    configs["llama_8b"] = models.llama_8b()
    backend = CpuBackend.from_environment()
    ceilings = Ceilings(backend)
    print_row(backend.describe(), STEPS)
    for weights in arguments.weights:
        baseline = None
        for name in sorted(arguments.models, key=names.index):
            config = configs[name]
            figures, most = measure(config, weights, ceilings, arguments)
            shares = _ratios(figures, most)
            print_row(f"{name}, {config['num_hidden_layers']} layers, {weights}", figures, ".1f")
            print_row("  share of the ceiling", shares, ".0%")
            if name == "smollm2":
                baseline = shares
                continue
            if baseline:
                print_row("  over SmolLM2's share", _ratios(shares, baseline), ".2f")
            if arguments.llama_cpp:
                theirs = measure_llama_cpp(config, weights, backend.threads, arguments)
                print_row("  llama.cpp", theirs, ".1f")
                print_row("  over llama.cpp", _ratios(figures, theirs), ".2f")


if __name__ == "__main__":
    main()
