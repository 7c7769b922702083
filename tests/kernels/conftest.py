import jax.numpy as jnp
import pytest

from jax_engine.kernels.cpu.backend import CpuBackend
from jax_engine.kernels.cpu.library import supported_instruction_sets
from jax_engine.kernels.xla.backend import XlaBackend

NATIVE = supported_instruction_sets()


@pytest.fixture(params=["xla", *NATIVE])
def backend(request):
    return XlaBackend() if request.param == "xla" else CpuBackend(request.param, threads=3)


@pytest.fixture(params=NATIVE)
def native(request):
    return CpuBackend(request.param, threads=3)


@pytest.fixture(params=["float32", "bfloat16"])
def dtype(request):
    return jnp.dtype(request.param)


@pytest.fixture(params=["xla", "cpu"])
def layout(request):
    """A back end for each layout of weights. The instruction sets share one."""
    return XlaBackend() if request.param == "xla" else CpuBackend(NATIVE[-1], threads=3)
