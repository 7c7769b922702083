"""Random activations and weights, made on the device, where 60 GB of them take a second."""

import math
import zlib
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jax_engine.kernels.quantized import Quantized
from jax_engine.model.layers import Linear, Norm
from jax_engine.weights.loading import Convert, Reader

SCORE_SPREAD = 2.5  # With flat attention, every query would get nearly the same answer.
_BYTE_SPREAD = 74  # of random int8
_CODE_SPREADS = {"fp8": 0.6, "fp4": 6.0, "iq4": 68.0}  # of the values of random codes


def _mixed(bits: Array) -> Array:
    for multiplier in (0x7FEB352D, 0x846CA68B):
        bits = (bits ^ (bits >> 16)) * np.uint32(multiplier)
    return bits ^ (bits >> 16)


@partial(jax.jit, static_argnums=(0, 1))
def _draw(shape: tuple[int, ...], dtype: DTypeLike, seed: Array, mean: Array, spread: Array) -> Array:
    """Hashes each element's index, since JAX's random generator takes far longer to compile."""
    bits = _mixed(_mixed(jnp.arange(math.prod(shape), dtype=jnp.uint32)) + seed).reshape(shape)
    if jnp.issubdtype(dtype, jnp.integer):
        return bits.astype(dtype)
    return (mean + spread * math.sqrt(2) * jax.lax.erf_inv(((bits >> 9) + 0.5) / 2**22 - 1)).astype(dtype)


def noise(name: str, *shape: int, dtype: DTypeLike = jnp.bfloat16, mean: float = 0, spread: Any = 1) -> Array:
    """Returns normally distributed values, or random bits for an integer type. The name is the seed."""
    return _draw(shape, jnp.dtype(dtype), np.uint32(zlib.crc32(name.encode())), np.float32(mean), np.float32(spread))


def activations(name: str, live: int, *shape: int, **options: Any) -> Array:
    """The rows from `live` on are padding, and hold NaN."""
    return _padded(noise(name, *shape, **options), live)


@jax.jit
def _padded(array: Array, live: int) -> Array:
    return jnp.where(jax.lax.broadcasted_iota(jnp.int32, array.shape, 0) < live, array, jnp.nan)


def matrix(name: str, outer: tuple[int, ...], like: Any, spread: float) -> Array | Quantized:
    """Returns weights with the encoding and the inputs of `like`. `outer` is (outputs,) or (experts, outputs)."""
    if not isinstance(like, Quantized):
        return noise(name, *outer, like.shape[-1], dtype=like.dtype, spread=spread)

    def drawn(field: str, **options: Any) -> Array:
        array = getattr(like, field)
        return noise(f"{name} {field}", *outer, array.shape[-1], **{"dtype": array.dtype} | options)

    def by_group(field: str, spread: float) -> dict[str, Array]:
        """The field, and the coarse one over it if there is one."""
        if getattr(like, coarse := f"coarse_{field}") is not None:
            return {field: drawn(field, spread=_BYTE_SPREAD), coarse: drawn(coarse, spread=spread / _BYTE_SPREAD)}
        if like.scales.dtype == jnp.float8_e8m0fnu:  # It has no sign.
            return {field: drawn(field, mean=spread, spread=spread / 8)}
        return {field: drawn(field, spread=spread)}

    codes = drawn("codes", dtype=jnp.uint8)
    arrays: dict[str, Any] = {"codes": codes & 0xBF if like.encoding == "fp8" else codes}  # Below 2, FP8 has no NaN.
    arrays |= by_group("scales", spread / _CODE_SPREADS.get(like.encoding, 2**like.bits / math.sqrt(12)))
    if like.offsets is not None:
        arrays |= by_group("offsets", spread)
    if like.zeros is not None:
        arrays["zeros"] = drawn("zeros", dtype=jnp.uint8) >> (8 - like.bits)
    return replace(like, **arrays)


@dataclass(frozen=True)
class DeviceCheckpoint:
    """It stands in for `DummyCheckpoint`, which copies every weight on the host.

    `DummyCheckpoint` also has small embeddings and flat attention, so all of a prompt's tokens reach nearly the same
    hidden state and choose the same experts. Here the embeddings weigh about as much as all the layers' updates.
    """

    layers: int

    def claim(self, path: str, module: Linear | Norm) -> tuple[Reader, Reader]:
        def weight(place: int, shape: tuple[int, ...], convert: Convert) -> Any:
            name = f"{path} {place}"
            if isinstance(module, Norm):
                gain = SCORE_SPREAD if path.endswith("query_norm") else 1
                gains = np.random.default_rng(zlib.crc32(name.encode())).normal(gain, 0.1, shape)
                return convert(gains - module.kind.weight_offset)
            *outer, inputs = shape
            spread = 1 if path == "embedding" else self._gain(path, place) / math.sqrt(inputs)
            return matrix(name, tuple(outer), convert(np.ones((1, inputs), np.float32)), spread)

        def weights(convert: Convert) -> list[Any]:
            return [weight(place, stored.shape, convert) for place, stored in enumerate(module.weights)]

        return weights, lambda convert: [convert(np.zeros(bias.shape)) for bias in module.biases]

    def finish(self) -> None:
        """There is nothing to check, since no tensor can be left over."""

    def _gain(self, path: str, place: int) -> float:
        if path.endswith((".output", ".down")):
            return self.layers**-0.5
        return SCORE_SPREAD if path.endswith("query_key_value") and place == 0 else 1
