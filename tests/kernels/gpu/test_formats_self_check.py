"""The self-check of matrices in the published formats."""

from dataclasses import dataclass, replace

import jax
import numpy as np
import pytest

from jax_engine.kernels.check.self_check import self_checked
from jax_engine.kernels.xla.backend import XlaBackend
from tests.kernels.cards import GPUS
from tests.kernels.matrices import GATED, encoded, pack
from tests.kernels.test_self_check import shapes_for

GPU = [*GPUS.values()][-1]
XLA = XlaBackend()

pytestmark = pytest.mark.usefixtures("quick_compilation")


def only_products(backend, dense, experts):
    """A backend's shapes with one dense matrix and one gated stack, in these formats."""
    random = np.random.default_rng(0)
    matrix = pack(backend, [encoded(random, (64, 256), dense)[0]])
    stack = pack(backend, [encoded(random, (2, 64, 256), experts)[0] for _ in range(2)], GATED, stacked=True)
    return replace(shapes_for(XLA), dense=(matrix,), experts=(stack,), routers=(), attention=())


@dataclass(frozen=True)
class WithoutOffsets(XlaBackend):
    def linear(self, inputs, packed, live):
        weights = replace(packed.weights, coarse_offsets=0 * packed.weights.coarse_offsets)
        return XLA.linear(inputs, replace(packed, weights=weights), live)


def test_the_gpu_kernels_pass():
    assert self_checked(GPU, only_products(GPU, "Q4_K", "NVFP4"), jax.devices()[0], strict=True) is GPU


def test_a_kernel_that_loses_the_offsets_is_found(caplog):
    backend = self_checked(WithoutOffsets(), only_products(XLA, "Q4_K", "NVFP4"), jax.devices()[0], strict=False)
    assert backend.failed == ("linear",)
    assert "away from XLA's" in caplog.text
