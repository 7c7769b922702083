"""A KV pool with 8 bits for each value, and the definition of its rounding.

FP8 clamps each value to the type's range, and has no scales here: a checkpoint's are applied around the kernels. int8
gives each token's key and value of each head a scale, so a code depends on no other token.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike
from jaxtyping import Float, Int8, UInt16

LARGEST_INT8 = 127


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class QuantizedPool:
    """One layer's pool, or its shapes, in a back end's layout. The first axis of each array is the page.

    The arrays have integer types, because XLA on a CPU copies a whole array of narrow floats to scatter into it.
    """

    codes: Any  # int8, which holds the bits of `dtype`
    scales: Any  # for int8, the bits of a bfloat16 in a uint16; None for FP8
    dtype: jnp.dtype = field(metadata={"static": True})  # float8_e4m3fn, float8_e5m2 or int8

    @classmethod
    def of_shapes(cls, codes: Sequence[int], scales: Sequence[int], dtype: DTypeLike) -> "QuantizedPool":
        scales_shape = jax.ShapeDtypeStruct(scales, jnp.uint16) if dtype == jnp.int8 else None
        return cls(jax.ShapeDtypeStruct(codes, jnp.int8), scales_shape, jnp.dtype(dtype))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.codes.shape)


Pool = Array | QuantizedPool
PoolShape = jax.ShapeDtypeStruct | QuantizedPool


def is_quantized(dtype: DTypeLike) -> bool:
    return jnp.dtype(dtype).itemsize == 1


def encode(
    heads: Float[Array, "*heads size"], dtype: jnp.dtype
) -> tuple[Int8[Array, "*heads size"], UInt16[Array, "*heads"] | None]:
    """Returns the codes and the scales. What is not finite decodes as NaN, so that clamping hides no fault."""
    heads = jnp.where(jnp.isfinite(heads), heads.astype(jnp.float32), jnp.nan)
    if dtype != jnp.int8:
        largest = float(jnp.finfo(dtype).max)
        return lax.bitcast_convert_type(jnp.clip(heads, -largest, largest).astype(dtype), jnp.int8), None
    peaks = jnp.where(jnp.isnan(heads).any(-1), jnp.nan, jnp.abs(heads).max(-1))
    # Rounding a scale lowers it by less than 1 in 256, so the largest code still rounds to LARGEST_INT8.
    scales = lax.bitcast_convert_type((peaks * (1 / LARGEST_INT8)).astype(jnp.bfloat16), jnp.uint16)
    divisors = _widened(scales)
    return jnp.rint(heads / jnp.where(divisors > 0, divisors, 1)).astype(jnp.int8), scales


def decode(
    codes: Int8[Array, "*heads size"], scales: UInt16[Array, "*heads"] | None, dtype: jnp.dtype
) -> Float[Array, "*heads size"]:
    values = lax.bitcast_convert_type(codes, dtype).astype(jnp.float32)
    return values if scales is None else values * _widened(scales)


def _widened(scales: UInt16[Array, "*heads"]) -> Float[Array, "*heads 1"]:
    """It shifts the bits, since XLA may drop a cast to bfloat16 and back."""
    return lax.bitcast_convert_type(scales.astype(jnp.uint32) << 16, jnp.float32)[..., None]
