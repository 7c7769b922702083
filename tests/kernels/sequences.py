"""Random sequences for a back end to attend to in chunks, and dense attention over them in float64."""

from functools import cache

import jax
import ml_dtypes
import numpy as np
from scipy.special import softmax

from jax_engine.kernels.interface import Batch

BUCKET = 128
SCALE = 0.3


@cache
def compiled(backend, window):
    return jax.jit(lambda *arrays: backend.attend(*arrays, SCALE, window))


def through_a_shared_pool(backend, window, sinks=None):
    """An `attend` for `Case.run`, in which one layer writes the pool and a second one only reads it."""

    def attend(queries, keys, values, rotation, pool, batch):
        _, pool = backend.attend(-queries, keys, values, rotation, pool, batch, SCALE, window)
        return backend.attend(queries, None, None, rotation, pool, batch, SCALE, window, sinks=sinks)

    return jax.jit(attend)


def random_chunks(seed):
    random = np.random.default_rng(seed)
    return lambda: int(random.choice([1, 1, 2, 7, 16, 33, 40]))


def with_exact_rope(case):
    """With quarter turns, a kernel and the oracle round the very same keys."""
    case.angles = np.rint(case.angles) * np.pi / 2
    return case


def _normalize(heads, weight, kind):
    spread = heads - heads.mean(-1, keepdims=True) if kind.centred else heads
    return spread / np.sqrt((spread**2).mean(-1, keepdims=True) + kind.epsilon) * (weight + kind.weight_offset)


def as_stored(heads, dtype):
    """What an 8-bit cache gives back for these heads, by NumPy's rounding."""
    heads = heads.astype("f")
    if dtype != np.int8:
        largest = float(ml_dtypes.finfo(dtype).max)
        return heads.clip(-largest, largest).astype(dtype).astype("f")
    scales = (np.abs(heads).max(-1, keepdims=True) * np.float32(1 / 127)).astype(ml_dtypes.bfloat16).astype("f")
    return np.rint(heads / np.where(scales > 0, scales, 1)) * scales


def _full_of_nan(shape):
    return np.full((*shape.shape, shape.dtype.itemsize), 255, np.uint8).view(shape.dtype)[..., 0]


