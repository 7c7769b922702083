"""The type that the KV cache stores, and the scaling that an FP8 cache takes from a checkpoint.

The scaling is elementwise JAX around the kernels. So every back end has it, and the layers still share their kernels.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import jax.numpy as jnp
from jax import Array

from jax_engine.core.config import EIGHT_BIT_CACHES, EngineConfig
from jax_engine.kernels.interface import HeadNorms
from jax_engine.model.architecture import Architecture
from jax_engine.weights.kv_scales import KvScales, by_layer


@dataclass(frozen=True)
class CacheFormat:
    """How attention's keys and values are stored. Recurrent states are always float32."""

    dtype: jnp.dtype
    scales: Mapping[int, KvScales] = field(default_factory=dict)  # by the layer that writes the pool

    @classmethod
    def of(
        cls, config: EngineConfig, model_dtype: str, architecture: Architecture, kv_scales: Mapping[str, object]
    ) -> "CacheFormat":
        name = config.kv_cache_dtype
        if name in ("auto", model_dtype):
            return cls(jnp.dtype(model_dtype))
        if name not in EIGHT_BIT_CACHES:
            raise ValueError(
                f"kv_cache_dtype {name} is not supported for a model that runs in {model_dtype}; set dtype to the same"
            )
        return cls(jnp.dtype(EIGHT_BIT_CACHES[name]), {} if name == "int8" else by_layer(kv_scales, architecture))

    def describe(self) -> str:
        """For the start-up log."""
        if not self.dtype.name.startswith("float8"):
            return self.dtype.name
        scales = f"the checkpoint's scales for {len(self.scales)} layers" if self.scales else "scales of 1"
        return f"{self.dtype.name} with {scales}"


def scaled(array: Array, factor: float) -> Array:
    return array if factor == 1 else (array.astype(jnp.float32) * factor).astype(array.dtype)


def with_scaled_keys(
    norms: HeadNorms | None, queries: Array, keys: Array | None, scale: float
) -> tuple[HeadNorms | None, Array, Array | None]:
    """Divides the keys by `scale`, and multiplies the queries so that the scores stay the same.

    A QK norm would undo that, so its gains are scaled instead.
    """
    if norms is None or scale == 1:
        return norms, scaled(queries, scale), None if keys is None else scaled(keys, 1 / scale)
    offset = norms.kind.weight_offset
    key_gains = None if norms.key is None else (norms.key + offset) * (1 / scale)
    return HeadNorms((norms.query + offset) * scale, key_gains, replace(norms.kind, weight_offset=0)), queries, keys
