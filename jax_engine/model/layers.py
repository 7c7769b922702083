"""The modules that hold weights. A new one is unfilled: it holds only their shapes, until they are loaded."""

from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jax_engine.kernels.interface import Fusion, Matrices, Normalization

# The axis of a matrix that tensor parallelism divides. Dividing the inputs leaves each device with a partial sum.
# Matrices that are not divided are small and sensitive, such as a router, so they are not quantised either.
# Expert parallelism divides a stack by "experts" instead, which is decided when the stack is placed on the devices.
Split = Literal["outputs", "inputs", "vocabulary", "experts", "none"]


def _unfilled(shapes: Sequence[tuple[int, ...]], dtype: DTypeLike) -> nnx.List[nnx.Param[Any]]:
    return nnx.List([nnx.Param(jax.ShapeDtypeStruct(shape, dtype)) for shape in shapes])


class Linear(nnx.Module):
    """One or more matrices that multiply the same input, such as Q, K and V.

    Each is [outputs, inputs], as an array or a `Quantized`. They stay separate here, and a back end may join them as
    it packs. With `experts`, each has a first axis of that size. With `head_sizes`, which has one for each matrix,
    the outputs are heads. No head is cut between devices, and a matrix with fewer heads than devices repeats them.
    """

    def __init__(
        self,
        inputs: int,
        outputs: Sequence[int],
        split: Split,
        dtype: DTypeLike,
        bias: bool = False,
        fusion: Fusion | None = None,
        experts: int = 0,
        head_sizes: Sequence[int] = (),
    ) -> None:
        stack = (experts,) if experts else ()
        self.weights = _unfilled([(*stack, width, inputs) for width in outputs], dtype)
        self.biases = _unfilled([(*stack, width) for width in outputs if bias], jnp.float32)
        self.split = split
        self.fusion = fusion or Fusion()
        self.experts = experts
        self.head_sizes = tuple(head_sizes)

    def matrices(self) -> Matrices:
        weights = tuple(weight.get_value() for weight in self.weights)
        biases = tuple(bias.get_value() for bias in self.biases)
        return Matrices(weights, biases, self.fusion)


class Parameters(nnx.Module):
    """Small float32 arrays that are neither packed nor quantised, such as a convolution's weights.

    With `head_sizes`, which has one for each array, their first axes are divided between devices as the outputs of a
    `Linear` are. Otherwise every device has them whole. A bias has a value for each row of its weight.
    """

    def __init__(
        self, shapes: Sequence[tuple[int, ...]], bias: bool = False, head_sizes: Sequence[int] = (), typical: float = 0
    ) -> None:
        self.weights = _unfilled(shapes, jnp.float32)
        self.biases = _unfilled([shape[:1] for shape in shapes if bias], jnp.float32)
        self.head_sizes = tuple(head_sizes)
        self.typical = typical  # Dummy weights lie around this value.

    def arrays(self) -> tuple[jax.Array, ...]:
        return tuple(weight.get_value() for weight in self.weights)

    def matrices(self) -> Matrices:
        """The weights and the biases, in the type that sharding takes."""
        return Matrices(self.arrays(), tuple(bias.get_value() for bias in self.biases), Fusion())


class Norm(Parameters):
    """The gains of an RMS norm, or the gains and biases of a layer norm."""

    def __init__(self, width: int, kind: Normalization) -> None:
        super().__init__([(width,)], bias=kind.centred, typical=1 - kind.weight_offset)
        self.kind = kind

    def operands(self) -> tuple[jax.Array, jax.Array | None, Normalization]:
        """The gains, the biases and the kind, in the order that a norm's kernel takes them."""
        bias = self.biases[0].get_value() if self.biases else None
        return self.weights[0].get_value(), bias, self.kind