class Case:
    """Sequences with random queries, keys and values, on shuffled pages of a pool that starts full of NaN.

    RoPE turns the first `rotated` features of a head, which by default are all. `images` has a list of ranges for each
    sequence. The tokens of a range see each other, and a chunk never ends among them.
    """

    def __init__(self, lengths, heads, kv_heads, head_size, page_size, window=9999, rotated=None, images=None):
        self.window = window
        self.has_horizons = images is not None
        self.horizons = [np.arange(length) for length in lengths]
        for horizons, ranges in zip(self.horizons, images or (), strict=False):
            for image in ranges:
                horizons[image] = image[-1]
        random = np.random.default_rng(sum(lengths))
        self.lengths = lengths
        self.shape = (kv_heads, page_size, head_size)
        self.data = [
            [random.normal(size=(n, h, head_size)).astype("f") for h in (heads, kv_heads, kv_heads)] for n in lengths
        ]
        self.angles = random.uniform(0, 6.3, (max(lengths), (head_size if rotated is None else rotated) // 2))
        width = -(-max(lengths) // page_size)
        self.table = 1 + random.permutation(len(lengths) * width).reshape(len(lengths), width).astype(np.int32)

    def expected(self, sequence, norms=None, soft_cap=None, sinks=None, cache_dtype=None):
        """With an 8-bit `cache_dtype`, the keys and values are rounded to it."""

        def rotate(x):
            half = self.angles.shape[1]
            low, high, rest = np.split(x, [half, 2 * half], -1)
            turned = (low + 1j * high) * np.exp(1j * self.angles[: len(x), None])
            return np.concatenate([turned.real, turned.imag, rest], -1).swapaxes(0, 1)

        queries, keys, values = (part.astype(np.float64) for part in self.data[sequence])
        if norms is not None:
            queries = _normalize(queries, norms.query, norms.kind)
            keys = _normalize(keys, norms.key, norms.kind)
        tokens, heads, _ = queries.shape
        cached = [
            x if cache_dtype is None else as_stored(x, cache_dtype) for x in (rotate(keys), values.swapaxes(0, 1))
        ]
        keys, values = (np.repeat(x, heads // len(x), 0) for x in cached)
        scores = rotate(queries) @ keys.swapaxes(1, 2) * SCALE
        if soft_cap is not None:
            scores = soft_cap * np.tanh(scores / soft_cap)
        reached = np.arange(tokens) <= self.horizons[sequence][:, None]
        scores = np.where(reached & ~np.tri(tokens, k=-self.window, dtype=bool), scores, -np.inf)
        sink_scores = np.broadcast_to(-np.inf if sinks is None else sinks[:, None, None], (heads, tokens, 1))
        return (softmax(np.concatenate([scores, sink_scores], -1), -1)[..., :-1] @ values).swapaxes(0, 1)

    def pool_shape(self, backend, dtype):
        return backend.pool_shape(self.table.size + 1, *self.shape, dtype)

    def run(self, backend, dtype, chunk, attend=None, bucket=BUCKET, frees_pages=False):
        """Each step takes up to `chunk()` more tokens of each sequence. Returns each sequence's outputs.

        `attend` replaces the back end's method, and has its scale and window already bound. With `frees_pages`,
        the null page replaces each page that is behind the window.
        """
        pool = jax.tree.map(_full_of_nan, self.pool_shape(backend, dtype))
        attend = attend or compiled(backend, self.window)
        outputs = [[] for _ in self.lengths]
        while any(len(done) < length for done, length in zip(outputs, self.lengths, strict=True)):
            spans = [
                range(len(done), horizons[: len(done) + chunk()][-1] + 1)
                for done, horizons in zip(outputs, self.horizons, strict=True)
            ]
            order = sorted(range(len(spans)), key=lambda sequence: not spans[sequence])
            tokens = [(sequence, position) for sequence in order for position in spans[sequence]]
            arrays = [np.full((bucket, *part.shape[1:]), np.nan, "f") for part in self.data[0]]
            positions, horizons = np.zeros((2, bucket), np.int32)
            for row, (sequence, position) in enumerate(tokens):
                positions[row] = position
                horizons[row] = self.horizons[sequence][position]
                for array, part in zip(arrays, self.data[sequence], strict=True):
                    array[row] = part[position]
            starts = np.cumsum([0] + [len(spans[sequence]) for sequence in order], dtype=np.int32)
            rotation = np.stack([np.cos(self.angles[positions]), np.sin(self.angles[positions])], 1).astype("f")
            table = self.table.copy()
            for sequence, span in enumerate(spans if frees_pages else ()):
                table[sequence, : max(span.start - self.window + 1, 0) // self.shape[1]] = 0
            batch = Batch(positions, starts, table[order], horizons if self.has_horizons else None)
            attended, pool = attend(*arrays, rotation, pool, batch)
            for (sequence, _), row in zip(tokens, np.asarray(attended), strict=False):
                outputs[sequence].append(row)
        return [np.array(done) for done in outputs]


class LatentCase(Case):
    """A `Case` with one KV head, whose value is its key without the rotated features."""

    def __init__(self, lengths, heads, key_size, page_size, rotated):
        super().__init__(lengths, heads, 1, key_size, page_size, rotated=rotated)
        for parts in self.data:
            parts[0] *= 4 / key_size**0.5
            parts[2] = parts[1][..., rotated:]

    def pool_shape(self, backend, dtype):
        return backend.latent_pool_shape(self.table.size + 1, *self.shape[1:], dtype)

    def run(self, backend, dtype, chunk):
        attend = jax.jit(lambda queries, keys, _, *rest: backend.attend_latent(queries, keys[:, 0], *rest, SCALE))
        return super().run(backend, dtype, chunk, attend)
