"""The unit of weights that the matmul works on, and what it asks of an encoding of them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_engine.kernels.gpu.card import Card
from jax_engine.kernels.gpu.launch import Ref, start_copy, swizzled

PANEL = 64  # outputs, which are the rows of one `wgmma`
BLOCK = 64  # columns, which the tensor cores take at once


def padded(array: Array, axis: int, multiple: int) -> Array:
    return jnp.pad(array, [(0, -size % multiple if each == axis else 0) for each, size in enumerate(array.shape)])


def operand_layout(card: Card) -> Any:
    """Of a block of weights in registers."""
    return plgpu.Layout.WGMMA if card.has_wgmma else plgpu.Layout.MMA_LHS(jnp.bfloat16)


class PanelStep(NamedTuple):
    """The weights that one step takes from one panel: `depth` columns, from step * depth on."""

    expert: Array
    panel: Array
    step: Array
    depth: int


class Encoding(Protocol):
    """How a stack of packed weights reaches the tensor cores. The kernel knows nothing else about them."""

    @property
    def columns(self) -> int:
        """With the padding."""

    @property
    def bits(self) -> int:
        """Of a weight."""

    @property
    def least_depth(self) -> int:
        """It divides the columns, and a step's depth is a multiple of it."""

    @property
    def unit(self) -> float:
        """What a 1 in a block is worth."""

    def buffers(self, count: int, depth: int) -> Any:
        """Shared memory for `count` panel steps: a tree of arrays with that first axis."""

    def start_copies(self, card: Card, weights: Any, part: PanelStep, buffers: Any, barrier: Ref) -> None:
        """One copy is made by `start_copy` on the barrier, and any others by `cp.async`."""

    def blocks(self, card: Card, buffers: Any) -> Iterator[Array | Ref]:
        """One panel step's weights, as bfloat16 [PANEL, BLOCK] in `operand_layout` or in swizzled shared memory."""


@dataclass(frozen=True)
class Plain:
    """The encoding of bfloat16 weights [experts, outputs, columns], which need no decoding."""

    columns: int
    bits = 16
    least_depth = BLOCK
    unit = 1.0

    def buffers(self, count: int, depth: int) -> Any:
        return swizzled((count, PANEL, depth), jnp.bfloat16)

    def start_copies(self, card: Card, weights: Ref, part: PanelStep, buffers: Ref, barrier: Ref) -> None:
        source = weights.at[part.expert, pl.ds(part.panel * PANEL, PANEL), pl.ds(part.step * part.depth, part.depth)]
        start_copy(card, source, buffers, barrier)

    def blocks(self, card: Card, buffers: Ref) -> Iterator[Ref]:
        return (buffers.at[:, pl.ds(start, BLOCK)] for start in range(0, buffers.shape[1], BLOCK))
