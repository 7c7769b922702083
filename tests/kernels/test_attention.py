from dataclasses import replace
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import softmax

from jax_engine.kernels.gpu import attention
from jax_engine.kernels.interface import Batch

BUCKET, SCALE = 128, 0.3


@cache
def compiled(backend, window):
    return jax.jit(lambda *arrays: backend.attend(*arrays, SCALE, window))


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
        attend = compiled(backend, self.window)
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


# A few hundred positions go round the splits several times, and each block takes many tasks.
SMALL_TILES = attention.Tiles(keys=16, span=32, request_blocks=8, blocks=7)

CHOICES = {
    "group": [3, 4, 7, 17],
    "kv_heads": [1, 2, 2, 5],
    "head_size": [12, 80, 96, 256],
    "page_size": [16, 32, 48, 80],
    "window": [33, 150, 9999, 9999],
    "dtype": ["float32", "float32", "float32", "bfloat16"],  # The tolerance of float32 shows one key too many.
}


@pytest.mark.parametrize("draw", range(4))
def test_any_shape_matches_dense_attention_over_many_splits(gpu, draw):
    """The draws use every choice once, in seeded combinations."""
    random = np.random.default_rng(0)
    group, kv_heads, *shape, dtype = (random.permutation(each)[draw].item() for each in CHOICES.values())
    tiles = replace(SMALL_TILES, request_blocks=4 * kv_heads, tall_from=BUCKET)
    case = Case([200 + 7 * draw, 1, 64], group * kv_heads, kv_heads, *shape)
    for queries, _, _ in case.data:
        queries /= SCALE * queries.shape[-1] ** 0.5  # as a model scales them: rounding errors grow with the scores
    for sequence, got in enumerate(
        case.run(replace(gpu, attention_tiles=tiles), jnp.dtype(dtype), random_chunks(draw))
    ):
        np.testing.assert_allclose(got, case.expected(sequence), atol=0.05 if dtype == "bfloat16" else 2e-5)


def test_a_token_has_the_same_bits_in_any_chunk_and_beside_any_neighbour(gpu):
    backend, case = replace(gpu, attention_tiles=SMALL_TILES), Case([20, 200, 30], 6, 2, 40, 16, 150)
    _, expected, _ = case.run(backend, jnp.bfloat16, lambda: 1)
    for part in (*case.data[0], *case.data[2]):
        part[:] = np.nan
    _, got, _ = case.run(backend, jnp.bfloat16, random_chunks(1))
    assert got.tobytes() == expected.tobytes()
    np.testing.assert_allclose(got, case.expected(1), atol=0.05)


def test_a_step_writes_only_its_slots_and_reads_only_the_pages_in_its_window(gpu):
    """The shapes are those of the test above. Padding tokens have position 0, and dead pages are out of range."""
    table, positions = np.full((3, 13), 2**20, np.int32), np.zeros(BUCKET, np.int32)
    table[0, 2:12], positions[:2] = np.arange(1, 11), [182, 183]
    heads = [np.ones((BUCKET, count, 40), "f") for count in (6, 2, 2)]
    pool, rotation = np.zeros((40, 2, 2, 16, 40), np.uint16), np.zeros((BUCKET, 2, 20), "f")
    pool[1, :, :, 0] = 0xFFFF  # NaN, just before the window
    attend = compiled(replace(gpu, attention_tiles=SMALL_TILES), 150)
    attended, written = attend(*heads, rotation, pool, Batch(positions, np.int32([0, 2, 2, 2]), table))
    pool[10, :, 1, 6:8] = np.array(1, jnp.bfloat16).view(np.uint16)
    np.testing.assert_array_equal(written, pool)
    np.testing.assert_allclose(attended[:2, 0, 0], [1 / 150, 2 / 150], rtol=1e-6)


@pytest.mark.parametrize(("tokens", "kv_heads"), [(8, 8), (128, 1), (4096, 8)])
def test_the_gpu_is_filled_by_one_request_with_few_blocks_and_little_scratch(monkeypatch, tokens, kv_heads):
    """At a max_model_len of 131072, with four query heads of size 128 to a KV head."""
    launches = []

    def record(kernel, *, grid, out_shape, **_):
        def run(tasks, *_):
            launches.append((grid, out_shape[0].sums, int(tasks.live[0])))
            return [None]

        return run

    monkeypatch.setattr(attention, "launch", record)
    monkeypatch.setattr(attention, "merge", lambda *_: None)
    monkeypatch.setattr(attention, "list_tasks", jax.jit(attention.list_tasks, static_argnums=(1, 2)))
    batch = Batch(np.full(tokens, 70_000, np.int32), np.int32([0] + [1] * 8), np.ones((8, 8192), np.int32))
    queries, pool = np.zeros((tokens, 4 * kv_heads, 128), "f"), np.zeros((2, kv_heads, 2, 16, 128), np.uint16)
    attention.attend.__wrapped__(queries, pool, batch, 131072, attention.Tiles(), False)
    ((grid, sums, tasks),) = launches
    assert np.prod(grid) <= 1024
    assert 4 * sums.size <= 64 * 2**20
    assert tokens > 128 or min(tasks, grid[1]) * kv_heads >= 132
