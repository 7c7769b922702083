from contextlib import ExitStack

import pytest

from tests.serve.http.scripted import Scripted
from tests.serve.http.web import Web
from tests.serve.rig import Rig, solo


@pytest.fixture
def connect():
    with ExitStack() as stack:
        yield lambda *arguments, **options: stack.enter_context(Web(*arguments, **options))


@pytest.fixture
def web(rig, connect):
    return connect(rig.url)


@pytest.fixture(scope="module")
def shared_rig(server_loop, loaded):
    """For tests that neither hold back steps nor count."""
    rig = Rig(server_loop, loaded)
    yield rig
    rig.close()


@pytest.fixture(scope="module")
def shared(shared_rig):
    with Web(shared_rig.url) as web:
        yield web


@pytest.fixture(scope="session")
def healthy(tiny_llm):
    """The ids that answer the default request."""
    return solo(tiny_llm).outputs[0].token_ids


@pytest.fixture(scope="module")
def scripted(server_loop, loaded):
    """A server with no keys, for tests that send one request at a time."""
    rig = Scripted(server_loop, loaded)
    yield rig
    rig.close()
