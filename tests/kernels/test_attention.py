from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_engine.kernels.interface import Batch
from jax_engine.kernels.xla import attention
from jax_engine.kernels.xla.backend import XlaBackend
from jax_engine.kernels.xla.layers import rotate
from tests.kernels.instruction_sets import NATIVE
from tests.kernels.sequences import SCALE, Case, LatentCase, random_chunks, through_a_shared_pool


@pytest.mark.parametrize("backend", ["xla", *NATIVE], indirect=True)  # gpu/test_attention.py has the GPU's shapes.
@pytest.mark.parametrize("shape", [(6, 2, 20, 16), (2, 2, 64, 48, 21), (14, 1, 2, 32, 1)])
def test_chunks_over_stale_pages_match_dense_attention(backend, dtype, shape):
    case = Case([290, 1, 37], *shape)
    for sequence, got in enumerate(case.run(backend, dtype, random_chunks(0))):
        np.testing.assert_allclose(got, case.expected(sequence), atol=2e-5 if dtype == jnp.float32 else 0.05)


@pytest.mark.parametrize("window", [9999, 250])
def test_a_token_has_the_same_bits_in_any_chunk_and_on_any_threads(native, dtype, window):
    case = Case([530, 70], 6, 2, 40, 16, window)
    expected = case.run(replace(native, threads=1), dtype, lambda: 1)
    for threads in (2, 5, 37):  # The last has more threads than tasks, which are then cut into slices of rows.
        got = case.run(replace(native, threads=threads), dtype, random_chunks(threads))
        assert [part.tobytes() for part in got] == [part.tobytes() for part in expected]


@pytest.mark.parametrize("part", [0, 1, 2], ids=["query", "key", "value"])
def test_a_nan_shows_in_its_own_sequence_and_in_no_other(backend, part):
    case = Case([40, 40], 2, 1, 16, 16)
    case.data[0][part][20, 0, 3] = np.nan
    poisoned, healthy = case.run(backend, jnp.bfloat16, lambda: 25)
    assert np.isnan(poisoned[20]).any()
    np.testing.assert_allclose(healthy, case.expected(1), atol=0.05)


def test_xla_caps_scores_and_weighs_sinks_as_dense_attention_does():
    case = Case([150, 9], 6, 2, 20, 16, 140)
    extras = {"soft_cap": 1.5, "sinks": jnp.linspace(-2, 5, 6)}

    @jax.jit
    def attend(queries, keys, values, rotation, pool, batch):
        pool = attention.write(rotate(keys, rotation), values, pool, batch)
        return attention.attend(rotate(queries, rotation) * SCALE, pool, batch, case.window, **extras), pool

    for sequence, got in enumerate(case.run(XlaBackend(), jnp.float32, random_chunks(0), attend)):
        np.testing.assert_allclose(got, case.expected(sequence, **extras), atol=2e-5)


def assert_matches(case, outputs, dtype, **extras):
    for sequence, got in enumerate(outputs):
        np.testing.assert_allclose(got, case.expected(sequence, **extras), atol=2e-5 if dtype == jnp.float32 else 0.05)


@pytest.mark.parametrize(("rotated", "dtype"), [(0, jnp.float32), (12, jnp.float32), (16, jnp.bfloat16)])
def test_rope_turns_only_the_first_features_of_a_head(backend, rotated, dtype):
    case = Case([45, 3], 4, 2, 64, 16, rotated=rotated)
    assert_matches(case, case.run(backend, dtype, lambda: 30), dtype)


def test_sinks_and_a_window_whose_earlier_pages_are_gone_match_dense_attention(backend, dtype):
    case = Case([150, 5], 6, 2, 32, 16, window=37)
    sinks = jnp.array([-200, -2, 0, 1, 5, 200], "f")
    attend = jax.jit(lambda *arrays: backend.attend(*arrays, SCALE, case.window, sinks=sinks))
    assert_matches(case, case.run(backend, dtype, lambda: 53, attend, frees_pages=True), dtype, sinks=sinks)


def test_a_layer_without_keys_reads_the_pool_that_another_wrote(backend, dtype):
    case = Case([70, 5], 4, 2, 32, 16, window=21)
    attend = through_a_shared_pool(backend, case.window)
    assert_matches(case, case.run(backend, dtype, lambda: 37, attend, frees_pages=True), dtype)


@pytest.mark.parametrize(("length", "shape"), [(270, (3, 30, 32, 6)), (140, (18, 576, 16, 64))])
def test_latent_attention_matches_dense_attention(backend, dtype, length, shape):
    case = LatentCase([length, 1, 21], *shape)
    assert_matches(case, case.run(backend, dtype, random_chunks(0)), dtype)


@pytest.mark.parametrize("backend", ["xla", *NATIVE], indirect=True)
@pytest.mark.parametrize("shape", [(8, 1, 512, 16), (4, 2, 256, 32, 140)])
def test_large_heads_match_dense_attention(backend, shape):
    case = Case([290, 9], *shape)
    for queries, _, _ in case.data:
        queries /= 4
    assert_matches(case, case.run(backend, jnp.float32, random_chunks(0)), jnp.float32)


def test_latent_attention_has_the_same_bits_in_any_chunk_and_on_any_threads(native, dtype):
    case = LatentCase([150, 20], 40, 288, 16, 32)
    expected = case.run(replace(native, threads=1), dtype, lambda: 1)
    got = case.run(replace(native, threads=5), dtype, random_chunks(0))
    assert [part.tobytes() for part in got] == [part.tobytes() for part in expected]


def test_xla_updates_the_latent_pool_in_place_and_lowers_for_a_tpu():
    backend = XlaBackend()
    pool = backend.latent_pool_shape(4096, 16, 48, jnp.bfloat16)
    batch = Batch(np.zeros(8, np.int32), np.zeros(3, np.int32), np.zeros((2, 4), np.int32))
    attend = jax.jit(lambda *arrays: backend.attend_latent(*arrays, SCALE), donate_argnums=3)
    traced = attend.trace(np.zeros((8, 4, 48), "f"), np.zeros((8, 48), "f"), np.zeros((8, 2, 8), "f"), pool, batch)
    assert traced.lower().compile().memory_analysis().temp_size_in_bytes < pool.size / 4
    assert "custom_call" not in traced.lower(lowering_platforms=("tpu",)).as_text()
