"""The self-check of the operations and options that hybrid models, DeepSeek and the published formats need."""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_engine.kernels.check.attention import attention_trial
from jax_engine.kernels.check.fallback import Fallback
from jax_engine.kernels.check.self_check import self_checked
from jax_engine.kernels.check.shapes import (
    AttentionShape,
    ConvolutionShape,
    GatedNormShape,
    KernelShapes,
    LatentAttentionShape,
    RecurrenceShape,
    RouterShape,
)
from jax_engine.kernels.interface import Normalization
from jax_engine.kernels.xla.backend import XlaBackend
from tests.kernels.cards import GPUS
from tests.kernels.matrices import GATED, encoded, pack

GPU = [*GPUS.values()][-1]
XLA = XlaBackend()
SHAPES = KernelShapes(
    dense=(),
    experts=(),
    routers=(RouterShape(16, 16, 3, True, sigmoid_groups=(4, 2)),),
    attention=(AttentionShape(4, 2, 64, 20, 0.125, True, rotated=16, has_sinks=True, shares_pool=True),),
    width=64,
    norm=Normalization(1e-6),
    page_size=16,
    dtype=jnp.bfloat16,
    vocabulary=600,
    top_count=3,
    processed_logprobs=True,
    step_tokens=8,
    latent_attention=(LatentAttentionShape(2, 64, 64, 0.1),),
    convolutions=(ConvolutionShape((128, 256), 4, True, "silu"),),
    recurrences=(RecurrenceShape("delta", 1, 2, 32, 16), RecurrenceShape("mamba", 1, 2, 32, 16)),
    gated_norms=(GatedNormShape(2, 32, 1e-6, True),),
)

pytestmark = pytest.mark.usefixtures("quick_compilation")


def test_attention_with_a_fused_qk_norm_passes_with_the_coarsest_cache():
    shapes = replace(SHAPES, cache_dtype=jnp.float8_e5m2)
    _, run, judge = attention_trial(shapes.attention[0], shapes)
    assert judge(run(GPU), run(Fallback(GPU, ("attend", "norm")))) is None


def without_overwrites(batch):
    return batch._replace(writes=jnp.where(jnp.isin(batch.writes, batch.reads), 0, batch.writes))


@dataclass(frozen=True)
class Careless(XlaBackend):
    """Each of its operations overlooks one thing."""

    def route_and_sort(self, *arguments):
        *others, router = arguments
        return XLA.route_and_sort(*others, replace(router, top_groups=router.groups))

    def attend(self, queries, keys, *arguments, sinks, **settings):
        return XLA.attend(queries, keys, *arguments, sinks=None if keys is None else sinks, **settings)

    def attend_latent(self, queries, keys, rotation, *arguments, **settings):
        return XLA.attend_latent(queries, keys, rotation.at[:, 1].set(0), *arguments, **settings)

    def convolve(self, *arguments):
        return XLA.convolve(*arguments[:-1], without_overwrites(arguments[-1]))

    def recur(self, *arguments):
        return XLA.recur(*arguments[:-1], without_overwrites(arguments[-1]))

    def gated_norm(self, inputs, gates, weight, epsilon, gate_first, live):
        return XLA.gated_norm(inputs, gates, weight, epsilon, False, live)


def test_the_gpu_kernels_pass():
    assert self_checked(GPU, SHAPES, jax.devices()[0], strict=True) is GPU


def test_each_faulty_kernel_is_found_by_its_results(caplog):
    backend = self_checked(Careless(), SHAPES, jax.devices()[0], strict=False)
    assert backend.failed == ("route_and_sort", "attend", "attend_latent", "convolve", "recur", "gated_norm")
    assert all("XLA's" in record.getMessage() for record in caplog.records if record.levelname == "WARNING")


@pytest.mark.parametrize(
    ("operation", "method", "sizes"),
    [
        ("recur", "recurrence_pool_shape", (5, 2, 128, 64)),
        ("attend_latent", "latent_pool_shape", (5, 16, 576, jnp.bfloat16)),
    ],
)
def test_a_pool_has_the_layout_of_the_back_end_that_uses_it(operation, method, sizes):
    ours, xlas = (getattr(backend, method)(*sizes) for backend in (GPU, XLA))
    assert ours != xlas
    assert getattr(Fallback(GPU, (operation,)), method)(*sizes) == xlas
    assert getattr(Fallback(GPU, ("attend",)), method)(*sizes) == ours


def only_products(backend, dense, experts):
    """Shapes with only one dense matrix and one gated stack, in these formats."""
    random = np.random.default_rng(0)
    matrix = pack(backend, [encoded(random, (64, 256), dense)[0]])
    stack = pack(backend, [encoded(random, (2, 64, 256), experts)[0] for _ in range(2)], GATED, stacked=True)
    unused = dict.fromkeys(
        ("routers", "attention", "latent_attention", "convolutions", "recurrences", "gated_norms"), ()
    )
    return replace(SHAPES, dense=(matrix,), experts=(stack,), **unused)


@dataclass(frozen=True)
class WithoutOffsets(XlaBackend):
    def linear(self, inputs, packed, live):
        weights = replace(packed.weights, coarse_offsets=0 * packed.weights.coarse_offsets)
        return XLA.linear(inputs, replace(packed, weights=weights), live)


def test_the_gpu_kernels_pass_with_published_formats():
    assert self_checked(GPU, only_products(GPU, "Q4_K", "NVFP4"), jax.devices()[0], strict=True) is GPU


def test_a_kernel_that_loses_the_offsets_is_found(caplog):
    backend = self_checked(WithoutOffsets(), only_products(XLA, "Q4_K", "NVFP4"), jax.devices()[0], strict=False)
    assert backend.failed == ("linear",)
    assert "away from XLA's" in caplog.text
