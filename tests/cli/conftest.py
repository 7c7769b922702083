import logging

import jax
import pytest
from jax.experimental.compilation_cache import compilation_cache

from jax_engine.cli.main import run
from tests.cli.scripted import scripted_server

CHANGED_BY_THE_COMMAND = ("jax_compilation_cache_dir", "jax_persistent_cache_min_compile_time_secs")


@pytest.fixture(scope="session")
def cache_home(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture
def server():
    with scripted_server() as server:
        yield server


@pytest.fixture
def command(cache_home, monkeypatch, capsys, caplog):
    """Runs the command in this process, and returns its status, its output and its errors."""

    def command(*words):
        try:
            status = run([str(word) for word in words])
        except SystemExit as exit:
            status = exit.code
        return status, *capsys.readouterr()

    monkeypatch.setenv("XDG_CACHE_HOME", str(cache_home))
    for name in ("JAX_COMPILATION_CACHE_DIR", "VLLM_API_KEY", "OPENAI_API_KEY"):
        monkeypatch.delenv(name, raising=False)
    caplog.set_level(logging.WARNING, "jax_engine")
    before = {name: getattr(jax.config, name) for name in CHANGED_BY_THE_COMMAND}
    compilation_cache.reset_cache()
    yield command
    for name, value in before.items():
        jax.config.update(name, value)
    compilation_cache.reset_cache()
