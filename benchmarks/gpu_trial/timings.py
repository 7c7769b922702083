"""The jobs that time whole models, with all their layers and at the default settings."""

import math
import time
from collections.abc import Callable
from dataclasses import replace
from statistics import median

from benchmarks.gpu_trial.engines import Model, generate, only_buckets, random_prompts, runner_of, start_engine
from benchmarks.gpu_trial.trial import Trial
from jax_engine import LLM
from jax_engine.model.decoder import Decoder
from jax_engine.model.layers import Linear
from jax_engine.model.mixers.attention import AttentionKind
from jax_engine.weights.loading import weight_bytes
from jax_engine.weights.modules import modules_of


def least_work(unfilled: Decoder, placed: Decoder, requests: int, new: int, length: int) -> dict[str, float]:
    """Returns the least bytes and operations for one pass in which each request adds `new` tokens to reach `length`."""
    architecture = unfilled.architecture
    stored = modules_of(placed)
    tokens = requests * new
    top = max(layer.experts.per_token if layer.experts else 0 for layer in architecture.layers)
    attention = [mixer for mixer in architecture.mixers if isinstance(mixer, AttentionKind)]
    read: float = 4 * requests * sum(layer.kv_heads * layer.head_size for layer in attention) * length
    flops = 4 * requests * sum(layer.heads * layer.head_size for layer in attention) * new * (length - (new - 1) / 2)
    for path, module in modules_of(unfilled).items():
        if not isinstance(module, Linear) or (path == "embedding" and not architecture.tied_head):
            continue
        used = top / module.experts if module.experts else 1  # by one token, if the routing is even
        read += weight_bytes(stored[path]) * (1 - (1 - used) ** tokens)
        rows = requests if module.split == "vocabulary" else tokens
        flops += 2 * rows * used * sum(math.prod(weight.shape) for weight in module.weights)
    return {"bytes": read, "flops": flops}


def decoding(trial: Trial, llm: LLM, requests: int, context: int) -> Callable[[int], float]:
    """Returns a function that decodes a number of steps, and returns the seconds for one.

    All but the last token of each prompt is in the prefix cache, so even the first step computes one token a request.
    """
    prompts = random_prompts(llm, [context + 1] * requests, seed=requests)
    with only_buckets(llm, requests):
        generate(llm, prompts, 1)

    def decode(steps: int) -> float:
        results = generate(llm, prompts, steps)
        began = max(result.metrics.first_token_time for result in results)
        ended = max(result.metrics.finished_time for result in results)
        return (ended - began) / (steps - 1)

    return decode


def prefill_seconds(trial: Trial, llm: LLM, seed: int) -> float:
    (result,) = generate(llm, random_prompts(llm, [trial.sizes.long_prompt], 1000 + seed), 1)
    return result.metrics.first_token_time - result.metrics.arrival_time


def started_engine(trial: Trial, model: Model, batch_invariant: bool = False) -> LLM | None:
    """Starts an engine, and compiles in parallel the buckets that will be timed. Returns None if that fails."""
    with trial.case("start") as figures:
        began = time.perf_counter()
        settings = {"batch_invariant": True} if batch_invariant else {}
        llm = start_engine(trial, model, trial.working_backend(batch_invariant), **settings)
        runner = runner_of(llm)
        figures |= {"seconds_to_load": time.perf_counter() - began, "backend": runner.programs.backend.describe()}
        figures |= {"kv_cache_tokens": llm.config.kv_cache_tokens, "max_model_len": llm.config.max_model_len}
        runner.warm_up([*(requests for requests, _ in trial.sizes.decodes), runner.programs.buckets.sizes[-1]])
        figures["seconds"] = time.perf_counter() - began
        return llm
    return None


def time_model(model: Model, batch_invariant: bool, trial: Trial) -> None:
    sizes = trial.sizes
    if not (llm := started_engine(trial, model, batch_invariant)):
        return
    store = runner_of(llm).store
    for requests, context in sizes.decodes:
        with trial.case(f"decode, {requests} at {context}") as figures:
            decode = decoding(trial, llm, requests, context)
            figures["seconds"] = median(decode(sizes.timed_answer) for _ in range(sizes.repeats))
            figures |= least_work(store.unfilled, store.placed(), requests, 1, context + sizes.timed_answer // 2)
    with trial.case(f"prefill of {sizes.long_prompt}") as figures:
        figures["seconds"] = median(prefill_seconds(trial, llm, seed) for seed in range(sizes.repeats))
        figures |= least_work(store.unfilled, store.placed(), 1, sizes.long_prompt, sizes.long_prompt)


def time_server_start(model: Model, trial: Trial) -> None:
    """A server compiles every bucket. The first of these jobs finds the cache empty, and fills it for the second."""
    replace(trial, cache=trial.scratch / "server").start_jax()
    with trial.case("start") as figures:
        began = time.perf_counter()
        llm = start_engine(trial, model, trial.working_backend())
        runner_of(llm).warm_up()
        figures |= {"seconds": time.perf_counter() - began, "programs": len(runner_of(llm).programs.executables)}
