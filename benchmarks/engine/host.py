"""Times the engine thread's work in a step of 256 decoding requests, with a runner that computes nothing.

It covers scheduling, planning, committing, detokenising and delivery. The last column is what the real runner adds on
the same thread to check and pad the plan.
"""

import argparse
import threading
import time
from functools import partial
from statistics import median
from types import SimpleNamespace

import numpy as np

from jax_engine.core.engine import Engine
from jax_engine.core.limits import Limits
from jax_engine.core.loop import EngineLoop
from jax_engine.core.plan import StepResult, pack_bits
from jax_engine.core.request.sampling import SamplingParams
from jax_engine.core.request.validator import RequestValidator
from jax_engine.runner.inputs import padded_plan
from jax_engine.runner.upload import UploadLayout
from jax_engine.text.detokenizer import StreamDetokenizer
from jax_engine.text.tokenizer import Tokenizer
from jax_engine.weights.folder import ModelFolder

REQUESTS = 256
STEPS = 160
PAGE = 16


def measure(tokenizer, context, detokenize):
    """Returns the mean and the median milliseconds of a step, and the median milliseconds to pad its plan."""
    vocabulary = len(tokenizer.get_vocab())
    length = context + STEPS + PAGE
    bits = pack_bits(range(vocabulary), vocabulary)
    pages = REQUESTS * (length // PAGE + 2)
    limits = Limits(vocabulary, bits, length, REQUESTS, REQUESTS * length, 0, PAGE, pages)
    random = np.random.default_rng(0)
    ones = np.ones(REQUESTS, bool)
    zeros = np.zeros(REQUESTS)
    answers = random.integers(0, vocabulary, (STEPS, REQUESTS))
    results = iter([StepResult(ones, tokens, ones, zeros, zeros, zeros, zeros, 0) for tokens in answers])
    for token in answers.ravel().tolist():  # This fills the tokenizer's cache, as a running server soon does.
        tokenizer.token_bytes(token, skip_special_tokens=True)
    launches = []
    plans = []
    ended = threading.Event()

    def launch(plan):
        launches.append(time.perf_counter())
        plans[:] = [plan]
        return SimpleNamespace(sample=id, read=partial(next, results))

    validator = RequestValidator(limits, frozenset(), "key", partial(StreamDetokenizer, tokenizer), compiler=None)
    params = SamplingParams(max_tokens=STEPS, detokenize=detokenize)
    prompts = [random.integers(0, vocabulary, context + index % PAGE) for index in range(REQUESTS)]
    requests = [validator.request(prompt, params, spare_seed=0) for prompt in prompts]
    engine = Engine(EngineLoop(limits, launch, overlap=True))
    engine.submit(engine.new_ids(REQUESTS), requests, lambda updates: updates[-1].finish_reason and ended.set())
    ended.wait()
    engine.close()
    assert len(launches) == STEPS and engine.failure is None
    steps = np.diff(launches[2:]) * 1000  # The first two steps launch and commit the prompts.
    padding = []
    layout = UploadLayout(REQUESTS, REQUESTS, REQUESTS, limits.pages_per_sequence, is_compact=False)
    for _ in range(20):
        start = time.perf_counter()
        padded_plan(plans[0], limits, layout)
        padding.append((time.perf_counter() - start) * 1000)
    return steps.mean(), median(steps), median(padding)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    name = parser.parse_args().tokenizer
    tokenizer = Tokenizer(name, ModelFolder.open(name).path)
    print("context  text  mean ms  median ms  padding ms")
    for detokenize in (True, False):
        for context in (400, 4000):
            runs = [measure(tokenizer, context, detokenize) for _ in range(5)]
            mean, middle, padding = np.median(runs, axis=0)
            print(f"{context:7}  {'yes' if detokenize else 'no':>4}  {mean:7.2f}  {middle:9.2f}  {padding:10.2f}")


if __name__ == "__main__":
    main()
