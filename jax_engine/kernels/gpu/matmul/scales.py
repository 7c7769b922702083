"""Loads a segment's scales, zero points and offsets, of any stored type, as bfloat16."""

from collections.abc import Mapping
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_engine.kernels.gpu.launch import Ref
from jax_engine.kernels.gpu.matmul import pairs


class Groups(NamedTuple):
    """The values of a segment's groups, as `pairs.load_by_output` lays them out. Coarse ones are multiplied in."""

    scales: Array | None
    zeros: Array | None
    offsets: Array | None


def stored_dtype(dtype: jnp.dtype) -> jnp.dtype:
    """The type in which the kernel sees an array. Only newer cards can convert 8-bit floats, so it takes their bits."""
    return jnp.dtype(jnp.uint8) if dtype in (jnp.float8_e4m3fn, jnp.float8_e8m0fnu) else dtype


def _from_bits(stored: Array, dtype: jnp.dtype) -> Array:
    """Converts the bits of 8-bit floats to bfloat16."""
    words = stored.astype(jnp.uint16)
    if words.shape[1] == 1:  # They are converted in pairs.
        words = pairs.repeat_columns(words, 2)
    layout = pairs.by_output(words.shape[1])
    if dtype == jnp.float8_e8m0fnu:  # It is a bfloat16's exponent. Its least value becomes zero, and NaN infinity.
        return lax.bitcast_convert_type(pairs.join_fields([pairs.Field(words, -7, 0x7F80)], layout), jnp.bfloat16)
    magnitude_and_sign = [pairs.Field(words, -4, 0x07F0), pairs.Field(words, -8, 0x8000)]
    growth, zero = (pairs.full(words.shape, np.asarray(value, jnp.bfloat16), layout) for value in (2.0**120, 0))
    return pairs.multiply_add(magnitude_and_sign, growth, zero, layout)


def _load(source: Ref, dtype: jnp.dtype) -> Array:
    """Returns the exact values, in bfloat16 or float32."""
    values = pairs.load_by_output(source)
    if values.dtype != dtype:
        return _from_bits(values, dtype)
    if jnp.issubdtype(dtype, jnp.integer):
        values = values.astype(jnp.int32)
    return values if dtype == jnp.bfloat16 else values.astype(jnp.float32)


def load(sources: Mapping[str, tuple[Ref, jnp.dtype]]) -> Groups:
    """`sources` has the shared memory and the true type of each array, under its name in `Quantized`."""

    def rounded(name: str) -> Array | None:
        if name not in sources:
            return None
        values = _load(*sources[name])
        if coarse := sources.get(f"coarse_{name}"):
            factors = pairs.repeat_columns(_load(*coarse).astype(jnp.float32), values.shape[1])
            values = values.astype(jnp.float32) * factors
        return values.astype(jnp.bfloat16)

    return Groups(*map(rounded, Groups._fields))
