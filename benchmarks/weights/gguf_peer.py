"""Runs the same GGUF files in jax-engine and in llama.cpp: tokens a second, perplexity, and what opening one takes.

    python -m benchmarks.weights.gguf_peer FILE.gguf [FILE.gguf ...] --text TEXT

The columns are a prefill of 8 prompts of 128 tokens, and decoding for 1, 8 and 32 such prompts. The engines take turns
in each column, and score the same tokens. It needs llama-cpp-python. A file takes several minutes on two cores.
"""

import argparse
import multiprocessing
import os
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from pathlib import Path

import numpy as np
import psutil
from llama_cpp import Llama

from benchmarks.cpu.model_ceiling import PROMPT, STEPS
from benchmarks.families.speed import BATCHES, answer_length, decode_rate, prefill_rate, print_row, warm_up
from benchmarks.peers.llama import LlamaCpp
from benchmarks.weights.gguf_divergence import CONTEXT
from jax_engine import LLM
from jax_engine.api.quality import Quality
from jax_engine.cli.perplexity import read_blocks, windows_of
from jax_engine.weights.loading import weight_bytes

_PROMPTS = 8  # in the prefill
_THREADS = len(os.sched_getaffinity(0))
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


def _perplexity(windows: list[list[int]], logits: Callable[[list[int]], np.ndarray]) -> float:
    quality = Quality()
    for window in windows:
        quality.add(np.array(window[1:]), logits(window[:-1]))
    return quality.figures(compared=False)["perplexity"]


def rates(llm: LLM, file: Path, arguments: argparse.Namespace) -> np.ndarray:
    """Tokens a second, as [repeats, columns, engines], with jax-engine first."""
    steps = arguments.new_tokens
    assert PROMPT + answer_length(max(BATCHES), PROMPT, steps) <= CONTEXT, "--new-tokens is too large"
    warm_up(llm, [_PROMPTS * PROMPT, *BATCHES])
    with LlamaCpp(file, _THREADS, max(BATCHES), PROMPT + steps + 1) as peer:

        def turn() -> list[tuple[float, float]]:
            prefill = (prefill_rate(llm, _PROMPTS), peer.prefill_rate(_PROMPTS, PROMPT))
            return [
                prefill,
                *((decode_rate(llm, n, PROMPT, steps), peer.decode_rate(n, PROMPT, steps)) for n in BATCHES),
            ]

        return np.array([turn() for _ in range(arguments.repeats)])


def perplexities(llm: LLM, file: Path, arguments: argparse.Namespace) -> tuple[float, float]:
    instance = llm._instance
    windows = list(islice(windows_of(read_blocks(arguments.text), instance.tokenizer, CONTEXT), arguments.windows))
    ours = _perplexity(windows, lambda tokens: np.concatenate(list(instance.runner.logits(tokens))))
    scorer = Llama(str(file), n_ctx=CONTEXT, n_threads_batch=_THREADS, logits_all=True, verbose=False)

    def logits(tokens: list[int]) -> np.ndarray:
        scorer.reset()
        scorer.eval(tokens)
        return scorer.scores[: len(tokens)]

    return ours, _perplexity(windows, logits)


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
        with LLM(str(file), log_level="warning", **_SETTINGS) as llm:
            turns = rates(llm, file, arguments)
            ours, theirs = perplexities(llm, file, arguments)
        ratios = turns[..., 0] / turns[..., 1]
        print_row("", STEPS)
        print_row("jax-engine", np.median(turns[..., 0], axis=0), ".0f")
        print_row("llama.cpp", np.median(turns[..., 1], axis=0), ".0f")
        for name, reduce in (("ratio", np.median), ("  lowest", np.min), ("  highest", np.max)):
            print_row(name, reduce(ratios, axis=0), ".2f")
        print(f"perplexity {ours:.4f}, against llama.cpp's {theirs:.4f}: {ours / theirs - 1:+.2%}", flush=True)


if __name__ == "__main__":
    main()
