"""The jobs that check whole models. Each engine saves its logprobs, and a last job compares the engines."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from benchmarks.gpu_trial.engines import (
    Model,
    edited_steps,
    generate,
    only_buckets,
    random_prompts,
    runner_of,
    start_engine,
)
from benchmarks.gpu_trial.journal import Case
from benchmarks.gpu_trial.trial import Trial, WrongResultError
from benchmarks.gpu_trial.workloads.workload import XLA
from jax_engine import LLM
from jax_engine.core.plan import StepPlan
from jax_engine.kernels.interface import Backend

_LAYERS = 2  # Several engines then fit on the card, and compile quickly.
_SMALL_STEP = 8
_RUN = 8  # Errors are averaged over this many positions, since rounding may send one token to another expert.
_TOLERANCE = 0.1  # in nats

Logprobs = np.ndarray  # [positions, 2]: each position's token and its logprob


def _by_noise_alone(plan: StepPlan) -> StepPlan:
    """Sets a temperature so high that only the noise decides, so that every back end draws the same tokens."""
    plan.rows.options["temperature"] = 1e6
    return plan


def _with_wrong_page(plan: StepPlan) -> StepPlan:
    """Plants a fault that the check must notice: the first sequence reads its second page in place of its first."""
    pages = plan.pages.copy()
    pages[0] = pages[min(1, plan.page_counts[0] - 1)]
    return replace(plan, pages=pages)


def _logprobs(trial: Trial, llm: LLM, prompts: list[list[int]]) -> list[Logprobs]:
    """Returns the logprobs of each prompt and its answer."""
    with edited_steps(llm, _by_noise_alone):
        results = generate(llm, prompts, trial.sizes.checked_answer, temperature=1, logprobs=0, prompt_logprobs=0)
    by_request = [result.prompt_logprobs[1:] + result.outputs[0].logprobs for result in results]
    return [np.array([(token, at[token].logprob) for at in positions for token in at]) for positions in by_request]


def _start(trial: Trial, model: Model, backend: Backend, **settings: bool) -> LLM:
    longest = max(trial.sizes.checked_prompts) + trial.sizes.checked_answer
    settings |= {"max_model_len": longest, "kv_cache_tokens": 4 * longest, "enable_prefix_caching": False}
    settings |= {"max_num_batched_tokens": trial.sizes.checked_step}
    shallow = model._replace(changes=(("num_hidden_layers", _LAYERS), *model.changes))
    return start_engine(trial, shallow, backend, **settings)


def _file(trial: Trial, model: Model, run: str) -> Path:
    return trial.scratch / f"{model.name} {run}.npy"


def _save_logprobs(trial: Trial, llm: LLM, model: Model, run: str) -> None:
    prompts = random_prompts(llm, trial.sizes.checked_prompts, seed=0)
    np.save(_file(trial, model, run), np.concatenate(_logprobs(trial, llm, prompts)))


def _require_same_bits(first: Logprobs, second: Logprobs) -> None:
    if differing := np.flatnonzero((first != second).any(axis=1)).tolist():
        apart = np.abs(first - second)[:, 1].max()
        raise WrongResultError(f"{len(differing)} positions differ, from {differing[0]} on, by up to {apart:.3g}")


def logprobs_on_xla(model: Model, trial: Trial) -> None:
    with trial.case("logprobs"):
        llm = _start(trial, model, XLA)
        with only_buckets(llm, _SMALL_STEP):
            _save_logprobs(trial, llm, model, "xla")


def logprobs_on_kernels(model: Model, trial: Trial) -> None:
    with trial.case("start") as figures:
        llm = _start(trial, model, trial.working_backend())
        figures["backend"] = runner_of(llm).programs.backend.describe()
    if not figures:
        return
    with trial.case("logprobs"), only_buckets(llm, _SMALL_STEP):
        _save_logprobs(trial, llm, model, "kernels")
        with edited_steps(llm, _with_wrong_page):
            _save_logprobs(trial, llm, model, "planted")
    step = trial.sizes.checked_step
    watched, *others = random_prompts(llm, [step * 5 // 8, step * 3 // 8, step // 8 + 1, step // 4 - 1], seed=1)
    # Either group of prompts just fills the large bucket, and then decodes in the small one.
    with trial.case("bits across neighbours"), only_buckets(llm, _SMALL_STEP):
        as_first = _logprobs(trial, llm, [watched, others[0]])[0]
        as_last = _logprobs(trial, llm, [*others[1:], watched])[2]
        _require_same_bits(as_first, as_last)
    with trial.case("bits across chunks"), only_buckets(llm):
        whole = _logprobs(trial, llm, [watched])[0]
        chunked = _logprobs(trial, llm, [*others, watched])[3]
        _require_same_bits(whole, chunked)


def logprobs_in_another_process(model: Model, trial: Trial) -> None:
    replace(trial, cache=None).start_jax()  # It must compile for itself.
    with trial.case("logprobs"):
        llm = _start(trial, model, trial.working_backend())
        with only_buckets(llm, _SMALL_STEP):
            _save_logprobs(trial, llm, model, "again")


def check_batch_invariance(model: Model, trial: Trial) -> None:
    """Runs a prompt alone and then in a batch, where it is cut into other chunks and decodes in larger buckets."""
    with trial.case("bits across buckets"):
        llm = _start(trial, model, trial.working_backend(batch_invariant=True), batch_invariant=True)
        step = trial.sizes.checked_step
        before, watched, after = random_prompts(llm, [step // 2, step - 3, step + 1], seed=1)
        with only_buckets(llm, _SMALL_STEP):
            _save_logprobs(trial, llm, model, "invariant")
            (alone,) = _logprobs(trial, llm, [watched])
        with only_buckets(llm, 4 * _SMALL_STEP):
            _require_same_bits(alone, _logprobs(trial, llm, [before, watched, after])[1])


def distance(got: Logprobs, expected: Logprobs) -> float:
    """The root mean square of the logprobs' differences, in the worst run of positions."""
    if differing := np.flatnonzero(got[:, 0] != expected[:, 0]).tolist():
        raise WrongResultError(f"the same noise drew another token at position {differing[0]}")
    return float(np.sqrt(sliding_window_view((got - expected)[:, 1] ** 2, _RUN).mean(axis=1).max()))


def _require_near(got: Logprobs, expected: Logprobs, figures: Case) -> None:
    figures["distance"] = distance(got, expected)
    if not figures["distance"] <= _TOLERANCE:
        raise WrongResultError(f"the logprobs are {figures['distance']:.3g} apart, and {_TOLERANCE} is allowed")


def _require_far(got: Logprobs, expected: Logprobs, figures: Case) -> None:
    figures["distance"] = distance(got, expected)
    if figures["distance"] <= _TOLERANCE:
        raise WrongResultError(f"a wrong page moved the logprobs by only {figures['distance']:.3g}")


def compare_engines(model: Model, trial: Trial) -> None:
    comparisons = {
        "logprobs against XLA": (_require_near, "kernels", "xla"),
        "batch-invariant logprobs against XLA": (_require_near, "invariant", "xla"),
        "a planted fault is noticed": (_require_far, "planted", "xla"),
        "bits across processes": (lambda first, second, _: _require_same_bits(first, second), "kernels", "again"),
    }
    for name, (require, *runs) in comparisons.items():
        if missing := [run for run in runs if not _file(trial, model, run).exists()]:
            trial.record(name, "skipped", error=f"the run {missing[0]!r} left no logprobs")
            continue
        with trial.case(name) as figures:
            require(*(np.load(_file(trial, model, run)) for run in runs), figures)
