"""A short causal convolution between two gates, as in LFM2."""

from dataclasses import dataclass
from typing import Any

from flax import nnx
from jax.typing import DTypeLike

from jax_engine.kernels.check.shapes import ConvolutionShape
from jax_engine.kernels.interface import Normalization
from jax_engine.model.layers import Linear, Norm, Parameters
from jax_engine.model.mixers.interface import CacheGroupName, MixerKind, PoolLayout
from jax_engine.model.operations import Hidden, Operations, RecurrentPools, Residual


@dataclass(frozen=True)
class ShortConvolutionKind(MixerKind):
    """The sizes of one short convolution layer. Its only state is the convolution's last `taps - 1` inputs."""

    name = "short_convolution"

    channels: int
    taps: int
    bias: bool = False  # in the convolution and in both projections

    def module(self, width: int, norm: Normalization, dtype: DTypeLike) -> "ShortConvolution":
        return ShortConvolution(self, width, dtype)

    def is_divisible_by(self, devices: int) -> bool:
        return self.channels % devices == 0

    @property
    def cache_group(self) -> CacheGroupName:
        return "recurrent"

    def pool_shapes(self, layout: PoolLayout) -> Any:
        channels = self.channels // layout.devices
        return RecurrentPools(convolution=layout.backend.convolution_pool_shape(layout.entries, channels, self.taps))

    def kernel_shapes(self, devices: int, max_length: int) -> tuple[object, ...]:
        return (ConvolutionShape((self.channels // devices,), self.taps, has_biases=self.bias, activation="none"),)

    @property
    def widest_product(self) -> int:
        return 3 * self.channels


class ShortConvolution(nnx.Module):
    """`input` gives the gates before the convolution, the gates after it, and the values. They have no activation."""

    def __init__(self, kind: ShortConvolutionKind, width: int, dtype: DTypeLike) -> None:
        self.input = Linear(width, [kind.channels] * 3, "outputs", dtype, bias=kind.bias)
        self.convolution = Parameters([(kind.channels, kind.taps)], bias=kind.bias, head_sizes=[1])
        self.output = Linear(kind.channels, [width], "inputs", dtype, bias=kind.bias)

    def __call__(self, hidden: Hidden, update: Hidden | None, norm: Norm, layer: int, ops: Operations) -> Residual:
        (input_gates, output_gates, values), hidden = ops.norm_and_linear(hidden, update, norm, self.input)
        (convolved,) = ops.convolve((input_gates * values,), self.convolution, "none", layer)
        return hidden, ops.linear(output_gates * convolved, self.output)[0]
