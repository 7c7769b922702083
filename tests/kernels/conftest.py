import jax
import jax.numpy as jnp
import pytest

from jax_engine.kernels.cpu.backend import CpuBackend
from jax_engine.kernels.cpu.library import supported_instruction_sets
from jax_engine.kernels.gpu.backend import GpuBackend
from jax_engine.kernels.xla.backend import XlaBackend
from tests.kernels.ranges import range_check

NATIVE = supported_instruction_sets() if jax.default_backend() == "cpu" else ()
GPU = GpuBackend(interpret=jax.default_backend() != "gpu")


@pytest.fixture(params=["xla", *NATIVE, "gpu"])
def backend(request):
    if request.param != "xla":  # Only there are the kernels that users run made by XLA's compiler for CPUs.
        request.getfixturevalue("quick_compilation")
    with range_check():
        yield {"xla": XlaBackend(), "gpu": GPU}.get(request.param) or CpuBackend(request.param, threads=3)


@pytest.fixture(params=["gpu"])
def gpu(request, quick_compilation):
    """Compiled on a GPU. Anywhere else it is interpreted, and the test fails if an index is out of range."""
    with range_check():
        yield GPU


@pytest.fixture(params=NATIVE)
def native(request, quick_compilation):
    return CpuBackend(request.param, threads=3)


@pytest.fixture(params=["float32", "bfloat16"])
def dtype(request):
    return jnp.dtype(request.param)


@pytest.fixture(params=["xla", "cpu"] if NATIVE else ["xla"])
def layout(request):
    """A back end for each layout of weights. The instruction sets share one, and the GPU has XLA's."""
    return XlaBackend() if request.param == "xla" else CpuBackend(NATIVE[-1], threads=3)
