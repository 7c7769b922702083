"""Mamba-2: a short convolution, a selective state-space recurrence, and a gated norm on each group of heads.

The paper's B, C and x are called keys, queries and values here, as in the other recurrent mixers.
"""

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
class MambaKind(MixerKind):
    """The sizes of one Mamba-2 layer. A group of neighbouring heads shares a key and a query, and is normed as one.

    With more devices than groups, each device has a copy of its group's projections of keys and queries.
    """

    name = "mamba"

    heads: int
    groups: int
    head_size: int
    state_size: int  # of a key and of a query
    taps: int  # of the convolution
    convolution_bias: bool
    projection_bias: bool
    epsilon: float  # of the gated norm

    def channels(self, devices: int = 1) -> tuple[int, int, int]:
        """The widths of one device's values, keys and queries, which pass through the convolution."""
        keys = heads_per_device(self.groups, devices) * self.state_size
        return self.heads // devices * self.head_size, keys, keys

    @property
    def group_width(self) -> int:
        return self.heads // self.groups * self.head_size

    def module(self, width: int, norm: Normalization, dtype: DTypeLike) -> "Mamba":
        return Mamba(self, width, dtype)

    def is_divisible_by(self, devices: int) -> bool:
        return divides_heads(devices, self.heads, self.groups)

    @property
    def cache_group(self) -> CacheGroupName:
        return "recurrent"

    def pool_shapes(self, layout: PoolLayout) -> Any:
        backend = layout.backend
        heads = self.heads // layout.devices
        return RecurrentPools(
            backend.convolution_pool_shape(layout.entries, sum(self.channels(layout.devices)), self.taps),
            backend.recurrence_pool_shape(layout.entries, heads, self.state_size, self.head_size),
        )

    def kernel_shapes(self, devices: int, max_length: int) -> tuple[object, ...]:
        groups = heads_per_device(self.groups, devices)
        normed_groups = self.groups if devices > self.groups else groups  # Groups that are divided are all gathered.
        return (
            ConvolutionShape(self.channels(devices), self.taps, has_biases=self.convolution_bias, activation="silu"),
            RecurrenceShape("mamba", groups, self.heads // devices, self.state_size, self.head_size),
            GatedNormShape(normed_groups, self.group_width, self.epsilon, gate_first=True),
        )

    @property
    def widest_product(self) -> int:
        return sum(self.channels()) + self.heads * (self.head_size + 1)


class Mamba(nnx.Module):
    """`input` gives the norm's gates, the values, keys and queries, and each head's step."""

    def __init__(self, kind: MambaKind, width: int, dtype: DTypeLike) -> None:
        channels = kind.channels()
        value_width = channels[0]
        head_sizes = [kind.head_size, kind.state_size, kind.state_size]
        self.kind = kind
        self.input = Linear(
            width,
            [value_width, *channels, kind.heads],
            "outputs",
            dtype,
            bias=kind.projection_bias,
            head_sizes=[kind.head_size, *head_sizes, 1],
        )
        self.convolution = Parameters(
            [(count, kind.taps) for count in channels], bias=kind.convolution_bias, head_sizes=head_sizes
        )
        self.recurrence = Parameters([(kind.heads,)] * 3, head_sizes=[1] * 3)  # the fields of `RecurrenceWeights`
        self.gated_norm = Parameters([(value_width,)], head_sizes=[kind.head_size], typical=1)
        self.output = Linear(value_width, [width], "inputs", dtype, bias=kind.projection_bias)

    def __call__(self, hidden: Hidden, update: Hidden | None, norm: Norm, layer: int, ops: Operations) -> Residual:
        kind = self.kind
        token_axes = hidden.shape[:-1]
        (gates, *unconvolved, steps), hidden = ops.norm_and_linear(hidden, update, norm, self.input)
        values, keys, queries = ops.convolve(tuple(unconvolved), self.convolution, "silu", layer)
        outputs = ops.recur(
            queries.reshape(*token_axes, -1, kind.state_size),
            keys.reshape(*token_axes, -1, kind.state_size),
            values.reshape(*token_axes, -1, kind.head_size),
            steps,
            strengths=None,
            weights=RecurrenceWeights(*self.recurrence.arrays()),
            kind=Recurrence("mamba"),
            layer=layer,
        )
        (gains,) = self.gated_norm.arrays()
        outputs = outputs.reshape(gates.shape)
        normed = ops.gated_norm(outputs, gates, gains, kind.group_width, kind.epsilon, gate_first=True)
        return hidden, ops.linear(normed, self.output)[0]
