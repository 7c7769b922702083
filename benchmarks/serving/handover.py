"""Measures the cost of handing prefill to decode, and the stalls that this removes. Each worker has one core.

The script acts as the router. In the unsplit case, the same two workers each take half of the streams and half of the
prompts. A prompt then stalls them for a few long steps, which can be under 1% of the gaps, so p99 alone can miss them.
"""

import argparse
import json
import os
import random
import secrets
import statistics
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

from benchmarks.serving.process import our_command, running

GENERATE = "/inference/v1/generate"
OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def post(url, body):
    request = urllib.request.Request(url, json.dumps(body).encode(), {"content-type": "application/json"})
    return OPENER.open(request, timeout=600)


def metric(worker, name):
    """Returns the metric, summed over its labels."""
    lines = OPENER.open(f"{worker.url}/metrics").read().decode().splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith(f"vllm:{name}{{"))


def body(prompt, max_tokens, **fields):
    params = {"max_tokens": max_tokens, "temperature": 0, "ignore_eos": True}
    return {"token_ids": prompt, "sampling_params": params, **fields}


def first_token(worker, prompt, transfer=None):
    """Returns the seconds that the first token took, and the response."""
    began = time.perf_counter()
    response = json.load(post(worker.url + GENERATE, body(prompt, 1, kv_transfer_params=transfer)))
    return time.perf_counter() - began, response


def hand_over(prefill, decode, prompt):
    """Returns the seconds spent on each worker."""
    computing, held = first_token(prefill, prompt, {"do_remote_decode": True})
    resuming, resumed = first_token(decode, prompt, held["kv_transfer_params"])
    assert resumed["choices"] == held["choices"], "the two workers disagree"
    assert resumed["usage"]["prompt_tokens_details"]["cached_tokens"] >= len(prompt) - 16, "the pages did not come"
    return computing, resuming


def gaps_during(work, workers, longest):
    """The seconds between the tokens of one stream on each of `workers`, for as long as `work` runs."""
    done = threading.Event()
    begun = threading.Barrier(len(workers) + 1, timeout=60)

    def stream(worker):
        """Starts a new request whenever one ends. The wait for a request's first token is not counted as a gap."""
        requests = []
        while not done.is_set():
            requests.append(times := [])
            with post(worker.url + GENERATE, body(list(range(100, 108)), longest, stream=True)) as lines:
                for line in lines:
                    if line.startswith(b"data: {"):
                        times.append(time.perf_counter())
                        if len(requests) == len(times) == 1:
                            begun.wait()
                        if done.is_set():
                            break
        return [later - earlier for times in requests for earlier, later in pairwise(times)]

    with ThreadPoolExecutor(len(workers)) as threads:
        streams = [threads.submit(stream, worker) for worker in workers]
        try:
            begun.wait()
            work()
        finally:
            done.set()
    return sorted(gap for future in streams for gap in future.result())


def start_at_intervals(tasks, seconds):
    """Starts the tasks this many seconds apart, whether or not the previous one has ended."""
    with ThreadPoolExecutor(len(tasks)) as threads:
        started = []
        for task in tasks:
            started.append(threads.submit(task))
            time.sleep(seconds)
    for future in started:
        future.result()


def watch_for_pauses():
    """A virtual machine can stand still for seconds, which would look like a worker's stall."""
    while True:
        began = time.perf_counter()
        time.sleep(0.25)
        if (seconds := time.perf_counter() - began) > 1:
            print(f"  (this script was itself paused for {seconds:.1f} s, so the next figures are not the workers')")


def measure(prefill, decode, arguments):
    generator = random.Random(0)
    length = arguments.prompt_tokens

    def prompt():
        return generator.choices(range(100, 256), k=length)

    hand_over(prefill, decode, prompt())  # A first hand-over opens the connection, and touches the pools' memory.
    before = metric(decode, "kv_transfer_seconds_sum")
    times = [hand_over(prefill, decode, prompt()) for _ in range(arguments.repeats)]
    pulling = (metric(decode, "kv_transfer_seconds_sum") - before) / arguments.repeats
    computing, resuming = map(statistics.mean, zip(*times, strict=True))
    print(f"{length} tokens, mean of {arguments.repeats}: computing them takes {computing * 1e3:.0f} ms")
    print(f"  pulling their pages: {pulling * 1e3:.0f} ms, {pulling / computing:.1%}")
    print(f"  the decode worker's first token, last page included: {resuming * 1e3:.0f} ms, {resuming / computing:.1%}")

    period = 1.25 * computing
    pair = (prefill, decode)
    arrivals = range(arguments.arrivals)
    layouts = {
        "unsplit": (pair, [lambda at=at: first_token(pair[at % 2], prompt()) for at in arrivals]),
        "split": ((decode,), [lambda: hand_over(prefill, decode, prompt()) for _ in arrivals]),
    }
    print(f"Between the tokens of {arguments.streams} streams, as {len(arrivals)} prompts come {period:.1f} s apart:")
    for name, (workers, tasks) in layouts.items():
        streaming = [workers[at % len(workers)] for at in range(arguments.streams)]
        gaps = gaps_during(lambda tasks=tasks: start_at_intervals(tasks, period), streaming, length)
        median, p99, worst = (1e3 * gaps[int(share * (len(gaps) - 1))] for share in (0.5, 0.99, 1))
        stalled = sum(gap for gap in gaps if 1e3 * gap > 10 * median) / sum(gaps)
        print(f"  {name}: median {median:.0f} ms, p99 {p99:.0f} ms, longest {worst:.0f} ms, of {len(gaps)} gaps")
        print(f"    {stalled:.0%} of the streams' time went to gaps of over ten times the median")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompt-tokens", type=int, default=2000)
    parser.add_argument("--repeats", type=int, default=2, help="of the timed hand-over")
    parser.add_argument("--arrivals", type=int, default=2, help="long prompts, while the streams run")
    parser.add_argument("--streams", type=int, default=4)
    arguments, flags = parser.parse_known_args()
    sizes = ["--max-model-len", arguments.prompt_tokens + 48, "--max-num-seqs", arguments.streams + 4]
    worker = our_command(arguments.model, *sizes, "--kv-transfer-secret", secrets.token_hex(16), *flags)
    first, second = (["taskset", "-c", str(core), *worker] for core in sorted(os.sched_getaffinity(0))[:2])
    with running(first) as prefill, running([*second, "--kv-transfer-peers", prefill.grpc_address]) as decode:
        threading.Thread(target=watch_for_pauses, daemon=True).start()
        measure(prefill, decode, arguments)


if __name__ == "__main__":
    main()
