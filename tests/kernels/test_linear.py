from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import expit

from jax_engine.kernels.interface import Fusion, Matrices, Normalization
from tests.kernels.matrices import GATED


def random_matrices(depth, widths, dtype, bias=False, fusion=None):
    random = np.random.default_rng(depth)
    weights = tuple(jnp.asarray((random.normal(size=(width, depth)) / depth**0.5).astype(dtype)) for width in widths)
    biases = tuple(jnp.asarray(random.normal(size=width).astype("f")) for width in widths if bias)
    return Matrices(weights, biases, fusion or Fusion())


def inputs(rows, depth):
    """Values that bfloat16 holds exactly, so that every back end multiplies the same numbers."""
    return np.random.default_rng(rows).normal(size=(rows, depth)).astype(jnp.bfloat16).astype(np.float32)


def multiply(backend, matrices):
    packed = jax.jit(backend.pack)(matrices)
    linear = jax.jit(backend.linear)
    return lambda x, live: [np.asarray(part)[:live] for part in linear(x, packed, np.int32(live))]


@pytest.mark.parametrize(
    ("depth", "widths", "bias", "fusion"),
    [(1, [1], False, None), (75, [33, 64, 7], True, None), (2600, [41, 41], True, GATED)],
)
def test_products_match_float64(backend, dtype, depth, widths, bias, fusion):
    matrices = random_matrices(depth, widths, dtype, bias, fusion)
    x = inputs(130, depth)
    expected = [x @ np.asarray(weight, np.float64).T for weight in matrices.weights]
    if bias:
        expected = [part + np.asarray(b, np.float64) for part, b in zip(expected, matrices.biases, strict=True)]
    if fusion:
        expected = [expected[0] * expit(expected[0]) * expected[1]]
    run = multiply(backend, matrices)
    for live in (0, 1, 5, 13, 130):
        padded = np.where(np.arange(130)[:, None] < live, x, np.nan).astype(np.float32)
        for got, want in zip(run(padded, live), expected, strict=True):
            np.testing.assert_allclose(got, want[:live], atol=3e-5, rtol=1e-5)


def test_a_row_has_the_same_bits_in_any_batch_and_on_any_threads(native, dtype):
    matrices = random_matrices(200, [3000], dtype)
    x = np.random.default_rng(0).normal(size=(64, 200)).astype("f")
    x[0] *= 1e-39  # A thread that kept denormals would differ from one that flushes them.
    alone = multiply(replace(native, threads=1), matrices)
    expected = np.concatenate([alone(np.roll(x, -row, 0), 1)[0] for row in range(64)])
    for threads in (1, 2, 7):
        run = multiply(replace(native, threads=threads), matrices)
        for live in (*range(1, 15), 31, 64):
            assert run(x, live)[0].tobytes() == expected[:live].tobytes()


@pytest.mark.parametrize(("widths", "fusion"), [([33, 64, 7], None), ([41, 41], GATED)])
def test_unpacking_gives_back_the_canonical_matrices(layout, dtype, widths, fusion):
    matrices = random_matrices(75, widths, dtype, True, fusion)
    back = jax.jit(lambda m: layout.unpack(layout.pack(m)))(matrices)
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), back, matrices)


def test_embedding_reads_rows_of_the_packed_head(layout, dtype):
    matrices = random_matrices(75, [70], dtype)
    ids = np.array([69, 0, 15, 16, 31, 32, 48], np.int32)
    rows = jax.jit(lambda m, ids: layout.embed(ids, layout.pack(m)))(matrices, ids)
    np.testing.assert_array_equal(rows, np.asarray(matrices.weights[0], np.float32)[ids])


def test_gelu_matches_the_tanh_approximation(backend):
    x = inputs(9, 40) * 4
    (got,) = multiply(backend, Matrices((jnp.eye(40),), (), Fusion("gelu_tanh")))(x, 9)
    np.testing.assert_allclose(got, x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))), atol=1e-5)


@pytest.mark.parametrize(
    ("shape", "updated", "kind"),
    [
        ((40, 3), True, Normalization(0.01, update_scale=0.3)),
        ((40, 3, 20), False, Normalization(0.01, weight_offset=1)),
        ((40, 1001), True, Normalization(0.01, centred=True)),
    ],
)
def test_norm_matches_float64(backend, shape, updated, kind):
    x, update = np.random.default_rng(0).normal(1, 1, (2, *shape)).astype("f")
    weight, bias = inputs(2, shape[-1])
    norm = jax.jit(lambda *arrays: backend.norm(*arrays, kind, jnp.int32(37)))
    normed, total = jax.device_get(norm(x, update if updated else None, weight, bias if kind.centred else None))
    expected = x.astype(np.float64) + updated * kind.update_scale * update
    np.testing.assert_allclose(total[:37], expected[:37], atol=1e-6)
    expected -= kind.centred * expected.mean(-1, keepdims=True)
    expected *= (weight + kind.weight_offset) / np.sqrt(np.mean(expected**2, -1, keepdims=True) + 0.01)
    np.testing.assert_allclose(normed[:37], expected[:37] + kind.centred * bias, atol=1e-5)
