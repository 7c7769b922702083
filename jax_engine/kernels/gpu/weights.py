"""Reads a block of one expert's matrix into registers. Quantised weights come out rounded to bfloat16."""

import math

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int, UInt8

from jax_engine.kernels.gpu.launch import Ref, load
from jax_engine.kernels.quantized import Quantized


def _offset_codes(stored: UInt8[Array, "outputs bytes"], bits: int) -> tuple[Float[Array, "outputs depth"], int]:
    """Each code plus an offset, and that offset: the float whose last bit is worth 1, so a code fits in its low bits.

    A conversion instruction would run at a quarter of the rate or less, which is slower than the codes arrive.
    """
    words = stored.astype(jnp.uint32)
    if bits == 8:
        return lax.bitcast_convert_type(words | 0x4B000000, jnp.float32), 2**23
    # The product moves the high code to bit 16. The halves then stay in one register, as the tensor cores take them.
    pairs = (words * 0x1001) & 0x000F000F | 0x43004300
    halves = jnp.stack([pairs.astype(jnp.uint16), (pairs >> 16).astype(jnp.uint16)], axis=-1)
    return lax.bitcast_convert_type(halves.reshape(len(stored), -1), jnp.bfloat16), 2**7


def read_block(
    weights: Ref, expert: Int[Array, ""], outputs: Int[Array, " outputs"], step: Int[Array, ""], depth: int
) -> Float[Array, "outputs depth"]:
    """The columns from step * depth on. Those past the matrix's end are zero."""

    def read(array: Ref, places: Int[Array, " places"]) -> Array:
        return load(array, (expert, outputs[:, None], places[None]), places[None] < array.shape[-1])

    def places(count: int) -> Int[Array, " places"]:
        return step * count + jnp.arange(count)

    if not isinstance(weights, Quantized):
        return read(weights, places(depth))
    codes, offset = _offset_codes(read(weights.codes, places(depth * weights.bits // 8)), weights.bits)
    run = math.gcd(weights.group, depth)  # No run of this many columns crosses the edge of a group or of a block.
    groups = lax.div(places(depth // run), weights.group // run)

    def by_column(by_run: Float[Array, "outputs runs"]) -> Float[Array, "outputs depth"]:
        return jnp.broadcast_to(by_run.astype(codes.dtype)[..., None], (*by_run.shape, run)).reshape(codes.shape)

    if weights.zeros is None:
        centred = codes - (offset + 2 ** (weights.bits - 1))
    else:
        centred = codes - by_column(offset + read(weights.zeros, groups).astype(jnp.float32))
    return (centred * by_column(read(weights.scales, groups))).astype(jnp.bfloat16)
