"""Tries to tell from the time to first token whether a prompt was sent before, by another key or by the same one.

In each trial one key sends a new prompt, and the prober then times either that prompt or a new one. All trials are
shuffled together. The AUC is the chance that a repeat is quicker than a new prompt: 0.5 is no leak, and near 1 within a
key shows that the probe works. Its 95% interval comes from a bootstrap, so it misses by chance in one run of twenty.
"""

import argparse
import asyncio
import random
from collections import defaultdict
from itertools import product

import numpy as np

from benchmarks.serving.caller import caller, random_prompt
from benchmarks.serving.process import our_command, running


def auc(repeats, fresh):
    return (1 + np.sign(fresh[None, :] - repeats[:, None]).mean()) / 2


def interval(repeats, fresh):
    draw = np.random.default_rng(0).choice
    return np.percentile([auc(draw(repeats, len(repeats)), draw(fresh, len(fresh))) for _ in range(4000)], [2.5, 97.5])


async def measure(server, arguments):
    generator = random.Random(arguments.seed)
    times = defaultdict(list)
    async with caller(server, "prober") as prober, caller(server, "other") as other:
        senders = {"across keys": other, "within a key": prober}
        trials = list(product(senders, (True, False))) * arguments.trials
        generator.shuffle(trials)
        for scope, repeated in trials:
            sent, unsent = (random_prompt(generator, arguments.input_len) for _ in range(2))
            await senders[scope].tokens("HTTP", sent, 1)
            times[scope, repeated].append(await prober.seconds_to_first_token(sent if repeated else unsent))
    for scope in senders:
        repeats = np.array(times[scope, True])
        fresh = np.array(times[scope, False])
        low, high = interval(repeats, fresh)
        medians = (
            f"median {1000 * np.median(repeats):.1f} ms for a repeat and {1000 * np.median(fresh):.1f} ms for a new one"
        )
        print(f"{scope:12} AUC {auc(repeats, fresh):.3f} ({low:.3f} to {high:.3f}); {medians}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--input-len", type=int, default=65)
    parser.add_argument("--trials", type=int, default=150, help="of each of the four kinds")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with running(our_command(arguments.model, "--api-key", "prober", "other")) as server:
        asyncio.run(measure(server, arguments))


if __name__ == "__main__":
    main()
