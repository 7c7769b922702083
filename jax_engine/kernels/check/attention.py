"""The trial of attention. Only a back end knows its pool's layout, so the context is written by earlier steps."""

from functools import partial

import jax
import numpy as np

from jax_engine.kernels.check.shapes import AttentionShape, Shapes
from jax_engine.kernels.check.trial import SMALL_STEP, Trial, activations, judge_matrix, step_sizes, unit_noise
from jax_engine.kernels.interface import Backend, Batch, HeadNorms

_CONTEXT = 4500  # in tokens; long enough to cross several split-KV boundaries and the usual sliding windows
_MAX_CHUNKS = 8
_SCORE_SPREAD = 2  # The scores' standard deviation. With flat scores, all queries would get nearly the same output.


def _schedule(size: int) -> list[tuple[int, list[int]]]:
    """Lists each step's size, and how many tokens each of four sequences has in it. The fourth is padding."""
    chunk = size - 3
    long_prompt = [(size, [chunk, 1, 1, 0])] * min(-(-_CONTEXT // chunk), _MAX_CHUNKS)
    return [*long_prompt, (size, [1, chunk // 2, 2, 0]), (SMALL_STEP, [1, 1, 1, 0])]


def attention_trial(shape: AttentionShape, shapes: Shapes) -> Trial:
    random = np.random.default_rng(0)
    head_size = shape.head_size
    schedule = _schedule(step_sizes(shapes, 2 * shape.heads * head_size)[-1])
    page_counts = -(-np.sum([counts for _, counts in schedule], axis=0) // shapes.page_size)
    owned = np.arange(page_counts.max()) < page_counts[:, None]
    page_table = np.zeros(owned.shape, np.int32)
    page_table[owned] = 1 + random.permutation(owned.sum())

    steps = []
    lengths = np.zeros(len(page_table), int)
    for size, counts in schedule:
        positions = np.concatenate([length + np.arange(count) for length, count in zip(lengths, counts, strict=True)])
        lengths += counts
        positions = np.pad(positions, (0, size - len(positions))).astype(np.int32)
        starts = np.cumsum([0, *counts]).astype(np.int32)
        queries = unit_noise(random, size, shape.heads, head_size) * (_SCORE_SPREAD / shape.scale / head_size**0.5)
        keys, values = unit_noise(random, 2, size, shape.kv_heads, head_size)
        angles = 2 * unit_noise(random, size, head_size // 2)
        rotation = np.stack([np.cos(angles), np.sin(angles)], axis=1)
        steps.append(((queries, keys, values), rotation, Batch(positions, starts, page_table)))  # type: ignore[arg-type]

    # The QK norm removes the queries' scale, so these gains restore the scores' spread.
    gains = (1 + unit_noise(random, 2, head_size) / 8) * (_SCORE_SPREAD / shape.scale / head_size**0.5) ** 0.5
    norms = HeadNorms(gains[0], gains[1], shapes.norm) if shape.has_norms else None

    def run(backend: Backend) -> np.ndarray:
        attend = jax.jit(partial(backend.norm_and_attend, scale=shape.scale, window=shape.window), donate_argnums=5)
        pages = 1 + int(owned.sum())
        pool_shape = backend.pool_shape(pages, shape.kv_heads, shapes.page_size, head_size, shapes.dtype)
        pool = jax.jit(partial(backend.new_pool, pool_shape))()
        outputs = []
        for heads, rotation, batch in steps:
            inputs = (activations(backend, shapes, part) for part in heads)
            attended, pool = attend(norms, *inputs, rotation, pool, batch)
            outputs.append(np.asarray(attended)[: batch.starts[-1]].reshape(-1, shape.heads * head_size))
        return np.vstack(outputs)

    return Trial(str(shape), run, judge_matrix)
