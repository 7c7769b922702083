"""A panel is the matmul's unit of weights: 64 outputs by all columns. An encoding says how panels are stored."""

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
SUMS = plgpu.Layout.WGMMA  # the register layout of a panel's sums, which is the same after `mma`


def padded(array: Array, axis: int, multiple: int) -> Array:
    return jnp.pad(array, [(0, -size % multiple if at == axis else 0) for at, size in enumerate(array.shape)])


def operand_layout(card: Card) -> Any:
    """The register layout of a block of weights."""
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
        """The number of columns, including padding."""

    @property
    def bits(self) -> int:
        """The bits in one stored weight."""

    @property
    def min_depth(self) -> int:
        """The smallest depth of a step. It divides the number of columns, and every depth is a multiple of it."""

    def operands(self, weights: Any) -> Any:
        """The arrays that the kernel takes. Below, `weights` is their refs."""

    def buffers(self, count: int, depth: int) -> Any:
        """Shared memory for `count` panel steps: a tree of arrays with that first axis."""

    def start_copies(self, card: Card, weights: Any, part: PanelStep, buffers: Any, barrier: Ref) -> None:
        """Starts a step's copies: exactly one by `start_copy` on the barrier, and any others by `cp.async`."""

    def blocks(self, card: Card, buffers: Any) -> Iterator[Array | Ref]:
        """One panel step's weights, as bfloat16 [PANEL, BLOCK] in `operand_layout` or in swizzled shared memory."""

    def rescaled(self, weights: Any, expert: Array, panel: Array, sums: Array) -> Array:
        """Multiplies a panel's sums by any factors that `blocks` left out of its weights."""


@dataclass(frozen=True)
class PlainEncoding:
    """The encoding of bfloat16 weights [experts, outputs, columns], which need no decoding."""

    columns: int
    bits = 16
    min_depth = BLOCK

    def operands(self, weights: Array) -> Array:
        return weights

    def buffers(self, count: int, depth: int) -> Any:
        return swizzled((count, PANEL, depth), jnp.bfloat16)

    def start_copies(self, card: Card, weights: Ref, part: PanelStep, buffers: Ref, barrier: Ref) -> None:
        source = weights.at[part.expert, pl.ds(part.panel * PANEL, PANEL), pl.ds(part.step * part.depth, part.depth)]
        start_copy(card, source, buffers, barrier)

    def blocks(self, card: Card, buffers: Ref) -> Iterator[Ref]:
        return (buffers.at[:, pl.ds(start, BLOCK)] for start in range(0, buffers.shape[1], BLOCK))

    def rescaled(self, weights: Ref, expert: Array, panel: Array, sums: Array) -> Array:
        return sums
