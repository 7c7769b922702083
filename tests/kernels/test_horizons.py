"""Attention in which an image's tokens see each other, against dense attention with the same mask."""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pytest

from tests.kernels.instruction_sets import NATIVE
from tests.kernels.sequences import Case, compiled, random_chunks, through_a_shared_pool, with_exact_rope

pytestmark = pytest.mark.usefixtures("quick_compilation")

# The images start a sequence, touch each other, lie within a page, cross a span of keys, and end a sequence.
LENGTHS = [300, 50, 9]
IMAGES = [[range(21), range(21, 40), range(50, 55), range(205, 290)], [range(15, 50)], []]
BUCKET = 256


@pytest.mark.parametrize("backend", ["xla", *NATIVE], indirect=True)  # gpu/test_attention.py has the GPU's cases.
@pytest.mark.parametrize("cache", ["float32", "bfloat16", "float8_e4m3fn", "float8_e5m2", "int8"])
def test_images_under_a_window_with_sinks_and_a_shared_pool_match_dense_attention(backend, cache):
    dtype = jnp.dtype(cache)
    case = with_exact_rope(Case(LENGTHS, 4, 2, 20, 16, window=37, images=IMAGES))
    sinks = jnp.array([-2, 0, 1, 5], "f")
    attend = through_a_shared_pool(backend, case.window, sinks)
    outputs = case.run(backend, dtype, random_chunks(0), attend, BUCKET, frees_pages=True)
    for sequence, got in enumerate(outputs):
        expected = case.expected(sequence, sinks=sinks, cache_dtype=dtype if dtype.itemsize == 1 else None)
        np.testing.assert_allclose(got, expected, atol=0.05 if cache == "bfloat16" else 3e-4)


@pytest.mark.parametrize(("cache", "window"), [("float32", 37), ("bfloat16", 2**31 - 1), ("int8", 250)])
def test_a_token_has_the_same_bits_in_any_chunk_on_any_threads_and_beside_an_image(native, cache, window):
    dtype = jnp.dtype(cache)
    case = Case(LENGTHS, 6, 2, 20, 16, window, images=IMAGES)
    expected = case.run(replace(native, threads=1), dtype, lambda: 1, bucket=BUCKET)
    got = case.run(replace(native, threads=5), dtype, random_chunks(1), bucket=BUCKET)
    assert [part.tobytes() for part in got] == [part.tobytes() for part in expected]

    causal = Case(LENGTHS, 6, 2, 20, 16, window).run(replace(native, threads=5), dtype, lambda: 70, bucket=BUCKET)
    for horizons, with_images, without in zip(case.horizons, got, causal, strict=True):
        is_causal = horizons == np.arange(len(horizons))
        assert with_images[is_causal].tobytes() == without[is_causal].tobytes()


def test_a_horizon_past_the_step_leads_the_native_kernel_to_no_other_page(native):
    def attend(*arrays):
        batch = arrays[-1]
        return compiled(native, 9999)(*arrays[:-1], batch._replace(horizons=batch.horizons + 2**30))

    case = Case([32], 2, 1, 16, 16, images=[[range(32)]])
    np.testing.assert_allclose(case.run(native, jnp.float32, lambda: 1, attend)[0], case.expected(0), atol=2e-5)
