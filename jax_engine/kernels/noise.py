"""The sampler's randomness: a pure function of (seed, choice, position, token id), the same in every back end."""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int, UInt32

from jax_engine.kernels.interface import SamplingOptions


def _fold(bits: UInt32[Array, "*shape"]) -> UInt32[Array, "*shape"]:
    """An xor-shift, which is its own inverse and distributes over xor."""
    return bits ^ (bits >> 16)


def _scramble(bits: UInt32[Array, "*shape"]) -> UInt32[Array, "*shape"]:
    bits = bits * jnp.uint32(0x85EBCA6B)
    return (bits ^ (bits >> 13)) * jnp.uint32(0xC2B2AE35)


def _mix(bits: UInt32[Array, "*shape"]) -> UInt32[Array, "*shape"]:
    """MurmurHash3's finaliser, a bijection in which each input bit flips half of the output bits."""
    return _fold(_scramble(_fold(bits)))


def _key(options: SamplingOptions, start: int) -> UInt32[Array, " rows"]:
    key = jnp.uint32(start)
    for part in (options.seed_low, options.seed_high, options.choice, options.position):
        key = _mix(key + part.astype(jnp.uint32))
    return key


def row_keys(options: SamplingOptions) -> tuple[UInt32[Array, " rows"], UInt32[Array, " rows"]]:
    return _key(options, 0x9E3779B9), _key(options, 0x7F4A7C15)


def token_bits(
    ids: Int[Array, "*#shape"], first_key: UInt32[Array, "*#shape"], second_key: UInt32[Array, "*#shape"]
) -> UInt32[Array, "*shape"]:
    """Computes mix(mix(id + first_key) ^ second_key), leaving out the two folds in the middle, which cancel."""
    return _fold(_scramble(_scramble(_fold(ids.astype(jnp.uint32) + first_key)) ^ _fold(second_key)))


def noise_bits(options: SamplingOptions, vocabulary: int) -> UInt32[Array, "rows vocabulary"]:
    return token_bits(jnp.arange(vocabulary), *(key[:, None] for key in row_keys(options)))


def _uniform(bits: UInt32[Array, "*shape"]) -> Float[Array, "*shape"]:
    # With more than 23 bits the result could round to 1. The noise would be infinite, and a masked token could win.
    return ((bits >> 9).astype(jnp.float32) + 0.5) * 2.0**-23


def gumbel(bits: UInt32[Array, "*shape"]) -> Float[Array, "*shape"]:
    return -jnp.log(-jnp.log(_uniform(bits)))


def quick_gumbel(bits: UInt32[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Equals `gumbel` to within 1e-5, even with a GPU's approximate one-instruction logarithm.

    Near 1 that logarithm has an absolute error of about 2**-22, however small the result is. The tokens with the most
    noise lie exactly there, so a series replaces the inner logarithm in that range.
    """
    uniform = _uniform(bits)
    gap = 1 - uniform
    series = gap * (1 + gap * (1 / 2 + gap * (1 / 3 + gap * (1 / 4))))
    return -jnp.log(jnp.where(gap < 1 / 16, series, -jnp.log(uniform)))
