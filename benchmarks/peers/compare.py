"""Times jax-engine beside vLLM, llama.cpp and OpenVINO, and against this machine's ceiling.

    python -m benchmarks.peers.compare MODEL --weights int4 --peer llama.cpp PYTHON FILE.gguf

The work is batches of 1, 8 and 32 distinct prompts of 128 tokens, greedy, with no prefix cache. Prefill is that of the
batch of 8. All the engines stay loaded, and take turns at each batch, so that a change in the machine's speed meets
them alike. An engine is suspended outside its turn, and the ceiling's rates are measured between the turns.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
from contextlib import ExitStack, closing

import numpy as np

from benchmarks.cpu.ceilings import Ceilings
from benchmarks.cpu.model_ceiling import PROMPT, STEPS, WEIGHTS, Rates, ceilings_of, prompts_for
from benchmarks.families.speed import BATCHES, print_row
from benchmarks.peers import worker
from jax_engine.kernels.cpu.backend import CpuBackend

PREFILL_BATCH = 8
OURS = "jax-engine"
FAR_BEHIND = 0.6  # A peer that is under this share of the best one in every column sits out the later rounds.


class Engine:
    """A process of `worker.py`."""

    def __init__(self, name: str, python: str, *arguments: str) -> None:
        self.name = name
        command = [python, "-m", worker.__name__, name, *arguments]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._process = subprocess.Popen(command, **pipes, text=True, errors="replace", process_group=0)

    def seconds(self, prompts: worker.Prompts) -> list[float]:
        """The time of the prefill, and that of the decode."""
        os.killpg(self._process.pid, signal.SIGCONT)
        print(json.dumps(prompts), file=self._process.stdin, flush=True)
        for line in self._process.stdout:
            if line.startswith(worker.ANSWER):
                os.killpg(self._process.pid, signal.SIGSTOP)
                return json.loads(line.removeprefix(worker.ANSWER))
        sys.exit(f"{self.name} ended without an answer")

    def close(self) -> None:
        os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()


def run_round(engines: list[Engine], ceilings: Ceilings, weights: str) -> tuple[np.ndarray, Rates]:
    """Returns tokens a second as [engines, columns], and the machine's rates."""
    figures = np.zeros((len(engines), len(STEPS)))
    samples = []
    for column, batch in enumerate(BATCHES, start=1):
        for row, engine in enumerate(engines):
            samples.append(Rates.sample(ceilings, weights))
            prefill, decode = engine.seconds(prompts_for(batch))
            figures[row, column] = batch * worker.NEW_TOKENS / decode
            if batch == PREFILL_BATCH:
                figures[row, 0] = batch * PROMPT / prefill
    return figures, Rates.median(samples)


def run_rounds(engines: list[Engine], ceilings: Ceilings, weights: str, count: int) -> tuple[np.ndarray, list[Rates]]:
    """Returns tokens a second as [rounds, engines, columns], or NaN where a peer sat out, and the rounds' rates."""
    figures = np.full((count, len(engines), len(STEPS)), np.nan)
    rates = []
    rows = list(range(len(engines)))
    for table in figures:
        table[rows], round_rates = run_round([engines[row] for row in rows], ceilings, weights)
        rates.append(round_rates)
        rows = [0, *(row for row in rows[1:] if (table[row] > FAR_BEHIND * np.nanmax(table[1:], axis=0)).any())]
    return figures, rates


def print_spread(name: str, rounds: np.ndarray, form: str) -> None:
    for title, reduce in ((name, np.median), ("  lowest", np.min), ("  highest", np.max)):
        print_row(title, reduce(rounds, axis=0), form)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--weights", choices=WEIGHTS, default="bfloat16", help="for jax-engine [bfloat16]")
    parser.add_argument("--rounds", type=int, default=3, help="whose median and range are shown [3]")
    parser.add_argument(
        "--peer",
        nargs=3,
        action="append",
        default=[],
        metavar=("NAME", "PYTHON", "MODEL"),
        help="vLLM, llama.cpp or OpenVINO; the Python that has it; and the model in its format. It may be repeated",
    )
    arguments = parser.parse_args()
    if unknown := {name for name, *_ in arguments.peer} - (worker.ENGINES.keys() - {OURS}):
        parser.error(f"--peer takes vLLM, llama.cpp or OpenVINO, not {min(unknown)!r}")
    backend = CpuBackend.from_environment()
    ceilings = Ceilings(backend)
    most_at = ceilings_of(arguments.model, arguments.weights)
    with ExitStack() as stack:
        engines = []
        for command in [(OURS, sys.executable, arguments.model, arguments.weights), *arguments.peer]:
            engines.append(stack.enter_context(closing(Engine(*command))))
            engines[-1].seconds(prompts_for(1))  # It loads and compiles, while the others are suspended.
        figures, rates = run_rounds(engines, ceilings, arguments.weights, arguments.rounds)
    print_row(backend.describe(), STEPS)
    for engine, row in zip(engines, np.nanmedian(figures, axis=0), strict=True):
        print_row(engine.name, row, ".1f")
    print("rounds run:", *np.isfinite(figures[..., 0]).sum(axis=0))
    if arguments.peer:
        print_spread("times the best peer", figures[:, 0] / np.nanmax(figures[:, 1:], axis=1), ".2f")
    print_spread("share of the ceiling", figures[:, 0] / [most_at(each) for each in rates], ".0%")
    print(Rates.median(rates).describe())


if __name__ == "__main__":
    main()
