import jax.numpy as jnp
import pytest

from jax_engine.kernels.choose import HAS_MOSAIC
from jax_engine.kernels.cpu.backend import CpuBackend
from jax_engine.kernels.xla.backend import XlaBackend
from tests.kernels.cards import GPUS
from tests.kernels.instruction_sets import NATIVE

collect_ignore = [] if HAS_MOSAIC else ["gpu"]


def backend_named(name):
    return {"xla": XlaBackend(), **GPUS}.get(name) or CpuBackend(name, threads=3)


@pytest.fixture(params=["xla", *NATIVE, *GPUS])
def backend(request):
    if request.param != "xla":  # Other back ends' kernels do not come from XLA's CPU compiler, so it need not optimise.
        request.getfixturevalue("quick_compilation")
    return backend_named(request.param)


@pytest.fixture(params=GPUS)
def gpu(request, quick_compilation):
    """Compiled on a GPU. Anywhere else it is interpreted, and a bad index or a race raises."""
    return GPUS[request.param]


@pytest.fixture(params=NATIVE)
def native(request, quick_compilation):
    return CpuBackend(request.param, threads=3)


@pytest.fixture(params=["float32", "bfloat16"])
def dtype(request):
    return jnp.dtype(request.param)


@pytest.fixture(params=["xla", *NATIVE[-1:], *[*GPUS][:1]])
def layout(request):
    """One back end for each packed layout. All instruction sets share a layout, and so do all cards."""
    return backend_named(request.param)


@pytest.fixture
def one_gpu(quick_compilation):
    """One card, for behaviour that does not depend on how a card copies or multiplies."""
    return GPUS.get("gpu_sm_90") or GPUS["gpu"]
