"""The modules that hold weights. A new one holds only their shapes, until a checkpoint fills it."""

from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jax_engine.kernels.interface import Fusion, Matrices

# The axis of a matrix that tensor parallelism divides. Dividing the inputs leaves each device with a partial sum.
Split = Literal["outputs", "inputs", "vocabulary"]


def _unfilled(shapes: Sequence[tuple[int, ...]], dtype: DTypeLike) -> nnx.List[nnx.Param[Any]]:
    return nnx.List([nnx.Param(jax.ShapeDtypeStruct(shape, dtype)) for shape in shapes])


class Linear(nnx.Module):
    """Matrices that read the same input. They stay separate here, and a back end may join them as it packs."""

    def __init__(
        self,
        inputs: int,
        outputs: Sequence[int],
        split: Split,
        dtype: DTypeLike,
        bias: bool = False,
        fusion: Fusion | None = None,
    ) -> None:
        self.weights = _unfilled([(width, inputs) for width in outputs], dtype)
        self.biases = _unfilled([(width,) for width in outputs if bias], dtype)
        self.split = split
        self.fusion = fusion or Fusion()

    def matrices(self) -> Matrices:
        weights, biases = (tuple(param.get_value() for param in params) for params in (self.weights, self.biases))
        return Matrices(weights, biases, self.fusion)


class Norm(nnx.Module):
    def __init__(self, width: int, epsilon: float) -> None:
        self.weights = _unfilled([(width,)], jnp.float32)
        self.biases = _unfilled([], jnp.float32)
        self.epsilon = epsilon

    @property
    def weight(self) -> jax.Array:
        return self.weights[0].get_value()
