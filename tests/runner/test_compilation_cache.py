"""The cache of compiled programs, on a program that is quicker to compile than a step."""

import tempfile

import jax
import numpy as np
import pytest
from jax.experimental.compilation_cache import compilation_cache

from jax_engine.runner.compilation_cache import use_compilation_cache

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    names = ("jax_compilation_cache_dir", "jax_persistent_cache_min_compile_time_secs")
    before = {name: getattr(jax.config, name) for name in names}
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setenv("HOME", str(tmp_path))
    yield
    for name, value in before.items():
        jax.config.update(name, value)
    compilation_cache.reset_cache()


def start(folder, factor=3):
    """Returns whether the program came from the cache."""
    events = []

    def listen(event, **_):
        events.append(event)

    use_compilation_cache(str(folder))
    jax.monitoring.register_event_listener(listen)
    try:
        assert jax.jit(lambda x: x * factor)(np.float32(2)).item() == 2 * factor
    finally:
        jax.monitoring.unregister_event_listener(listen)
    return "/jax/compilation_cache/cache_hits" in events


@pytest.mark.parametrize("kept", [0, 100, -1])
def test_an_entry_that_was_cut_short_is_replaced(tmp_path, kept):
    assert not start(tmp_path / "cache")
    (entry,) = (tmp_path / "cache").iterdir()
    entry.write_bytes(entry.read_bytes()[:kept])
    assert [start(tmp_path / "cache"), start(tmp_path / "cache")] == [False, True]


@pytest.mark.parametrize("name", ["~/cache", "../cache"])
def test_the_folder_may_be_in_the_home_or_relative(tmp_path, monkeypatch, name):
    use_compilation_cache(name)
    monkeypatch.chdir(tmp_path)
    jax.jit(lambda x: x * 3)(np.float32(2))
    assert any((tmp_path / "cache").iterdir()) and not any((tmp_path / "work").iterdir())


def test_a_second_engine_may_name_another_folder(tmp_path):
    assert [start(tmp_path / "first"), start(tmp_path / "second"), start(tmp_path / "second")] == [False, False, True]


def test_an_address_is_not_taken_for_a_folder(tmp_path):
    use_compilation_cache("gs://bucket/cache")  # Nothing is compiled, so nothing connects.
    assert jax.config.jax_compilation_cache_dir == "gs://bucket/cache" and not any((tmp_path / "work").iterdir())


def test_a_folder_that_cannot_be_written_is_still_read(tmp_path, monkeypatch, caplog):
    def refuse(**_):
        raise PermissionError("Read-only file system")

    start(tmp_path / "cache")
    use_compilation_cache(str(tmp_path / "other"))
    monkeypatch.setattr(tempfile, "TemporaryFile", refuse)  # Permissions would not stop root.
    assert [start(tmp_path / "cache"), start(tmp_path / "cache", factor=4)] == [True, False]
    assert len(list((tmp_path / "cache").iterdir())) == 1 and "will not be kept" in caplog.text


def test_a_folder_that_cannot_be_made_costs_one_warning(tmp_path, caplog):
    (tmp_path / "file").touch()
    jax.config.update("jax_compilation_cache_dir", str(tmp_path / "file" / "cache"))  # as JAX does from its variable
    compilation_cache.reset_cache()
    assert not start(tmp_path / "file" / "cache")
    assert caplog.text.count("will not be kept") == 1
