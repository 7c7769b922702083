"""Chooses each group's scale by trying several, and rounds the weights to it."""

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, UInt8

from jax_engine.kernels.quantized import GROUP_MULTIPLE, pack_codes


def quantize(
    weights: Float[Array, "rows columns"],
    importance: Float[Array, " columns"],
    peak_codes: Float[Array, " candidates"],
    bits: int,
) -> tuple[UInt8[Array, "rows bytes"], Float[Array, "rows groups"]]:
    middle = 2 ** (bits - 1)
    groups = weights.astype(jnp.float32).reshape(len(weights), -1, GROUP_MULTIPLE)
    highest, lowest = groups.max(-1), groups.min(-1)
    # There is one more code below zero than above, so the scale's sign is chosen to make the largest weight negative.
    largest = jnp.where(highest > -lowest, highest, lowest)
    candidates = lax.reduce_precision(-largest / peak_codes[:, None, None], 8, 7)  # to bfloat16's precision

    def codes_under(scales: Array) -> Array:
        return jnp.clip(jnp.round(groups * jnp.where(scales == 0, 0, 1 / scales)[..., None]), -middle, middle - 1)

    def error_under(scales: Array) -> Array:
        errors = jnp.square(codes_under(scales) * scales[..., None] - groups)
        return (errors * importance.reshape(-1, GROUP_MULTIPLE)).sum(-1)

    best = lax.map(error_under, candidates).argmin(0)
    scales = jnp.take_along_axis(candidates, best[None], axis=0)[0]
    codes = (codes_under(scales) + middle).astype(jnp.uint8).reshape(weights.shape)
    return pack_codes(codes, bits), jnp.where(jnp.isfinite(groups).all(-1), scales, jnp.nan)
