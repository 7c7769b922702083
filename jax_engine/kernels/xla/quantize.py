"""Chooses each group's scale by trying several, and rounds the weights to it."""

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, UInt8

from jax_engine.kernels.quantized import GROUP_MULTIPLE


def quantize(
    weights: Float[Array, "rows columns"],
    peak_codes: Float[Array, " candidates"],
    bits: int,
) -> tuple[UInt8[Array, "rows bytes"], Float[Array, "rows groups"]]:
    middle = 2 ** (bits - 1)
    groups = weights.reshape(len(weights), -1, GROUP_MULTIPLE)
    highest, lowest = groups.max(-1), groups.min(-1)
    # There is one more code below zero than above, so the scale's sign is chosen to make the largest weight negative.
    largest = jnp.where(highest > -lowest, highest, lowest)
    candidates = lax.reduce_precision(-largest / peak_codes[:, None, None], 8, 7)  # to bfloat16's precision

    def codes_under(scales: Array) -> Array:
        return jnp.clip(jnp.round(groups * jnp.where(scales == 0, 0, 1 / scales)[..., None]), -middle, middle - 1)

    def error_under(scales: Array) -> Array:
        return jnp.square(codes_under(scales) * scales[..., None] - groups).sum(-1)

    best = lax.map(error_under, candidates).argmin(0)
    scales = jnp.take_along_axis(candidates, best[None], axis=0)[0]
    codes = (codes_under(scales) + middle).astype(jnp.uint8).reshape(weights.shape)
    packed = codes[:, 0::2] | codes[:, 1::2] << 4 if bits == 4 else codes
    return packed, jnp.where(jnp.isfinite(groups).all(-1), scales, jnp.nan)
