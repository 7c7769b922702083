"""Normalises and rotates the queries and keys, and writes the keys and values into the pool, with one block a token.

XLA takes several fusions and a scatter for this, and runs them on padding too.
"""

import math
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Float

from jax_engine.kernels.gpu.attention.chain import launch_in_chain
from jax_engine.kernels.gpu.attention.layouts import broadcast_rows, full, load, spread_layout
from jax_engine.kernels.gpu.attention.plan import ROWS, HeadShape
from jax_engine.kernels.gpu.card import Card
from jax_engine.kernels.gpu.launch import Ref
from jax_engine.kernels.gpu.registers import store
from jax_engine.kernels.interface import Batch, HeadNorms, Normalization
from jax_engine.kernels.xla.attention import slots


def _halves(ref: Ref, size: int) -> list[Ref]:
    """RoPE pairs each element of a head's first half with one of its second half."""
    return [ref.at[..., pl.ds(start, size // 2)] for start in (0, size // 2)]


def _broadcast_to_heads(ref: Ref, like: Array) -> Array:
    """Loads a vector and repeats it for each head."""
    layout = spread_layout(like.shape)
    last_axis = like.ndim - 1
    vector = load(ref, layout.reduce(tuple(range(last_axis)))).astype(jnp.float32)
    return plgpu.layout_cast(lax.broadcast_in_dim(vector, like.shape, (last_axis,)), layout)


def _normalize(halves: list[Array], weight: Ref, kind: Normalization) -> list[Array]:
    low, high = halves
    size = weight.shape[0]
    layout = spread_layout(low.shape)
    if kind.centred:
        mean = broadcast_rows((low + high).sum(-1) / size, low, layout)
        low, high = low - mean, high - mean
    factor = broadcast_rows(lax.rsqrt((low * low + high * high).sum(-1) / size + kind.epsilon), low, layout)
    gains = [_broadcast_to_heads(half, low) + kind.weight_offset for half in _halves(weight, size)]
    return [half * factor * gain for half, gain in zip((low, high), gains, strict=True)]


def _rotate(halves: list[Array], rotation: Ref) -> list[Array]:
    low, high = halves
    cosine, sine = (_broadcast_to_heads(rotation.at[index], low) for index in range(2))
    return [low * cosine - high * sine, high * cosine + low * sine]


def _store_heads(target: Ref, halves: list[Array]) -> None:
    size = 2 * halves[0].shape[-1]
    for half_target, half in zip(_halves(target, size), halves, strict=True):
        store(half_target, half.astype(target.dtype))
    if size < target.shape[-1]:
        padding = target.at[..., size:]
        store(padding, full(padding.shape, 0, spread_layout(padding.shape), target.dtype))


def _write_token(
    live: Ref,
    pages: Ref,
    offsets: Ref,
    projected: Ref,
    rotation: Ref,
    norms: HeadNorms | None,
    pool: Ref,
    rotated: Ref,
    *,
    heads: HeadShape,
    scale: float,
) -> None:
    token = lax.axis_index("token")

    def read(first_head: int, *counts: int) -> list[Array]:
        chosen = projected.at[token, pl.ds(first_head, math.prod(counts))].reshape(*counts, heads.size)
        return [load(half).astype(jnp.float32) for half in _halves(chosen, heads.size)]

    @pl.when(token < live[0])
    def _() -> None:
        # Every load comes before the first store, so that they are all in flight together.
        page = pages[token]
        offset = offsets[token]
        queries = read(0, heads.groups, heads.group)
        keys = read(heads.count, heads.kv_count)
        values = read(heads.count + heads.kv_count, heads.kv_count)
        if norms is not None:
            queries = _normalize(queries, norms.query, norms.kind)
            keys = _normalize(keys, norms.key, norms.kind)
        queries = [half * scale for half in _rotate(queries, rotation.at[token])]
        keys = _rotate(keys, rotation.at[token])
        _store_heads(rotated.at[:, pl.ds(token * heads.group, heads.group)], queries)
        _store_heads(pool.at[page, :, 0, offset], keys)
        _store_heads(pool.at[page, :, 1, offset], values)


def write(
    card: Card,
    heads: HeadShape,
    projected: Float[Array, "tokens all_heads head_size"],
    rotation: Float[Array, "tokens 2 half"],
    norms: HeadNorms | None,
    pool: Array,
    batch: Batch,
    scale: float,
) -> tuple[Float[Array, "groups rows width"], Array]:
    """`projected` has each token's query, key and value heads in that order. Returns the scaled queries and the pool.

    The queries end with rows that are never written, so that a tile at the end of the batch stays in range.
    """
    tokens = len(projected)
    rotated = jax.ShapeDtypeStruct((heads.groups, tokens * heads.group + 2 * ROWS, heads.width), pool.dtype)
    kernel = partial(_write_token, heads=heads, scale=scale)
    pool_ref = jax.new_ref(pool)
    # The kernel only stores to global memory that it never reads, which needs no barrier.
    queries = launch_in_chain(
        kernel, card, name="write_kv", grid={"token": tokens}, outputs=rotated, unsafe_no_auto_barriers=True
    )(batch.starts[-1:], *slots(batch, pool.shape[3]), projected, rotation, norms, pool_ref)
    return queries, jax.freeze(pool_ref)
