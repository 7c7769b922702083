"""DeepSeek's multi-head latent attention, whose cache holds one small key for all the heads.

A checkpoint has matrices that expand a token's latent into each head's key and value. They are absorbed here: the
keys' matrix multiplies the query, and the values' matrix multiplies the weighted sum of latents. Prompts take the same
path as decoding does, so that a token's bits do not depend on its chunk.
"""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Float

from jax_engine.kernels.check.shapes import LatentAttentionShape
from jax_engine.kernels.interface import Normalization
from jax_engine.model.layers import Linear, Norm
from jax_engine.model.mixers.interface import CacheGroupName, MixerKind, PoolLayout
from jax_engine.model.operations import Hidden, Operations, Residual
from jax_engine.model.rope import Rope


@dataclass(frozen=True)
class LatentAttentionKind(MixerKind):
    """The sizes and options of one latent attention layer."""

    name = "latent_attention"

    heads: int
    query_rank: int  # If not 0, the queries are made from a normed latent of this size.
    latent_size: int  # of the latent that keys and values are made from
    unrotated_size: int  # A head's query has this many features, followed by those that RoPE turns.
    value_size: int
    scale: float
    rope: Rope
    pairs_neighbours: bool  # RoPE turns each even feature with the next one, rather than one half with the other.
    epsilon: float  # of the latents' norms
    bias: bool = False  # on the input and output projections

    @property
    def query_size(self) -> int:
        return self.unrotated_size + self.rope.size

    @property
    def cached_size(self) -> int:
        """The features that the cache holds for a token: one rotated key, and the latent."""
        return self.rope.size + self.latent_size

    @property
    def input_widths(self) -> list[int]:
        return [self.query_rank or self.heads * self.query_size, self.cached_size]

    def module(self, width: int, norm: Normalization, dtype: DTypeLike) -> "LatentAttention":
        return LatentAttention(self, width, dtype)

    def is_divisible_by(self, devices: int) -> bool:
        return self.heads % devices == 0

    @property
    def cache_group(self) -> CacheGroupName:
        return "full"

    def pool_shapes(self, layout: PoolLayout) -> Any:
        """Every head reads the whole latent, so every device keeps a copy of it."""
        if layout.dtype == jnp.int8:  # A token's one scale would be set by the rotated features, which are not normed.
            raise ValueError("kv_cache_dtype int8 is not supported for a model with latent attention; use fp8")
        return layout.backend.latent_pool_shape(layout.entries, layout.page_size, self.cached_size, layout.dtype)

    def kernel_shapes(self, devices: int, max_length: int) -> tuple[object, ...]:
        return (LatentAttentionShape(self.heads // devices, self.rope.size, self.latent_size, self.scale),)

    @property
    def widest_product(self) -> int:
        # The absorbed queries count twice, since they are copied to join their rotated features.
        return max(sum(self.input_widths), self.heads * max(self.query_size, self.value_size, 2 * self.cached_size))

    @property
    def ropes(self) -> tuple[Rope, ...]:
        return (self.rope,)


class LatentAttention(nnx.Module):
    """`key_up` and `value_up` are stacks with a matrix for each head, and those of `key_up` are transposed."""

    def __init__(self, kind: LatentAttentionKind, width: int, dtype: DTypeLike) -> None:
        norm = Normalization(kind.epsilon)
        self.kind = kind
        # A latent counts as a single head, so that every device gets the whole of its matrix.
        head_sizes = [kind.query_rank or kind.query_size, kind.cached_size]
        self.input = Linear(width, kind.input_widths, "outputs", dtype, bias=kind.bias, head_sizes=head_sizes)
        self.query_norm = Norm(kind.query_rank, norm) if kind.query_rank else None
        self.query_up = (
            Linear(kind.query_rank, [kind.heads * kind.query_size], "outputs", dtype) if kind.query_rank else None
        )
        self.latent_norm = Norm(kind.latent_size, norm)
        self.key_up = Linear(kind.unrotated_size, [kind.latent_size], "experts", dtype, experts=kind.heads)
        self.value_up = Linear(kind.latent_size, [kind.value_size], "experts", dtype, experts=kind.heads)
        self.output = Linear(kind.heads * kind.value_size, [width], "inputs", dtype, bias=kind.bias)

    def __call__(self, hidden: Hidden, update: Hidden | None, norm: Norm, layer: int, ops: Operations) -> Residual:
        kind = self.kind
        token_axes = hidden.shape[:-1]
        (queries, keys), hidden = ops.norm_and_linear(hidden, update, norm, self.input)
        if self.query_norm is not None:
            (queries,), _ = ops.norm_and_linear(queries, None, self.query_norm, self.query_up)

        unrotated, rotary_queries = jnp.split(
            queries.reshape(*token_axes, -1, kind.query_size), [kind.unrotated_size], axis=-1
        )
        queries = self._joined(rotary_queries, ops.linear_by_head(unrotated, self.key_up))
        latents, rotary_keys = jnp.split(keys, [kind.latent_size], axis=-1)
        keys = self._joined(rotary_keys, ops.norm(latents, None, self.latent_norm)[0])

        attended = ops.attend_latent(queries, keys, rope=kind.rope, scale=kind.scale, layer=layer)
        values = ops.linear_by_head(attended, self.value_up)
        return hidden, ops.linear(values.reshape(*token_axes, -1), self.output)[0]

    def _joined(self, rotary: Float[Array, "*rows rotated"], latent: Float[Array, "*rows latent"]) -> Array:
        """A query or a key as `attend_latent` takes it. That pairs halves, so neighbours are moved apart."""
        parts = [rotary[..., 0::2], rotary[..., 1::2]] if self.kind.pairs_neighbours else [rotary]
        return jnp.concatenate([*parts, latent], axis=-1)
