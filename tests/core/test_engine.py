"""The engine's thread. Its runner takes a step only when the test allows one, so nothing depends on timing."""

import threading
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

import pytest

from jax_engine.core.engine import Engine, EngineStoppedError
from jax_engine.core.loop import EngineLoop
from jax_engine.core.updates import ChoiceCollector
from tests.core.fake import Rig, numbers, solo

PATIENCE = 20  # seconds before a hang is reported as one


class Bench:
    def __init__(self):
        self.rig = Rig()
        self.stepping, self.allowed = threading.Event(), threading.Event()
        self.error = None
        self.engine = Engine(EngineLoop(self.rig.limits, self._run))

    def _run(self, plan):
        self.stepping.set()
        assert self.allowed.wait(PATIENCE)
        if self.error:
            raise self.error
        return self.rig.runner(plan)

    def submit(self, prompt, **options):
        """Returns the id, and a function that waits for the request's answers."""
        (id,), batches = self.engine.new_ids(1), SimpleQueue()
        request, params = self.rig.request(prompt, **options)
        self.engine.submit([id], [request], batches.put)

        def answers():
            updates = []
            while sum(update.finish_reason is not None for update in updates) < params.n:
                updates += batches.get(timeout=PATIENCE)
            for answer in ChoiceCollector.join(updates):
                tokens, _ = solo(prompt, params, answer.choice, self.rig.limits.max_model_len)
                assert answer.token_ids == (
                    tokens if answer.finish_reason == "length" else tokens[: len(answer.token_ids)]
                )
            return ChoiceCollector.join(updates)

        return id, answers


@pytest.fixture
def bench():
    bench = Bench()
    yield bench
    bench.allowed.set()
    bench.engine.close()
    assert bench.engine.loop.scheduler.pool.available == bench.rig.limits.pages
    assert not bench.engine.loop.jobs and not bench.engine._sinks
    assert bench.engine.failure is bench.error


def reasons(answers):
    return [answer.finish_reason for answer in answers()]


def test_callers_on_many_threads_each_get_their_own_answer(bench):
    bench.allowed.set()
    with ThreadPoolExecutor(8) as threads:
        results = threads.map(lambda seed: reasons(bench.submit(numbers(seed, 9), seed=seed, n=2)[1]), range(40))
        assert list(results) == [["length"] * 2] * 40


def test_an_abort_during_a_step_takes_effect_before_the_next(bench):
    running, aborted = bench.submit([1])
    assert bench.stepping.wait(PATIENCE)
    queued, unstarted = bench.submit([2])
    _, healthy = bench.submit([3])
    bench.engine.abort([running, queued, running, 999])
    bench.allowed.set()
    assert [(len(answer.token_ids), answer.finish_reason) for answer in aborted() + unstarted()] == [
        (1, "abort"),
        (0, "abort"),
    ]
    assert reasons(healthy) == ["length"]


def test_a_step_that_raises_fails_every_live_request_and_refuses_new_ones(bench):
    _, running = bench.submit([1], n=2)
    assert bench.stepping.wait(PATIENCE)
    _, queued = bench.submit([2])
    bench.error = RuntimeError("device lost")
    bench.allowed.set()
    answers = running() + queued()
    assert [answer.finish_reason for answer in answers] == ["error"] * 3
    assert all("device lost" in answer.stop_reason for answer in answers)
    with pytest.raises(EngineStoppedError, match="device lost"):
        bench.submit([3])


def test_a_sink_that_raises_aborts_only_its_own_requests(bench):
    seen = []

    def sink(updates):
        seen.extend(update.finish_reason for update in updates)
        raise OSError("gone")

    bench.engine.submit(bench.engine.new_ids(1), [bench.rig.request([1], max_tokens=99)[0]], sink)
    _, healthy = bench.submit([2])
    bench.allowed.set()
    assert reasons(healthy) == ["length"]
    assert seen == [None, "abort"]


def test_a_mistaken_submission_fails_its_caller_and_not_the_engine(bench):
    with pytest.raises(ValueError):
        bench.engine.submit(bench.engine.new_ids(2), [bench.rig.request([1])[0]], print)
    bench.allowed.set()
    assert reasons(bench.submit([2])[1]) == ["length"]


def test_closing_sends_every_live_choice_a_final_update_and_refuses_new_work(bench):
    # The sink closes the engine from its own thread, after the first step.
    _, running = bench.submit([1], n=2, max_tokens=99)
    bench.engine.submit(bench.engine.new_ids(1), [bench.rig.request([2])[0]], lambda _: bench.engine.close())
    bench.allowed.set()
    assert reasons(running) == ["abort"] * 2
    with pytest.raises(EngineStoppedError, match="closed"):
        bench.submit([3])


def test_a_flush_comes_before_a_later_request(bench):
    bench.allowed.set()
    hits = []
    for tenant in ("other", "other", ""):
        bench.engine.flush_cache(tenant)
        hits.append(bench.submit(numbers(0, 9))[1]()[0].cached_tokens)
    assert hits == [0, 8, 0]
