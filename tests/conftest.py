import os
import signal

os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")

import jax
import numpy as np
import pytest
from hypothesis import settings
from jax._src import compiler

from jax_engine import LLM
from jax_engine.core.speculation.draft_model import ModelDrafter
from jax_engine.core.step_costs import StepCosts
from tests import tiny
from tests.compilation import UNOPTIMISED

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def interruptible():
    """A run in a shell's background would otherwise ignore the Ctrl-C that some tests send."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def compilation_cache(tmp_path_factory):
    """Many tests start engines of one shape, and compiling is most of their time."""
    own = tmp_path_factory.getbasetemp()
    run = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own
    jax.config.update("jax_compilation_cache_dir", str(run / "compiled"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@pytest.fixture
def quick_compilation(request, monkeypatch):
    """XLA compiles for a CPU several times faster, and makes slower code whose last bits may differ from a user's.

    It suits a test that compiles much and runs little, but not one of promise 1 or of a step's memory.
    """
    assert not {"tiny_llm", "loaded"} & set(request.fixturenames), "a shared engine would keep the unoptimised steps"
    usual = compiler.get_compile_options

    def unoptimised(*arguments, env_options_overrides=None, **named):
        return usual(*arguments, env_options_overrides=UNOPTIMISED | (env_options_overrides or {}), **named)

    if jax.default_backend() == "cpu":
        monkeypatch.setattr(compiler, "get_compile_options", unoptimised)


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny_llm(tiny_folder):
    """On the native kernels, which every test run requires."""
    with LLM(tiny_folder, kernel_backend="cpu", max_model_len=512, max_num_seqs=16) as llm:
        yield llm


@pytest.fixture
def eager_drafts(monkeypatch):
    """Makes drafts seem free, so that whether an engine drafts does not depend on the clock."""
    monkeypatch.setattr(StepCosts, "knows", lambda *_: True)
    monkeypatch.setattr(StepCosts, "seconds", lambda _, tokens: np.ones(len(tokens)))
    monkeypatch.setattr(
        ModelDrafter, "_estimate_costs", lambda self: vars(self).update(_token_seconds=0, _round_seconds=0)
    )
