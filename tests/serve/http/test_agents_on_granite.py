"""The real clients, with their defaults, through a whole tool loop on a real model."""

import pytest

from jax_engine.core.config import EngineConfig
from jax_engine.serve.config import ServerConfig
from jax_engine.serve.server import load_instance
from tests.oracle.cases import REAL
from tests.serve.http.agent_loops import LOOPS
from tests.serve.rig import Rig

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"

pytestmark = pytest.mark.downloads


@pytest.fixture(scope="module")
def granite(server_loop):
    sizes = {"max_model_len": 512, "kv_cache_tokens": 2048, "max_num_seqs": 1, "max_num_batched_tokens": 64}
    instance = load_instance(
        EngineConfig(GRANITE, revision=REAL[GRANITE], kernel_backend="cpu", **sizes), ServerConfig()
    )
    instance.engine.close()  # The rig has its own.
    instance.sampling_defaults = {"temperature": 0}  # No client sends a temperature, so every run is the same.
    rig = Rig(server_loop, instance, served_model_name=(GRANITE,))
    yield rig
    rig.close()


@pytest.mark.parametrize("loop", LOOPS)
def test_the_model_calls_the_tool_and_answers_with_its_result(granite, loop):
    """A loop takes seconds, so each runs once. pydantic-ai streams in every protocol, and the other clients do not."""
    cities, answer = loop(granite.url, GRANITE, stream=loop.__name__.startswith("pydantic_ai"))
    assert cities == ["Paris"]
    assert "23" in answer
