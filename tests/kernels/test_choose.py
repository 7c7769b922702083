import subprocess
import sys
from types import SimpleNamespace

import jax
import pytest

from jax_engine.kernels import choose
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
    assert f"cpu ({library.supported_instruction_sets()[-1]}," in choose_backend("auto", jax.devices()[0]).describe()


def test_auto_warns_when_it_falls_back_and_a_named_back_end_raises(unusable_library, caplog):
    assert choose_backend("auto", jax.devices()[0]).name == "xla"
    assert "reinstall" in caplog.text
    with pytest.raises(ValueError, match="reinstall"):
        choose_backend("cpu", jax.devices()[0])


def test_the_environment_chooses_the_instruction_set_and_threads(monkeypatch):
    monkeypatch.setenv("JAX_ENGINE_CPU_ISA", "portable")
    monkeypatch.setenv("JAX_ENGINE_CPU_THREADS", "5")
    assert choose_backend("cpu", jax.devices()[0]).describe() == "cpu (portable, 5 threads)"


@pytest.mark.parametrize(("name", "value"), [("JAX_ENGINE_CPU_ISA", "mmx"), ("JAX_ENGINE_CPU_THREADS", "0")])
def test_a_bad_variable_is_refused_by_name(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=name):
        choose_backend("auto", jax.devices()[0])


def card(kind, capability, version="cuda 13000"):
    client = SimpleNamespace(platform_version=version)
    return SimpleNamespace(platform="gpu", device_kind=kind, compute_capability=capability, core_count=8, client=client)


def test_a_tpu_gets_its_own_kernels_unless_xla_is_named():
    chosen = [choose_backend(name, SimpleNamespace(platform="tpu")) for name in ("auto", "tpu", "xla")]
    assert [backend.name for backend in chosen] == ["tpu", "tpu", "xla"]
    assert not chosen[0].interpret


@pytest.mark.skipif(not choose.HAS_MOSAIC, reason="this JAX is too old for the GPU kernels")
@pytest.mark.parametrize(
    ("capability", "tiles"),
    [("8.0", "sm_80"), ("8.6", "sm_89"), ("9.0", "sm_90"), ("10.3", "sm_100"), ("12.0", "sm_89")],
)
def test_a_gpu_gets_its_own_kernels_with_tiles_that_fit_it_unless_xla_is_named(capability, tiles):
    chosen = [choose_backend(name, card("a card", capability)) for name in ("auto", "gpu", "xla")]
    assert [backend.describe() for backend in chosen] == [f"gpu (Mosaic, {tiles} tiles)"] * 2 + ["xla"]


@pytest.mark.parametrize(("name", "platform"), [("gpu", "cpu"), ("tpu", "gpu"), ("cpu", "tpu")])
def test_a_named_back_end_is_refused_on_another_platform(name, platform):
    with pytest.raises(ValueError, match=f"kernel_backend='{name}' cannot run on JAX's {platform} devices"):
        choose_backend(name, SimpleNamespace(platform=platform))


@pytest.mark.parametrize(
    ("device", "cause"),
    [
        (card("T4", "7.5"), "T4 has 7.5"),
        (card("MI300X", "gfx942", "rocm 60400"), "ROCm"),
        (card("H100", "9.0"), "Python 3.12 or later"),
    ],
)
def test_an_old_card_or_python_gets_xla_and_a_warning_or_else_an_error(device, cause, caplog, monkeypatch):
    monkeypatch.setattr(choose, "HAS_MOSAIC", False)
    assert choose_backend("auto", device).name == "xla"
    assert cause in caplog.text
    with pytest.raises(ValueError, match=cause):
        choose_backend("gpu", device)


def test_starting_on_a_cpu_does_not_import_pallas():
    imports = "import sys, jax_engine.kernels.choose, jax_engine.kernels.check.self_check"
    subprocess.run(
        [sys.executable, "-c", f"{imports}; assert 'jax.experimental.pallas' not in sys.modules"], check=True
    )
