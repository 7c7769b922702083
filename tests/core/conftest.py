import pytest

from tests.core.fake import GROUPS
from tests.core.gated_engine import GatedEngine


@pytest.fixture
def gated():
    gated = GatedEngine()
    yield gated
    gated.allowed.set()
    gated.engine.close()
    assert gated.engine.loop.cache.usage == 0
    assert not gated.engine.loop.groups and not gated.engine._sinks
    assert gated.engine.failure is gated.error


@pytest.fixture(params=GROUPS)
def groups(request):
    return request.param
