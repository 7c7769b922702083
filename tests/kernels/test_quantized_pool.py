"""Attention over 8-bit pools, against dense attention over keys and values that NumPy has rounded."""

from dataclasses import replace
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.kernels.sequences import (
    SCALE,
    Case,
    LatentCase,
    as_stored,
    random_chunks,
    through_a_shared_pool,
    with_exact_rope,
)

E4M3, E5M2, INT8 = DTYPES = [jnp.dtype(name) for name in ("float8_e4m3fn", "float8_e5m2", "int8")]
every_type = pytest.mark.parametrize("cache_dtype", DTYPES, ids=str)
pytestmark = pytest.mark.usefixtures("quick_compilation")


def assert_matches(backend, case, outputs, cache_dtype, **extras):
    """A GPU also rounds the queries and the weights, to bfloat16."""
    for sequence, got in enumerate(outputs):
        expected = case.expected(sequence, cache_dtype=cache_dtype, **extras)
        np.testing.assert_allclose(got, expected, atol=0.03 if backend.name == "gpu" else 3e-4)


@cache
def own_values(backend):
    """With a window of one, a token's output is its own value as the pool holds it."""
    return jax.jit(lambda *arrays: backend.attend(*arrays, SCALE, 1))


def every_float8_and_its_neighbours(dtype):
    """Each finite value, each tie between two of them, the floats on either side of each, and some too large."""
    values = np.arange(256, dtype=np.uint8).view(dtype).astype("f")
    values = np.unique(values[np.isfinite(values)])
    marks = np.concatenate([values, (values[1:] + values[:-1]) / 2])
    large = values[-1] * np.float32([1.05, 1.2, -3, 1e30])
    return np.concatenate([marks, np.nextafter(marks, -np.inf), np.nextafter(marks, np.inf), large])


@every_type
def test_a_value_is_clamped_and_rounded_to_nearest_even(backend, cache_dtype):
    case = Case([26], 1, 1, 64, 16, window=1)
    queries, _, values = case.data[0]
    queries[:] = 0
    if cache_dtype == INT8:
        values *= np.float32(10) ** np.arange(-13, 13)[:, None, None]
        values[0] = 0
        values[1, 0] = np.minimum(np.arange(64) * 2.5, 127)  # The scale is 1, so every other value is a tie.
    else:
        values[:] = np.resize(every_float8_and_its_neighbours(cache_dtype), values.shape)
    (got,) = case.run(backend, cache_dtype, lambda: 26, own_values(backend), bucket=32)
    expected = as_stored(values, cache_dtype)
    np.testing.assert_array_equal(got, expected.astype(backend.activation_dtype(jnp.bfloat16)).astype("f"))


@every_type
@pytest.mark.parametrize(("part", "fault"), [(1, np.inf), (1, np.nan), (2, -np.inf), (2, np.nan)])
def test_clamping_hides_no_value_that_is_not_finite(backend, cache_dtype, part, fault):
    case = Case([3, 3], 1, 1, 64, 16, window=1)
    case.table = np.int32([[1, 0], [2, 0]])
    case.data[0][part][2, 0, 5] = fault
    poisoned, healthy = case.run(backend, cache_dtype, lambda: 3, own_values(backend), bucket=32)
    assert not np.isfinite(poisoned[2]).all()
    assert np.isfinite(healthy).all()


@every_type
def test_chunks_over_stale_pages_match_dense_attention_to_rounded_keys(backend, cache_dtype):
    case = with_exact_rope(Case([70 if backend.name == "gpu" else 290, 1, 21], 6, 2, 20, 48))
    assert_matches(backend, case, case.run(backend, cache_dtype, random_chunks(0)), cache_dtype)


def test_a_window_with_sinks_reads_the_scales_that_another_layer_wrote(layout):
    case = with_exact_rope(Case([70, 5], 4, 2, 32, 16, window=21, rotated=16))
    sinks = jnp.array([-2, 0, 1, 5], "f")
    attend = through_a_shared_pool(layout, case.window, sinks)
    assert_matches(layout, case, case.run(layout, INT8, lambda: 37, attend, frees_pages=True), INT8, sinks=sinks)


def test_latent_attention_reads_its_values_from_fp8_keys(layout):
    case = with_exact_rope(LatentCase([40, 3], 3, 128, 16, rotated=64))
    assert_matches(layout, case, case.run(layout, E4M3, lambda: 27), E4M3)


@every_type
def test_a_token_has_the_same_bits_in_any_chunk_and_on_any_threads(native, cache_dtype):
    case = Case([300, 40], 14, 2, 40, 16, window=270)
    expected = case.run(replace(native, threads=1), cache_dtype, lambda: 1)
    got = case.run(native, cache_dtype, random_chunks(1))
    assert [part.tobytes() for part in got] == [part.tobytes() for part in expected]
