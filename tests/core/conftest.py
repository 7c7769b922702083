import pytest

from tests.core.gated_engine import GatedEngine


@pytest.fixture
def gated():
    gated = GatedEngine()
    yield gated
    gated.allowed.set()
    gated.engine.close()
    assert gated.engine.loop.scheduler.pool.available == gated.rig.limits.pages
    assert not gated.engine.loop.jobs and not gated.engine._sinks
    assert gated.engine.failure is gated.error
