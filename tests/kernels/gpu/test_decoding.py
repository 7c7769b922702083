"""The GPU's matmul on each published format: the weights that it decodes, and how it stores them."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import expit

from jax_engine.kernels.gpu.matmul import packing
from jax_engine.kernels.interface import Dispatch, Fusion, Matrices
from jax_engine.kernels.quantized import along_outputs
from tests.kernels.cards import GPUS
from tests.kernels.matrices import FORMATS, GATED, encoded, exact_inputs, pack

EXACT = ("FP8", "MXFP4", "NVFP4")  # A GPU rounds none of their weights.


def rounded(values):
    return values.astype(jnp.bfloat16).astype(np.float64)


def as_multiplied(name, matrix, values):
    """The exact weights, rounded as the docs say: first a group's scale and offset, and then the weight."""
    if name in EXACT:
        return values
    columns = np.arange(matrix.inputs)

    def by_column(fine, coarse):
        if fine is None:
            return np.zeros(())
        factors = 1 if coarse is None else coarse.astype(np.float64)[..., columns // matrix.coarse_group]
        return fine.astype(np.float64)[..., columns // matrix.group] * factors

    scales, offsets = by_column(matrix.scales, matrix.coarse_scales), by_column(matrix.offsets, matrix.coarse_offsets)
    # Every code stands for a bfloat16, so rounding recovers it. An integer zero needs a coarser step.
    codes = (values - offsets) / np.where(scales, scales, 1)
    codes = rounded(codes) if matrix.encoding == "fp8" else np.rint(codes)
    return rounded(codes * rounded(scales) + rounded(offsets))


def decoded(backend, matrix):
    """The weights as the kernel multiplies them."""

    def run(matrix):
        packed = backend.pack(Matrices((matrix,), (), Fusion()))
        return backend.linear(jnp.eye(matrix.inputs), packed, jnp.int32(matrix.inputs))[0].T

    return np.asarray(jax.jit(run)(matrix))


@pytest.mark.parametrize("name", FORMATS)
def test_every_weight_is_rounded_only_as_documented(name, one_gpu):
    """The columns end within the second segment."""
    matrix, values = encoded(np.random.default_rng(0), (56, 160), name)
    np.testing.assert_allclose(decoded(one_gpu, matrix), as_multiplied(name, matrix, values()), rtol=2**-22)


@pytest.mark.parametrize(("place", "name"), [*enumerate(["Q6_K", "NVFP4", "Q4_K", "FP8"])])
def test_gated_experts_use_their_own_scales_on_each_card(place, name, quick_compilation):
    """There are two coarse groups, and the gate's last panel is mostly padding."""
    backend = [*GPUS.values()][place % len(GPUS)]
    random = np.random.default_rng(place)
    matrices, values = zip(*(encoded(random, (3, 72, 352), name) for _ in "gu"), strict=True)
    weights = np.array([as_multiplied(name, matrix, exact()) for matrix, exact in zip(matrices, values, strict=True)])
    biases = random.normal(size=(2, 3, 72)).astype("f")
    x = exact_inputs(random, 8, 352)
    choices = np.array([2, 0, 2, 2, 0, 2, 2, 2])
    dispatch = Dispatch(np.argsort(choices, stable=True), np.bincount(choices))
    got = jax.jit(backend.grouped_linear)(x, pack(backend, matrices, GATED, True, biases), dispatch)
    gates, ups = np.einsum("ti,mtoi->mto", x.astype(np.float64), weights[:, choices]) + biases[:, choices]
    np.testing.assert_allclose(got, gates * expit(gates) * ups, atol=2e-5)


def test_every_fp8_scale_is_exact_under_coarse_scales_that_sharding_has_cut(one_gpu):
    matrix, _ = encoded(np.random.default_rng(0), (32, 128), "NVFP4")
    scales = np.arange(256, dtype=np.uint8).reshape(32, 8).view(jnp.float8_e4m3fn)
    scales[np.isnan(scales)] = 0
    coarse = 2 ** np.arange(-64, 0, 0.5).round().reshape(32, 4)[::-1].astype("f")
    ones = np.full_like(matrix.codes, 0x11)
    matrix = replace(matrix, codes=ones, scales=scales, coarse_scales=coarse, coarse_group=32)
    np.testing.assert_array_equal(decoded(one_gpu, matrix), scales.astype("f").repeat(16, 1) * coarse.repeat(32, 1))


def test_the_least_and_the_nan_exponents_of_mxfp4_spoil_no_other_output(one_gpu):
    matrix, values = encoded(np.random.default_rng(0), (8, 64), "MXFP4")
    matrix.scales.view(np.uint8)[:2] = [[0, 1], [255, 127]]
    weights = decoded(one_gpu, matrix)
    assert np.abs(weights[0]).max() < 1e-30
    assert not np.isfinite(weights[1]).any()
    np.testing.assert_array_equal(weights[2:], values()[2:])


@pytest.mark.parametrize("name", ["FP8", "MXFP4", "NVFP4", "Q2_K", "Q5_1", "Q6_K", "IQ4_XS"])
def test_a_packed_matrix_gives_back_its_bits_and_its_exact_rows(name, quick_compilation):
    """The columns end within a segment and within a coarse group."""
    matrix, values = encoded(np.random.default_rng(0), (70, 288), name)
    matrix.scales.view(np.uint8)[1:3] = [[0], [255]]
    ids = np.int32([69, 0, 17])

    def run(matrix):
        packed = packing.pack(Matrices((matrix,), (), Fusion()))
        return packing.rows(ids, packed), packing.unpack(packed).weights[0]

    rows, unpacked = jax.device_get(jax.jit(run)(matrix))
    np.testing.assert_allclose(rows, values()[ids], rtol=1e-6, atol=1e-8)
    assert jax.tree.map(np.ndarray.tobytes, unpacked) == jax.tree.map(np.ndarray.tobytes, matrix)


@pytest.mark.parametrize("name", FORMATS)
def test_packing_makes_no_format_larger(name):
    def size(matrix):
        return sum(array.size * array.dtype.itemsize for array in jax.tree.leaves(matrix))

    row, _ = encoded(np.random.default_rng(0), (1, 4096), name)
    matrix = along_outputs(lambda array: array.repeat(64, axis=0), row)
    assert size(jax.eval_shape(packing.pack, Matrices((matrix,), (), Fusion()))) == size(matrix)
