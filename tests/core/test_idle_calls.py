"""Work that needs the engine to itself, such as new weights, among requests that come before and after it."""

import pytest

from jax_engine.core.engine import EngineStoppedError
from tests.core.gated_engine import PATIENCE


@pytest.fixture
def busy(gated):
    """A request is inside its first step."""
    _, gated.first = gated.submit([1, 2, 3], max_tokens=9)
    assert gated.stepping.wait(PATIENCE)
    return gated


def test_idle_work_runs_after_earlier_requests_and_before_later_ones(busy):
    engine = busy.engine
    seen = engine.call_when_idle(lambda: (engine.loop.has_work, len(engine._sinks)))
    _, later = busy.submit([4], max_tokens=2)
    id, aborted = busy.submit([5], n=2)
    engine.abort([id])
    busy.allowed.set()
    assert seen.result(PATIENCE) == (False, 1), "only the later request is left, and it has not begun"
    assert [answer.finish_reason for answer in busy.first() + later() + aborted()] == ["length"] * 2 + ["abort"] * 2


def test_a_request_postponed_behind_work_that_sets_a_refusal_ends_with_that_refusal(busy):
    refusing = busy.engine.call_when_idle(lambda: setattr(busy.engine, "refusal", "asleep"))
    _, later = busy.submit([4])
    busy.allowed.set()
    refusing.result(PATIENCE)
    assert [(answer.finish_reason, answer.stop_reason) for answer in later()] == [("error", "asleep")]
    with pytest.raises(RuntimeError, match="asleep"):
        busy.submit([4])


def test_cancelled_work_never_runs_and_holds_nobody_up(busy):
    ran = []
    assert busy.engine.call_when_idle(lambda: ran.append(1)).cancel()
    _, later = busy.submit([4], max_tokens=2)
    busy.allowed.set()
    assert later()[0].finish_reason == busy.first()[0].finish_reason == "length" and not ran


def test_a_failed_step_releases_the_work_and_the_requests_behind_it(busy):
    waiting = busy.engine.call_when_idle(lambda: None)
    _, later = busy.submit([4])
    busy.error = ZeroDivisionError()
    busy.allowed.set()
    with pytest.raises(EngineStoppedError, match="ZeroDivisionError"):
        waiting.result(PATIENCE)
    assert later()[0].finish_reason == "error"
