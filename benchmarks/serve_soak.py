"""Runs a tiny model's server under careless clients, and then checks from outside that nothing was lost or kept.

Several keys use all three transports, with disconnects, deadlines, aborts, slow readers and bad requests. The exit
status is 1 if a check fails.
"""

import argparse
import asyncio
import itertools
import random
import runpy
import sys
import tempfile
import time
from collections import Counter
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from statistics import median

import psutil
from serve_caller import TRANSPORTS, RefusedError, caller, random_prompt
from serve_process import our_command, running

KEYS = ("first", "second", "third")
HABITS = {"read": 40, "disconnect": 15, "deadline": 15, "abort": 15, "bad": 12, "slow": 3}
CONTEXT = 512
SECONDS_FOR_A_REQUEST = 60
MEMORY_SAMPLES = 100
MOST_GROWTH_MIB = 5  # from the second quarter of the run to the last


class Soak:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.openings = [random_prompt(self.random, 40) for _ in range(8)]  # so that the prefix cache has hits
        self.sent, self.faults = Counter(), Counter()
        self.labels = map(str, itertools.count())
        self.aborted = self.admitted = 0
        self.unsure = 0  # A request whose deadline passed before any reply may not have got in.

    async def keep_sending(self, client, until):
        while time.monotonic() < until:
            transport, (habit,) = self.random.choice(TRANSPORTS), self.random.choices(list(HABITS), HABITS.values())
            self.sent[transport, habit] += 1
            try:
                sending = self.send_bad(client, transport) if habit == "bad" else self.send(client, transport, habit)
                fault = await asyncio.wait_for(sending, SECONDS_FOR_A_REQUEST)
            except Exception as error:
                fault = repr(error)
            if fault:
                self.faults[f"{transport}, {habit}: {fault}"] += 1

    async def send_bad(self, client, transport):
        with suppress(RefusedError):
            await client.tokens(transport, self.random.choice([[], [2**31], [20] * CONTEXT]), 4)
            return "it was served"

    async def send(self, client, transport, habit):
        """Returns what was wrong, if anything."""
        prompt = self.random.choice(self.openings) + random_prompt(self.random, self.random.randrange(100))
        length, label = self.random.randint(1, 64 if habit == "read" else 300), next(self.labels)
        deadline = self.random.uniform(0.001, 0.5) if habit == "deadline" else None
        moment, seen = self.random.randint(1, 8), []
        try:
            async with client.stream(transport, prompt, length, label, deadline) as events:
                async for event in events:
                    seen.append(event)
                    if len(seen) == moment and habit == "disconnect":
                        return None
                    if len(seen) == moment and habit == "abort":
                        await client.abort(transport, label)
                    if len(seen) <= moment and habit == "slow":
                        await asyncio.sleep(0.5)
        except TimeoutError:
            self.unsure += not seen
            return None if deadline else "it timed out"
        finally:
            self.admitted += bool(seen)
        reasons = [event.finish_reason for event in seen if event.finish_reason]
        if len(reasons) != 1 or not seen[-1].finish_reason:
            return f"the final events were {reasons}"
        if reasons == ["abort"] and habit == "abort":
            self.aborted += 1
        elif reasons != ["length"] or sum(len(event.tokens) for event in seen) != length:
            return f"it ended with {reasons[0]} and not the tokens that were asked for"
        return None


async def watch_memory(pid, seconds):
    samples = []
    for _ in range(MEMORY_SAMPLES):
        await asyncio.sleep(seconds / MEMORY_SAMPLES)
        samples.append(psutil.Process(pid).memory_info().rss / 2**20)
    return samples


async def measure(server, arguments):
    soak, seconds = Soak(arguments.seed), 60 * arguments.minutes
    async with AsyncExitStack() as stack:
        callers = [await stack.enter_async_context(caller(server, key)) for key in KEYS]
        until = time.monotonic() + seconds
        senders = [soak.keep_sending(callers[index % len(KEYS)], until) for index in range(arguments.clients)]
        memory, *_ = await asyncio.gather(watch_memory(server.pid, seconds), *senders)
        await asyncio.sleep(1)  # The last disconnects have yet to reach the engine.
        return soak, memory, await callers[0].metrics()


def report(soak, memory, metrics):
    for transport in TRANSPORTS:
        print(f"{transport:7}", *(f"{habit} {soak.sent[transport, habit]}" for habit in HABITS), sep="  ")
    print(f"{soak.aborted} streams ended by an abort; {metrics['num_preemptions_total']:.0f} preemptions")
    print("MiB resident at each tenth:", *(f"{each:.1f}" for each in memory[9::10]))
    for fault, count in soak.faults.most_common(10):
        print(f"{count} times {fault}")
    quarter = MEMORY_SAMPLES // 4
    growth = median(memory[-quarter:]) - median(memory[quarter : 2 * quarter])
    left, pool = metrics["num_requests_running"] + metrics["num_requests_waiting"], metrics["kv_cache_usage_perc"]
    began, finished = metrics["time_to_first_token_seconds_count"], metrics["e2e_request_latency_seconds_count"]
    ended, least, most = metrics["request_success_total"], soak.admitted, soak.admitted + soak.unsure
    checks = {
        f"memory grew by {growth:.1f} MiB from the second quarter to the last": growth <= MOST_GROWTH_MIB,
        f"{left:.0f} requests are left, holding {pool:.1%} of the pages": left == pool == 0,
        f"{soak.faults.total()} requests lacked their one final event or their refusal": not soak.faults,
        f"the server began {began:.0f} answers and finished {finished:.0f}": 0 < began == finished,
        f"it ended {ended:.0f} requests, and the clients got in {least} to {most}": least <= ended <= most,
    }
    for check, passed in checks.items():
        print("ok    " if passed else "FAILED", check)
    return all(checks.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--clients", type=int, default=24)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    write_model = runpy.run_path(str(Path(__file__).parents[1] / "tests/tiny.py"))["write_model"]
    # Small enough that requests wait, and some are preempted.
    sizes = ["--max-model-len", CONTEXT, "--max-num-seqs", 12, "--kv-cache-tokens", 3 * CONTEXT]
    with (
        tempfile.TemporaryDirectory() as folder,
        running(our_command(write_model(Path(folder)), *sizes, "--api-key", *KEYS)) as server,
    ):
        if not report(*asyncio.run(measure(server, arguments))):
            sys.exit(1)


if __name__ == "__main__":
    main()
