"""Checks that no caller can exhaust or stall the server. It needs Linux. The exit status is 1 if a target is missed.

memory       the peak memory for the costliest request of each kind, above the idle server's
refusals     the time to refuse a request that is past a limit
fairness     a light tenant's p99 time to first token beside each overload, over that beside an ordinary heavy load
connections  health, and a light tenant's time to first token, beside 10,000 idle or slow connections

The script kills a server that uses more than 4 GiB, and each case has a time limit.
"""

import argparse
import asyncio
import multiprocessing
import os
import random
import re
import resource
import signal
import sys
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from benchmarks.serving import overloads as loads
from benchmarks.serving.caller import caller, random_prompt
from benchmarks.serving.process import our_command, running

MOST_MIB = 512
MOST_SECONDS_TO_REFUSE = 1
MOST_SLOWDOWN = 3
CAP_MIB = 4096
CAP_SECONDS = 1200
CONNECTIONS = 10_000


class Memory:
    """Tracks a server's peak memory. Samples include its children, and Linux's record catches spikes between them."""

    def __init__(self, pid):
        self.pid = pid
        self.sampled = 0
        self.done = threading.Event()

    def watch(self):
        while not self.done.wait(0.05):
            self.sampled = max(self.sampled, loads.resident_mib(self.pid))
            if self.sampled > CAP_MIB:
                os.kill(self.pid, signal.SIGKILL)
                return

    def take_peak(self):
        """Returns the peak in MiB since the last call."""
        recorded = int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{self.pid}/status").read_text())[1]) / 2**10
        Path(f"/proc/{self.pid}/clear_refs").write_text("5")
        peak = max(recorded, self.sampled)
        self.sampled = 0
        return peak


@contextmanager
def served(arguments, *flags):
    with tempfile.TemporaryDirectory() as folder:
        model = (
            [arguments.model] if arguments.model else [loads.write_toy_model(Path(folder)), "--load-format", "dummy"]
        )
        with running(our_command(*model, *flags, "--api-key", "light", "heavy", "third")) as server:
            memory = Memory(server.pid)
            threading.Thread(target=memory.watch, daemon=True).start()
            try:
                yield server._replace(log=None), memory
            finally:
                memory.done.set()


def chosen(cases, arguments):
    return {name: case for name, case in cases.items() if re.search(arguments.only, name)}.items()


def verdict(passed, text):
    print("ok    " if passed else "MISSED", text, flush=True)
    return passed


async def timed(client, load):
    start = time.perf_counter()
    status, text = await asyncio.wait_for(loads.send(client, load), CAP_SECONDS)
    return status, re.sub(r'^\{"error":\{"message":"', "", text), time.perf_counter() - start


async def memory(arguments):
    """One server takes all the requests, so each figure includes whatever the earlier requests left behind."""
    with served(arguments, "--kv-cache-tokens", 2**18) as (server, watched):
        async with caller(server, "heavy") as client:
            await loads.send(client, loads.complete())
            idle = loads.resident_mib(server.pid)
            for name, make in chosen(loads.costliest(), arguments):
                load = make()
                watched.take_peak()
                status, text, seconds = await timed(client, load)
                above = watched.take_peak() - idle
                outcome = "" if status == 200 else f": {status} {text[:150]}"
                yield verdict(status == 200 and above < MOST_MIB, f"{above:4.0f} MiB {seconds:6.1f} s  {name}{outcome}")


async def refusals(arguments):
    with served(arguments, "--max-model-len", 8192) as (server, _):
        async with caller(server, "heavy") as client:
            for name, make in chosen(loads.past_limits(), arguments):
                status, text, seconds = await timed(client, make())
                passed = status in (400, 413) and seconds < MOST_SECONDS_TO_REFUSE
                yield verdict(passed, f"{seconds:5.2f} s  {name}: {status} {text[:110]}")


