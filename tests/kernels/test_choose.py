import pytest

from jax_engine.kernels.choose import choose_backend
from jax_engine.kernels.cpu import library


@pytest.fixture(params=["missing", "stale"])
def unusable_library(request, monkeypatch, tmp_path):
    if request.param == "missing":
        monkeypatch.setattr(library, "_PATH", tmp_path / "libkernels.so")
    else:
        monkeypatch.setattr(library, "source_hash", lambda: "edited")
    monkeypatch.setattr(library, "load_library", library.load_library.__wrapped__)


def test_the_native_kernels_are_the_default_and_use_the_best_instruction_set(monkeypatch):
    monkeypatch.delenv("JAX_ENGINE_CPU_ISA", raising=False)
    assert f"cpu ({library.supported_instruction_sets()[-1]}," in choose_backend("auto", "cpu").describe()


def test_auto_warns_when_it_falls_back_and_a_named_back_end_raises(unusable_library, caplog):
    assert choose_backend("auto", "cpu").name == "xla"
    assert "reinstall" in caplog.text
    with pytest.raises(ValueError, match="reinstall"):
        choose_backend("cpu", "cpu")


def test_the_environment_chooses_the_instruction_set_and_threads(monkeypatch):
    monkeypatch.setenv("JAX_ENGINE_CPU_ISA", "portable")
    monkeypatch.setenv("JAX_ENGINE_CPU_THREADS", "5")
    assert choose_backend("cpu", "cpu").describe() == "cpu (portable, 5 threads)"


@pytest.mark.parametrize(("name", "value"), [("JAX_ENGINE_CPU_ISA", "mmx"), ("JAX_ENGINE_CPU_THREADS", "0")])
def test_a_bad_variable_is_refused_by_name(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=name):
        choose_backend("auto", "cpu")
