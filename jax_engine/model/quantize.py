"""Quantises a matrix as it loads: symmetric codes, with a bfloat16 scale for every 32 weights, found by search."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, UInt8

from jax_engine.kernels.quantized import GROUP_MULTIPLE, Quantized

_GROUP = GROUP_MULTIPLE
_GROUPS_AT_ONCE = 2**13  # One shape for every matrix, small enough to stay in cache.
# Where a group's largest weight may land, in codes. Plain rounding puts it on the last one.
_REACHES = {4: np.linspace(6.8, 8.8, 11), 8: np.linspace(121, 128, 8)}


@partial(jax.jit, static_argnames="bits")
def _search(
    groups: Float[Array, "groups size"], bits: int
) -> tuple[UInt8[Array, "groups bytes"], Float[Array, " groups"]]:
    middle = 2 ** (bits - 1)
    # With the groups along the last axis, a sum over a group is a few whole-vector additions.
    rows = list(jax.lax.optimization_barrier(groups.T.astype(jnp.float32)))
    highest, lowest = (jnp.stack(rows).max(0), jnp.stack(rows).min(0))
    peak = jnp.where(highest > -lowest, highest, lowest)

    def codes_of(row: Array, scale: Array) -> Array:
        return jnp.clip(jnp.round(row * jnp.where(scale == 0, 0, 1 / scale)), -middle, middle - 1)

    # There is one more code below zero than above, so the scale's sign sends the largest weight that way.
    candidates = jax.lax.reduce_precision(-peak / _REACHES[bits][:, None].astype(np.float32), 8, 7)
    errors = sum(jnp.square(row - codes_of(row, candidates) * candidates) for row in rows)
    scales = jnp.take_along_axis(candidates, jnp.argmin(errors, axis=0)[None], axis=0)[0]
    scales = jnp.where(jnp.isfinite(errors[0]), scales, jnp.nan)  # A broken weight must still fail the request.
    codes = (codes_of(groups.astype(jnp.float32), scales[:, None]) + middle).astype(jnp.uint8)
    return codes[:, 0::2] | codes[:, 1::2] << 4 if bits == 4 else codes, scales.astype(jnp.bfloat16)


def quantize(weight: np.ndarray, bits: int) -> Quantized:
    """`weight` is [..., outputs, inputs]. Inputs that do not fill the last group are padded with zeros."""
    *outer, inputs = weight.shape
    if inputs % _GROUP:
        weight = np.pad(weight, [(0, 0)] * len(outer) + [(0, -inputs % _GROUP)])
    groups = weight.reshape(-1, _GROUP)
    codes, scales = np.empty((len(groups), _GROUP * bits // 8), np.uint8), np.empty(len(groups), jnp.bfloat16)

    def fill(first: int) -> None:
        part = slice(first, first + _GROUPS_AT_ONCE)
        count = len(groups[part])
        found = _search(np.pad(groups[part], [(0, _GROUPS_AT_ONCE - count), (0, 0)]), bits)
        codes[part], scales[part] = (np.asarray(array)[:count] for array in found)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(fill, range(0, len(groups), _GROUPS_AT_ONCE)))
    return Quantized(codes.reshape(*outer, -1), scales.reshape(*outer, -1), None, None, bits, _GROUP, inputs)
