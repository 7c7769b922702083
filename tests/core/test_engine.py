"""The engine's thread: submissions, aborts, failures and closing."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from jax_engine.core.engine import EngineStoppedError
from tests.core.fake import numbers
from tests.core.gated_engine import PATIENCE


def reasons(answers):
    return [answer.finish_reason for answer in answers()]


def test_callers_on_many_threads_each_get_their_own_answer(gated):
    gated.allowed.set()
    with ThreadPoolExecutor(8) as threads:
        results = threads.map(lambda seed: reasons(gated.submit(numbers(seed, 9), seed=seed, n=2)[1]), range(40))
        assert list(results) == [["length"] * 2] * 40


def test_an_abort_during_a_step_takes_effect_before_the_next(gated):
    running, aborted = gated.submit([1])
    assert gated.stepping.wait(PATIENCE)
    queued, unstarted = gated.submit([2])
    _, healthy = gated.submit([3])
    gated.engine.abort([running, queued, running, 999])
    gated.allowed.set()
    assert [(len(answer.token_ids), answer.finish_reason) for answer in aborted() + unstarted()] == [
        (1, "abort"),
        (0, "abort"),
    ]
    assert reasons(healthy) == ["length"]


def test_a_step_that_raises_fails_every_live_request_and_refuses_new_ones(gated):
    _, running = gated.submit([1], n=2)
    assert gated.stepping.wait(PATIENCE)
    _, queued = gated.submit([2])
    gated.error = RuntimeError("device lost")
    gated.allowed.set()
    answers = running() + queued()
    assert [answer.finish_reason for answer in answers] == ["error"] * 3
    assert all("device lost" in answer.stop_reason for answer in answers)
    with pytest.raises(EngineStoppedError, match="device lost"):
        gated.submit([3])


def test_a_sink_that_raises_aborts_only_its_own_requests(gated):
    seen = []

    def sink(updates):
        seen.extend(update.finish_reason for update in updates)
        raise OSError("gone")

    gated.engine.submit(gated.engine.new_ids(1), [gated.rig.request([1], max_tokens=99)[0]], sink)
    _, healthy = gated.submit([2])
    gated.allowed.set()
    assert reasons(healthy) == ["length"]
    assert seen == [None, "abort"]


def test_a_mistaken_submission_fails_its_caller_and_not_the_engine(gated):
    with pytest.raises(ValueError):
        gated.engine.submit(gated.engine.new_ids(2), [gated.rig.request([1])[0]], print)
    gated.allowed.set()
    assert reasons(gated.submit([2])[1]) == ["length"]


def test_closing_sends_every_live_choice_a_final_update_and_refuses_new_work(gated):
    # The sink closes the engine from its own thread, after the first step.
    _, running = gated.submit([1], n=2, max_tokens=99)
    gated.engine.submit(gated.engine.new_ids(1), [gated.rig.request([2])[0]], lambda _: gated.engine.close())
    gated.allowed.set()
    assert reasons(running) == ["abort"] * 2
    with pytest.raises(EngineStoppedError, match="closed"):
        gated.submit([3])


def test_a_flush_comes_before_a_later_request(gated):
    gated.allowed.set()
    hits = []
    for tenant in ("other", "other", ""):
        gated.engine.flush_cache(tenant)
        hits.append(gated.submit(numbers(0, 9))[1]()[0].cached_tokens)
    assert hits == [0, 8, 0]
