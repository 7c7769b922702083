"""Runs the same GGUF files in jax-engine and in llama.cpp: tokens a second, perplexity, and what opening one takes.

    python -m benchmarks.weights.gguf_peer FILE.gguf [FILE.gguf ...] --text TEXT

The columns are a prefill of 8 prompts of 128 tokens, and decoding for 1, 8 and 32 such prompts. Both engines score the
same tokens. It needs llama-cpp-python. A file takes about a minute with `--repeats 1 --new-tokens 16 --windows 2`.
"""

import argparse
import multiprocessing
import os
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import median

import numpy as np
import psutil
from llama_cpp import Llama

from benchmarks.families.peer import open_llama_cpp
from benchmarks.families.speed import BATCHES, PROMPT, answer_length, decode_rate, prefill_rate, warm_up
from benchmarks.weights.gguf_divergence import CONTEXT
from jax_engine import LLM
from jax_engine.api.quality import Quality
from jax_engine.cli.perplexity import read_blocks, windows_of
from jax_engine.weights.loading import weight_bytes

_PROMPTS = 8  # in the prefill
_SETTINGS = {"max_model_len": CONTEXT, "max_num_seqs": max(BATCHES), "enable_prefix_caching": False}


def opening(file: Path) -> str:
    """It runs in a new process, whose imports are done, so that the peak is this file's alone."""
    before = psutil.Process().memory_info().rss
    start = time.perf_counter()
    with LLM(str(file), log_level="warning", **_SETTINGS) as llm:
        seconds = time.perf_counter() - start
        peak = 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
        loaded = weight_bytes(llm._instance.runner.store.placed())
    return (
        f"opens in {seconds:.1f} s; {loaded / 1e6:.0f} MB loaded, {loaded / file.stat().st_size:.2f} times the file; "
        f"the peak is {peak / 1e6:.0f} MB, and adds {(peak - before) / loaded:.2f} times the loaded size to the process"
    )


def _rates(
    prefill: Callable[[], float], decode: Callable[[int, int, int], float], arguments: argparse.Namespace
) -> list[float]:
    columns = [prefill, *(partial(decode, batch, PROMPT, arguments.new_tokens) for batch in BATCHES)]
    return [median(column() for _ in range(arguments.repeats)) for column in columns]


def _perplexity(windows: list[list[int]], logits: Callable[[list[int]], np.ndarray]) -> float:
    quality = Quality()
    for window in windows:
        quality.add(np.array(window[1:]), logits(window[:-1]))
    return quality.figures(compared=False)["perplexity"]


def measure(file: Path, arguments: argparse.Namespace) -> tuple[list[float], list[list[int]]]:
    """Returns jax-engine's figures, and the windows of tokens that it scored."""
    assert PROMPT + answer_length(max(BATCHES), PROMPT, arguments.new_tokens) <= CONTEXT, "--new-tokens is too large"
    with LLM(str(file), log_level="warning", **_SETTINGS) as llm:
        warm_up(llm, [_PROMPTS * PROMPT, *BATCHES])
        rates = _rates(partial(prefill_rate, llm, _PROMPTS), partial(decode_rate, llm), arguments)
        instance = llm._instance
        windows = list(islice(windows_of(read_blocks(arguments.text), instance.tokenizer, CONTEXT), arguments.windows))
        perplexity = _perplexity(windows, lambda tokens: np.concatenate(list(instance.runner.logits(tokens))))
    return [*rates, perplexity], windows


def measure_llama_cpp(file: Path, windows: list[list[int]], arguments: argparse.Namespace) -> list[float]:
    threads = len(os.sched_getaffinity(0))
    with open_llama_cpp(file, threads, max(BATCHES), PROMPT + arguments.new_tokens + 1) as peer:
        rates = _rates(partial(peer.prefill_rate, _PROMPTS, PROMPT), peer.decode_rate, arguments)
    scorer = Llama(str(file), n_ctx=CONTEXT, n_threads_batch=threads, logits_all=True, verbose=False)

    def logits(tokens: list[int]) -> np.ndarray:
        scorer.reset()
        scorer.eval(tokens)
        return scorer.scores[: len(tokens)]

    return [*rates, _perplexity(windows, logits)]


def _print_row(name: str, figures: list[float], decimals: int) -> None:
    print(f"{name:12}", *(f"{rate:11.{decimals}f}" for rate in figures[:-1]), f"{figures[-1]:11.4f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--text", type=Path, default=Path("README.md"), help="to score [README.md]")
    parser.add_argument("--windows", type=int, default=16, help=f"of {CONTEXT} tokens to score [16]")
    parser.add_argument("--new-tokens", type=int, default=64, help="timed in each decode [64]")
    parser.add_argument("--repeats", type=int, default=3, help="of each column, whose median is shown [3]")
    arguments = parser.parse_args()
    for file in arguments.files:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as new_process:
            print(file.name, new_process.submit(opening, file).result())
        names = ["prefill", *(f"decode x{batch}" for batch in BATCHES), "perplexity"]
        print(" " * 12, *(f"{name:>11}" for name in names))
        ours, windows = measure(file, arguments)
        _print_row("jax-engine", ours, 0)
        theirs = measure_llama_cpp(file, windows, arguments)
        _print_row("llama.cpp", theirs, 0)
        _print_row("ratio", [our / their for our, their in zip(ours, theirs, strict=True)], 2)


if __name__ == "__main__":
    main()
