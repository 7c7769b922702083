"""The GPU's matmul on each published format: the weights that it decodes, and how it stores them."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_engine.kernels.gpu.matmul import packing
from jax_engine.kernels.interface import Dispatch, Fusion, Matrices
from jax_engine.kernels.quantized import pack_codes
from tests.kernels.cards import GPUS
from tests.kernels.forms import FORMS, PUBLISHED, ROW, Form
from tests.kernels.matrices import GATED, exact_inputs, pack

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
IQ4 = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113])
E4M3 = np.arange(256, dtype=np.uint8).view(jnp.float8_e4m3fn).astype(np.float64)

# Sharding cuts groups, so a kernel also meets these.
CASES = {name: FORMS[name] for name in PUBLISHED} | {
    "nvfp4 with a coarse scale for 64": FORMS["nvfp4"]._replace(coarse=(jnp.float32, 64)),
    "q4_k with a coarse scale for 96": FORMS["q4_k"]._replace(coarse=(jnp.float16, 96)),
    "fp4 in groups of 128": Form("fp4", 4, 128, jnp.float8_e8m0fnu),
}


def rounded(values):
    return values.astype(jnp.bfloat16).astype(np.float64)


def random_matrix(random, form, *shape):
    """Returns the matrix, its exact weights, and its weights as the docs say that a GPU rounds them."""
    encoding, bits, group, _, beside, coarse = form
    like = form.shapes(*shape)
    columns = np.arange(shape[-1])

    def draw(array):
        if array.dtype == jnp.int8:
            return random.integers(-128, 128, array.shape, np.int8)
        if array.dtype == jnp.float8_e4m3fn:
            return random.choice(E4M3[np.isfinite(E4M3)], array.shape).astype(array.dtype)
        if array.dtype == jnp.float8_e8m0fnu:
            return (2.0 ** random.integers(-12, -4, array.shape)).astype(array.dtype)
        return (random.uniform(-1, 1, array.shape) / 2**bits / (128 if coarse else 1)).astype(array.dtype)

    def by_column(array, size):
        return 1 if array is None else array.astype(np.float64)[..., columns // size]

    by_code = {"integer": np.arange(2**bits) - (0 if beside else 2 ** (bits - 1)), "iq4": IQ4, "fp8": E4M3}
    table = by_code.get(encoding, 2 * np.concatenate([E2M1, -E2M1]))
    codes = random.choice(np.flatnonzero(np.isfinite(table)), shape).astype(np.uint8)
    matrix = replace(jax.tree.map(draw, replace(like, codes=None)), codes=pack_codes(codes, bits))
    fine, outer = by_column(matrix.scales, matrix.group), by_column(matrix.coarse_scales, matrix.coarse_group)
    offsets = np.zeros(shape)
    if beside:
        offsets = by_column(matrix.offsets, matrix.group) * by_column(matrix.coarse_offsets, matrix.coarse_group)
    exact = table[codes] * fine * outer + offsets
    if ROW in (group, coarse and coarse[1]) or matrix.scales.dtype == jnp.float8_e8m0fnu:
        return matrix, exact, exact
    return matrix, exact, rounded(table[codes] * rounded(fine * outer) + rounded(offsets))


@pytest.mark.parametrize("case", CASES)
def test_every_weight_is_rounded_only_as_documented_and_is_stored_without_loss(case, one_gpu):
    """The columns end within a segment and within a coarse group."""
    matrix, exact, expected = random_matrix(np.random.default_rng(0), CASES[case], 56, 288)
    ids = np.int32([55, 0, 17])

    @jax.jit
    def run(matrix):
        packed = one_gpu.pack(Matrices((matrix,), (), Fusion()))
        (weights,) = one_gpu.linear(jnp.eye(288), packed, jnp.int32(288))
        return weights.T, one_gpu.embed(ids, packed), one_gpu.unpack(packed).weights[0]

    weights, rows, unpacked = jax.device_get(run(matrix))
    np.testing.assert_array_equal(weights, expected.astype("f"))
    np.testing.assert_allclose(rows, exact[ids], rtol=1e-6, atol=1e-7)
    assert jax.tree.map(np.ndarray.tobytes, unpacked) == jax.tree.map(np.ndarray.tobytes, matrix)


@pytest.mark.parametrize(("place", "form"), [*enumerate(["q5_k", "nvfp4", "q6_k", "fp8", "mxfp4", "q2_k"])])
def test_gated_experts_use_their_own_scales_on_each_card(place, form, quick_compilation):
    """A step has two segments, and the gate's last panel is part padding."""
    backend = [*GPUS.values()][place % len(GPUS)]
    random = np.random.default_rng(place)
    (gate, _, gates), (up, _, ups) = (random_matrix(random, FORMS[form], 3, 72, 480) for _ in "gu")
    biases = random.normal(size=(2, 3, 72)).astype("f")
    x = exact_inputs(random, 8, 480) / 8
    choices = np.array([2, 0, 2, 2, 0, 2, 2, 2])
    dispatch = Dispatch(np.argsort(choices, stable=True), np.bincount(choices))
    got = jax.jit(backend.grouped_linear)(x, pack(backend, [gate, up], GATED, True, biases), dispatch)
    first, second = np.einsum("ti,mtoi->mto", x, np.array([gates, ups])[:, choices]) + biases[:, choices]
    np.testing.assert_allclose(got, first / (1 + np.exp(-first)) * second, rtol=1e-4, atol=1e-4)


def test_the_least_and_the_nan_exponents_of_mxfp4_are_kept_and_spoil_only_their_own_outputs(one_gpu):
    matrix, exact, _ = random_matrix(np.random.default_rng(0), FORMS["mxfp4"], 8, 64)
    matrix.scales.view(np.uint8)[:2] = [[0, 1], [255, 127]]
    packed = pack(one_gpu, [matrix])
    (sums,) = jax.jit(one_gpu.linear)(np.ones((8, 64), "f"), packed, np.int32(8))
    assert abs(sums[0, 0]) < 1e-30
    assert not np.isfinite(sums[0, 1])
    np.testing.assert_allclose(sums[0, 2:], exact[2:].sum(1), rtol=1e-6)
    assert np.asarray(jax.jit(one_gpu.unpack)(packed).weights[0].scales).tobytes() == matrix.scales.tobytes()


@pytest.mark.parametrize("form", PUBLISHED)
def test_packing_makes_no_published_format_larger(form):
    def size(matrix):
        return sum(array.size * array.dtype.itemsize for array in jax.tree.leaves(matrix))

    matrix = FORMS[form].shapes(1024, 4096)
    assert size(jax.eval_shape(packing.pack, Matrices((matrix,), (), Fusion()))) == size(matrix)
