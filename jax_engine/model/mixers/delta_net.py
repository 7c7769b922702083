"""Gated DeltaNet: a short convolution, a recurrence by the delta rule, and a gated norm on each head."""

from dataclasses import dataclass
from typing import Any

from flax import nnx
from jax.typing import DTypeLike

from jax_engine.kernels.check.shapes import ConvolutionShape, GatedNormShape, RecurrenceShape
from jax_engine.kernels.interface import Normalization, Recurrence, RecurrenceWeights
from jax_engine.model.layers import Linear, Norm, Parameters
from jax_engine.model.mixers.interface import CacheGroupName, MixerKind, PoolLayout, divides_heads, heads_per_device
from jax_engine.model.operations import Hidden, Operations, RecurrentPools, Residual


@dataclass(frozen=True)
class DeltaNetKind(MixerKind):
    """The sizes of one gated DeltaNet layer. Neighbouring value heads share a head of queries and keys."""

    name = "delta_net"

    heads: int  # of values
    key_heads: int
    key_size: int
    value_size: int
    taps: int  # of the convolution
    epsilon: float  # of the gated norm

    def channels(self, devices: int = 1) -> tuple[int, int, int]:
        """The widths of one device's queries, keys and values, which pass through the convolution."""
        keys = heads_per_device(self.key_heads, devices) * self.key_size
        return keys, keys, self.heads // devices * self.value_size

    def module(self, width: int, norm: Normalization, dtype: DTypeLike) -> "DeltaNet":
        return DeltaNet(self, width, dtype)

    def is_divisible_by(self, devices: int) -> bool:
        return divides_heads(devices, self.heads, self.key_heads)

    @property
    def cache_group(self) -> CacheGroupName:
        return "recurrent"

    def pool_shapes(self, layout: PoolLayout) -> Any:
        backend = layout.backend
        heads = self.heads // layout.devices
        return RecurrentPools(
            backend.convolution_pool_shape(layout.entries, sum(self.channels(layout.devices)), self.taps),
            backend.recurrence_pool_shape(layout.entries, heads, self.key_size, self.value_size),
        )

    def kernel_shapes(self, devices: int, max_length: int) -> tuple[object, ...]:
        heads = self.heads // devices
        return (
            ConvolutionShape(self.channels(devices), self.taps, has_biases=False, activation="silu"),
            RecurrenceShape("delta", heads_per_device(self.key_heads, devices), heads, self.key_size, self.value_size),
            GatedNormShape(heads, self.value_size, self.epsilon, gate_first=False),
        )

    @property
    def widest_product(self) -> int:
        return sum(self.channels()) + self.heads * (self.value_size + 2)


class DeltaNet(nnx.Module):
    """`input` gives the queries, keys and values, the norm's gates, and each head's strength and step."""

    def __init__(self, kind: DeltaNetKind, width: int, dtype: DTypeLike) -> None:
        channels = kind.channels()
        value_width = channels[-1]
        head_sizes = [kind.key_size, kind.key_size, kind.value_size]
        self.kind = kind
        self.input = Linear(
            width,
            [*channels, value_width, kind.heads, kind.heads],
            "outputs",
            dtype,
            head_sizes=[*head_sizes, kind.value_size, 1, 1],
        )
        self.convolution = Parameters([(count, kind.taps) for count in channels], head_sizes=head_sizes)
        self.recurrence = Parameters([(kind.heads,)] * 2, head_sizes=[1, 1])  # log_decay and step_bias
        self.gated_norm = Parameters([(kind.value_size,)], typical=1)  # All the heads share these gains.
        self.output = Linear(value_width, [width], "inputs", dtype)

    def __call__(self, hidden: Hidden, update: Hidden | None, norm: Norm, layer: int, ops: Operations) -> Residual:
        kind = self.kind
        token_axes = hidden.shape[:-1]
        projections, hidden = ops.norm_and_linear(hidden, update, norm, self.input)
        gates, strengths, steps = projections[3:]
        queries, keys, values = ops.convolve(projections[:3], self.convolution, "silu", layer)
        log_decay, step_bias = self.recurrence.arrays()
        outputs = ops.recur(
            queries.reshape(*token_axes, -1, kind.key_size),
            keys.reshape(*token_axes, -1, kind.key_size),
            values.reshape(*token_axes, -1, kind.value_size),
            steps,
            strengths,
            RecurrenceWeights(log_decay, step_bias, skip=None),
            Recurrence("delta"),
            layer,
        )
        (gains,) = self.gated_norm.arrays()
        normed = ops.gated_norm(outputs.reshape(gates.shape), gates, gains, kind.value_size, kind.epsilon, False)
        return hidden, ops.linear(normed, self.output)[0]
