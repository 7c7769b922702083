"""Causal self-attention with grouped queries."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jax_engine.kernels.check.shapes import AttentionShape
from jax_engine.kernels.indices import checked_index
from jax_engine.kernels.interface import HeadNorms, Normalization
from jax_engine.model.layers import Linear, Norm, Parameters
from jax_engine.model.mixers.interface import CacheGroupName, MixerKind, PoolLayout, divides_heads, heads_per_device
from jax_engine.model.operations import Heads, Hidden, Operations, Residual
from jax_engine.model.rope import Rope


@dataclass(frozen=True)
class QueryScales:
    """A query is multiplied by factors[position // period]. They are a table, so that no bucket rounds them its way."""

    period: int
    factors: tuple[float, ...]


@dataclass(frozen=True)
class AttentionKind(MixerKind):
    """The sizes and options of one attention layer."""

    name = "attention"

    heads: int
    kv_heads: int
    head_size: int
    scale: float
    rope: Rope  # It may turn only the start of a head, or none of it.
    window: int | None = None  # A token sees this many positions, its own included.
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: bool = False  # on each head's query and key, before RoPE
    value_norm: bool = False  # on each head's value, with no weight
    output_gate: bool = False  # The sigmoid of a projection after the queries' multiplies the heads' outputs.
    sinks: bool = False
    keys_are_values: bool = False  # There is no projection of values. They are the keys before their norm and RoPE.
    kv_layer: int | None = None  # If set, the layer has no keys or values, and reads those of this earlier layer.
    query_scales: QueryScales | None = None

    def __post_init__(self) -> None:
        if self.query_scales and self.qk_norm:
            raise ValueError("queries cannot be scaled by position in a layer with a QK norm, which would undo that")

    @property
    def projection_widths(self) -> list[int]:
        """Of the queries, and then of those among the gates, keys and values that the layer has."""
        queries = [self.heads * self.head_size] * (2 if self.output_gate else 1)
        if self.kv_layer is not None:
            return queries
        return queries + [self.kv_heads * self.head_size] * (1 if self.keys_are_values else 2)

    def module(self, width: int, norm: Normalization, dtype: DTypeLike) -> "Attention":
        return Attention(self, width, norm, dtype)

    def is_divisible_by(self, devices: int) -> bool:
        return divides_heads(devices, self.heads, self.kv_heads)

    @property
    def cache_group(self) -> CacheGroupName:
        return "window" if self.window else "full"

    def pool_shapes(self, layout: PoolLayout) -> Any:
        if self.kv_layer is not None:
            return None
        kv_heads = heads_per_device(self.kv_heads, layout.devices)
        return layout.backend.pool_shape(layout.entries, kv_heads, layout.page_size, self.head_size, layout.dtype)

    def kernel_shapes(self, devices: int, max_length: int) -> tuple[object, ...]:
        shape = AttentionShape(
            heads=self.heads // devices,
            kv_heads=heads_per_device(self.kv_heads, devices),
            head_size=self.head_size,
            window=self.window or max_length,
            scale=self.scale,
            has_norms=self.qk_norm,
            rotated=None if self.rope.size == self.head_size else self.rope.size,
            has_sinks=self.sinks,
            shares_pool=self.kv_layer is not None,
        )
        return (shape,)

    @property
    def widest_product(self) -> int:
        return sum(self.projection_widths)

    @property
    def ropes(self) -> tuple[Rope, ...]:
        return (self.rope,)

    @property
    def writes_cache(self) -> bool:
        return self.kv_layer is None

    @property
    def window_tokens(self) -> int:
        return self.window or 0


class Attention(nnx.Module):
    """Holds the projections and the heads' norms. RoPE, the window and the KV cache are left to `ops.attend`."""

    def __init__(self, kind: AttentionKind, width: int, norm: Normalization, dtype: DTypeLike) -> None:
        widths = kind.projection_widths
        head_sizes = [kind.head_size] * len(widths)
        self.kind = kind
        self.epsilon = norm.epsilon
        self.query_key_value = Linear(width, widths, "outputs", dtype, bias=kind.qkv_bias, head_sizes=head_sizes)
        self.query_norm = Norm(kind.head_size, norm) if kind.qk_norm else None
        self.key_norm = Norm(kind.head_size, norm) if kind.qk_norm and kind.kv_layer is None else None
        self.sinks = Parameters([(kind.heads,)], head_sizes=[1]) if kind.sinks else None
        self.output = Linear(widths[0], [width], "inputs", dtype, bias=kind.output_bias)

    def __call__(self, hidden: Hidden, update: Hidden | None, norm: Norm, layer: int, ops: Operations) -> Residual:
        kind = self.kind
        token_axes = hidden.shape[:-1]
        projections, hidden = ops.norm_and_linear(hidden, update, norm, self.query_key_value)
        queries, *others = (projection.reshape(*token_axes, -1, kind.head_size) for projection in projections)
        gates = others.pop(0) if kind.output_gate else None
        keys, values = (others[0], others[-1]) if others else (None, None)
        if values is not None and kind.value_norm:
            values = ops.weightless_norm(values, self.epsilon)
        attended = ops.attend(
            self._scaled_by_position(queries, ops),
            keys,
            values,
            self._head_norms(),
            sinks=None if self.sinks is None else self.sinks.arrays()[0],
            rope=kind.rope,
            scale=kind.scale,
            window=kind.window,
            layer=layer if kind.kv_layer is None else kind.kv_layer,
        )
        if gates is not None:
            attended = (attended * jax.nn.sigmoid(gates.astype(jnp.float32))).astype(attended.dtype)
        return hidden, ops.linear(attended.reshape(*token_axes, -1), self.output)[0]

    def _scaled_by_position(self, queries: Heads, ops: Operations) -> Heads:
        if (scales := self.kind.query_scales) is None:
            return queries
        periods, _ = checked_index(ops.positions(queries.shape[-3]) // scales.period, len(scales.factors))
        factors = jnp.array(scales.factors, jnp.float32)[periods]
        return (queries * factors[..., None, None]).astype(queries.dtype)

    def _head_norms(self) -> HeadNorms | None:
        if self.query_norm is None:
            return None
        key_gains = None if self.key_norm is None else self.key_norm.arrays()[0]
        return HeadNorms(self.query_norm.arrays()[0], key_gains, self.query_norm.kind)