async def _overload(server, name, seconds, begun):
    async with caller(server, "heavy") as heavy, caller(server, "third") as third:
        if name in loads.SLOW_OPENINGS or name == "silent gRPC":
            begun.set()
            address = server.url if name in loads.SLOW_OPENINGS else server.grpc_address
            kept = await loads.hold_connections(address, CONNECTIONS, loads.SLOW_OPENINGS.get(name, b""), seconds)
            return f"{kept} still open"
        if name == "plain":
            plain = [loads.complete(loads.ids(512), 64, ignore_eos=True) for _ in range(512)]
            sending = [loads.repeat(heavy, plain[client::32], seconds, 1) for client in range(32)]
        elif name == "two that cannot share the pool":
            large = [loads.complete(loads.ids(6500), 1500, ignore_eos=True) for _ in range(2)]
            sending = [loads.repeat(heavy, large[:1], seconds, 1), loads.repeat(third, large[1:], seconds, 1)]
        else:
            make = loads.overloads(8192)[name]
            # Lists of bad words that are all alike would be compiled only once.
            sending = [loads.repeat(heavy, [make() for _ in range(40 if make is loads.bad_words else 1)], seconds, 4)]
        begun.set()
        first, *others = await asyncio.gather(*sending)
        return f"statuses {dict(sum(others, first))}"


def _in_another_process(*arguments):
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    return asyncio.run(_overload(*arguments))


async def probe_during_overload(server, name, seconds):
    """Returns the light tenant's times to first token, the statuses of /health, and the outcome of the overload.

    Another process sends the overload, so that it does not delay the light tenant's client.
    """
    generator = random.Random(name)
    times = []
    healths = set()
    context = multiprocessing.get_context("spawn")
    with context.Manager() as shared, ProcessPoolExecutor(1, context) as pool:
        begun = shared.Event()
        overload = pool.submit(_in_another_process, server, name, seconds, begun)
        begun.wait(CAP_SECONDS)
        while not overload.done():
            async with caller(server, "light") as light, asyncio.timeout(CAP_SECONDS):  # on a new connection
                times.append(await light.seconds_to_first_token(random_prompt(generator, 16)))
                async with light.session.get("/health") as reply:
                    healths.add(reply.status)
                if "gRPC" in name:
                    await light.tokens("Inference", [20], 1)
            await asyncio.sleep(generator.uniform(0, 0.1))
    return times, healths, overload.result()


def percentiles(times):
    median, p99 = 1000 * np.percentile(times, [50, 99])
    return p99, f"p50 {median:5.0f} ms, p99 {p99:5.0f} ms of {len(times):3}"


async def fairness(arguments):
    names = dict.fromkeys([*loads.overloads(8192), "silent", "two that cannot share the pool"])
    with served(arguments, "--max-model-len", 8192, "--kv-cache-tokens", 12288) as (server, _):
        times, _, outcome = await probe_during_overload(server, "plain", arguments.seconds)
        plain, figures = percentiles(times)
        print(f"              {figures}  a plain heavy load: {outcome}")
        for name, _ in chosen(names, arguments):
            times, _, outcome = await probe_during_overload(server, name, arguments.seconds)
            p99, figures = percentiles(times)
            yield verdict(p99 <= MOST_SLOWDOWN * plain, f"{p99 / plain:5.2f}x {figures}  {name}: {outcome}")


async def connections(arguments):
    with served(arguments, "--max-model-len", 8192) as (server, watched):
        idle = loads.resident_mib(server.pid)
        watched.take_peak()
        for name, _ in chosen(dict.fromkeys([*loads.SLOW_OPENINGS, "silent gRPC"]), arguments):
            times, healths, outcome = await probe_during_overload(server, name, arguments.seconds)
            figures = f"health {healths}, {percentiles(times)[1]}, {watched.take_peak() - idle:.0f} MiB"
            yield verdict(healths == {200}, f"{figures}  {name}: {outcome}")


async def main():
    checks = {check.__name__: check for check in (memory, refusals, fairness, connections)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("check", choices=checks)
    parser.add_argument("--model", help="with SmolLM2's tokenizer; unset, a toy whose steps take almost no time")
    parser.add_argument("--seconds", type=float, default=20, help="of each overload")
    parser.add_argument("--only", default="", help="a regular expression for the names of the cases to run")
    arguments = parser.parse_args()
    return all([passed async for passed in checks[arguments.check](arguments)])


if __name__ == "__main__":
    sys.exit(not asyncio.run(main()))
