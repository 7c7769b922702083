"""Times a step of 32 decoding requests with other sampling options, and with a larger queue, pool or max_model_len.

Each case takes turns with the plain one in one process, and a ratio is the median of those turns. The host's
time is the CPU time of the engine's thread.
"""

import argparse
import time
from contextlib import closing
from queue import SimpleQueue

import numpy as np

from jax_engine import SamplingParams
from jax_engine.api.instance import ModelInstance
from jax_engine.core.config import EngineConfig

REQUESTS = 32
STEPS = 8
PLAIN = {"max_num_seqs": REQUESTS, "max_model_len": 800, "kv_cache_tokens": 8192}
GREEDY = {"temperature": 0}
SAMPLED = {"temperature": 0.7, "top_p": 0.9, "repetition_penalty": 1.1, "presence_penalty": 0.1, "logprobs": 5}
# Each case has its engine settings, its sampling options, and the number of requests that wait in the queue.
CASES = {
    "top-p, penalties and logprobs": ({}, SAMPLED, REQUESTS),
    "ten times the queue": ({}, GREEDY, 10 * REQUESTS),
    "ten times the pool": ({"kv_cache_tokens": 81920}, GREEDY, REQUESTS),
    "ten times max_model_len": ({"max_model_len": 8000}, GREEDY, REQUESTS),
}


def step_seconds(instance, options, queued):
    """Returns one step's wall-clock seconds, and the CPU seconds of the engine's thread."""
    params = SamplingParams(max_tokens=4 * STEPS, ignore_eos=True, **options)
    prompt = instance.tokenizer.encode("Once upon a time")
    requests = [instance.validator.request(prompt, params, spare_seed=seed) for seed in range(REQUESTS + queued)]
    ids = instance.engine.new_ids(len(requests))
    times = SimpleQueue()
    instance.engine.submit(ids, requests, lambda _: times.put((time.perf_counter(), time.thread_time())))
    _, first, *_, last = (times.get() for _ in range(STEPS + 2))
    instance.engine.abort(ids)
    instance.engine.call_when_idle(lambda: None).result()
    return np.subtract(last, first) / STEPS


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--turns", type=int, default=9)
    arguments = parser.parse_args()
    with closing(ModelInstance(EngineConfig(model=arguments.model, **PLAIN))) as plain:
        for name, (settings, options, queued) in CASES.items():
            with closing(ModelInstance(EngineConfig(model=arguments.model, **PLAIN | settings))) as other:
                turns = [
                    (step_seconds(plain, GREEDY, REQUESTS), step_seconds(other, options, queued))
                    for _ in range(arguments.turns)
                ]
            before, after = np.swapaxes(turns, 0, 1)
            ratios = np.median(after / before, axis=0)
            milliseconds = np.median(before, axis=0) * 1000
            step, host = map("{:5.3f} times {:.1f} ms".format, ratios, milliseconds)
            print(f"{name:30} step {step}, host {host}", flush=True)


if __name__ == "__main__":
    main()
