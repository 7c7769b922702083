"""The modules that hold weights. A new one holds only their shapes, until a checkpoint fills it."""

from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jax_engine.kernels.interface import Fusion, Matrices, Normalization

# The axis of a matrix that tensor parallelism divides. Dividing the inputs leaves each device with a partial sum.
# Matrices that are not divided are small and sensitive, such as a router, so they are not quantised either.
# Expert parallelism divides a stack by "experts" instead, which is decided as the stack is placed.
Split = Literal["outputs", "inputs", "vocabulary", "experts", "none"]


def _unfilled(shapes: Sequence[tuple[int, ...]], dtype: DTypeLike) -> nnx.List[nnx.Param[Any]]:
    return nnx.List([nnx.Param(jax.ShapeDtypeStruct(shape, dtype)) for shape in shapes])


class Linear(nnx.Module):
    """Matrices that read the same input. They stay separate here, and a back end may join them as it packs.

    With `experts`, each has a first axis of that size. A filled one is an array or a `Quantized`.
    With `head_size`, the outputs are heads, which are never cut between devices.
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
        head_size: int = 0,
    ) -> None:
        stack = (experts,) if experts else ()
        self.weights = _unfilled([(*stack, width, inputs) for width in outputs], dtype)
        self.biases = _unfilled([(*stack, width) for width in outputs if bias], jnp.float32)
        self.split = split
        self.fusion = fusion or Fusion()
        self.experts = experts
        self.head_size = head_size

    def matrices(self) -> Matrices:
        weights, biases = (tuple(param.get_value() for param in params) for params in (self.weights, self.biases))
        return Matrices(weights, biases, self.fusion)


class Norm(nnx.Module):
    def __init__(self, width: int, kind: Normalization) -> None:
        self.weights = _unfilled([(width,)], jnp.float32)
        self.biases = _unfilled([(width,)] * kind.centred, jnp.float32)
        self.kind = kind

    def operands(self) -> tuple[jax.Array, jax.Array | None, Normalization]:
        return self.weights[0].get_value(), self.biases[0].get_value() if self.biases else None, self.kind
