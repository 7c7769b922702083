from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import softmax

from jax_engine.kernels.interface import Batch

BUCKET, SCALE = 128, 0.3


class Case:
    """Sequences with random queries, keys and values, on shuffled pages of a pool that starts full of NaN."""

    def __init__(self, lengths, heads, kv_heads, head_size, page_size, window=9999):
        self.window = window
        random = np.random.default_rng(sum(lengths))
        self.lengths, self.shape = lengths, (kv_heads, page_size, head_size)
        self.data = [
            [random.normal(size=(n, h, head_size)).astype("f") for h in (heads, kv_heads, kv_heads)] for n in lengths
        ]
        self.angles = random.uniform(0, 6.3, (max(lengths), head_size // 2))
        width = -(-max(lengths) // page_size)
        self.table = 1 + random.permutation(len(lengths) * width).reshape(len(lengths), width).astype(np.int32)

    def expected(self, sequence):
        def rotate(x):
            low, high = np.split(x, 2, -1)
            turned = (low + 1j * high) * np.exp(1j * self.angles[: len(x), None])
            return np.concatenate([turned.real, turned.imag], -1)

        queries, keys, values = self.data[sequence]
        keys, values = (np.repeat(x, queries.shape[1] // x.shape[1], 1) for x in (rotate(keys), values))
        scores = np.einsum("thd,chd->htc", rotate(queries), keys) * SCALE
        visible = np.tri(len(keys)) - np.tri(len(keys), k=-self.window)
        return np.einsum("htc,chd->thd", softmax(np.where(visible, scores, -np.inf), -1), values)

    def run(self, backend, dtype, chunk):
        """Each step takes up to `chunk()` more tokens of each sequence. Returns each sequence's outputs."""
        shape = backend.pool_shape(self.table.size + 1, *self.shape, dtype)
        pool = np.empty(shape.shape, shape.dtype)
        pool.view(np.uint8)[:] = 255
        attend = jax.jit(lambda *arrays: backend.attend(*arrays, SCALE, self.window))
        outputs = [[] for _ in self.lengths]
        while any(len(done) < length for done, length in zip(outputs, self.lengths, strict=True)):
            spans = [
                range(len(done), min(len(done) + chunk(), n)) for done, n in zip(outputs, self.lengths, strict=True)
            ]
            order = sorted(range(len(spans)), key=lambda sequence: not spans[sequence])
            tokens = [(sequence, position) for sequence in order for position in spans[sequence]]
            arrays = [np.full((BUCKET, *part.shape[1:]), np.nan, "f") for part in self.data[0]]
            positions = np.zeros(BUCKET, np.int32)
            for row, (sequence, position) in enumerate(tokens):
                positions[row] = position
                for array, part in zip(arrays, self.data[sequence], strict=True):
                    array[row] = part[position]
            starts = np.cumsum([0] + [len(spans[sequence]) for sequence in order], dtype=np.int32)
            rotation = np.stack([np.cos(self.angles[positions]), np.sin(self.angles[positions])], 1).astype("f")
            attended, pool = attend(*arrays, rotation, pool, Batch(positions, starts, self.table[order]))
            for (sequence, _), row in zip(tokens, np.asarray(attended), strict=False):
                outputs[sequence].append(row)
        return [np.array(done) for done in outputs]


def random_chunks(seed):
    random = np.random.default_rng(seed)
    return lambda: int(random.choice([1, 1, 2, 7, 16, 33, 40]))


@pytest.mark.parametrize("shape", [(6, 2, 20, 16), (2, 2, 64, 48, 21), (14, 1, 2, 32, 1)])
def test_chunks_over_stale_pages_match_dense_attention(backend, dtype, shape):
    case = Case([290, 1, 37], *shape)
    for sequence, got in enumerate(case.run(backend, dtype, random_chunks(0))):
        np.testing.assert_allclose(got, case.expected(sequence), atol=2e-5 if dtype == jnp.float32 else 0.05)


@pytest.mark.parametrize("window", [9999, 250])
def test_a_token_has_the_same_bits_in_any_chunk_and_on_any_threads(native, dtype, window):
    case = Case([530, 70], 6, 2, 40, 16, window)
    expected = case.run(replace(native, threads=1), dtype, lambda: 1)
    for threads in (2, 5):
        got = case.run(replace(native, threads=threads), dtype, random_chunks(threads))
        assert [part.tobytes() for part in got] == [part.tobytes() for part in expected]


@pytest.mark.parametrize("part", [0, 1, 2], ids=["query", "key", "value"])
def test_a_nan_shows_in_its_own_sequence_and_in_no_other(backend, part):
    case = Case([40, 40], 2, 1, 16, 16)
    case.data[0][part][20, 0, 3] = np.nan
    poisoned, healthy = case.run(backend, jnp.bfloat16, lambda: 25)
    assert np.isnan(poisoned[20]).any()
    np.testing.assert_allclose(healthy, case.expected(1), atol=0.05)
