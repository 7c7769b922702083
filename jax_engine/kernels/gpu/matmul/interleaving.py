"""The packed layout of a quantised matrix, and the conversions to and from it.

It is a `Quantized` whose `inputs` is the canonical matrix's number of columns, with these arrays:

    codes        uint16 [panels, words, PANEL], as words.py lays them out
    the others   [panels, segments / span, PANEL, entries], as their `Spacing` says
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from jax import Array
from jaxtyping import Int

from jax_engine.kernels.gpu.matmul.panels import PANEL, padded
from jax_engine.kernels.gpu.matmul.words import SEGMENT, from_words, to_words
from jax_engine.kernels.quantized import BY_COARSE_GROUP, BY_GROUP, Quantized, along_outputs, pack_codes, unpack_codes


class Spacing(NamedTuple):
    """An array has `entries` values for each segment, or one for `span` segments. Groups are cut up to fit that."""

    entries: int
    span: int = 1

    @property
    def columns(self) -> int:
        """The columns that one value covers."""
        return SEGMENT * self.span // self.entries


def row_scales_name(matrix: Quantized, columns: int) -> str | None:
    """The field with one scale for a whole row of floats, if there is one. Those scales multiply the sums."""
    name, group = ("scales", matrix.group) if matrix.coarse_scales is None else ("coarse_scales", matrix.coarse_group)
    return name if matrix.encoding in ("fp4", "fp8") and group >= columns else None


def group_arrays(matrix: Quantized, columns: int) -> Iterator[tuple[str, int, Spacing]]:
    """Yields the name, the group size and the spacing of each array that has a value for each group."""
    for name in (*BY_GROUP, *BY_COARSE_GROUP):
        if getattr(matrix, name) is None:
            continue
        group = matrix.group if name in BY_GROUP else matrix.coarse_group
        if name == row_scales_name(matrix, columns):
            yield name, group, Spacing(1, span=-(-columns // SEGMENT))
        elif name in BY_COARSE_GROUP and group % SEGMENT == 0:
            yield name, group, Spacing(1, span=group // SEGMENT)
        else:
            yield name, group, Spacing(1 if group >= columns else SEGMENT // math.gcd(group, SEGMENT))


def interleave(matrix: Quantized) -> Quantized:
    """Converts to the packed layout. The matrix's outputs must already be padded to whole panels."""
    codes = padded(unpack_codes(matrix.codes, matrix.bits), 1, SEGMENT)
    panels = len(codes) // PANEL
    arrays = {"codes": to_words(codes, matrix.encoding, matrix.bits).reshape(panels, PANEL, -1)}
    for name, group, spacing in group_arrays(matrix, matrix.columns):
        by_group = getattr(matrix, name)
        groups = np.minimum(np.arange(0, codes.shape[1], spacing.columns) // group, by_group.shape[1] - 1)
        arrays[name] = by_group[:, groups].reshape(panels, PANEL, -1, spacing.entries)
    swapped: dict[str, Any] = {name: array.swapaxes(1, 2) for name, array in arrays.items()}
    return replace(matrix, **swapped, inputs=matrix.columns)


def deinterleave(matrix: Quantized) -> Quantized:
    """The inverse of `interleave`."""
    columns = matrix.inputs

    def by_output(array: Array) -> Array:
        return array.swapaxes(1, 2).reshape(array.shape[0] * array.shape[2], -1)

    codes = from_words(by_output(matrix.codes), matrix.encoding, matrix.bits)[:, :columns]
    arrays: dict[str, Any] = {
        name: by_output(getattr(matrix, name))[:, np.arange(0, columns, group) // spacing.columns]
        for name, group, spacing in group_arrays(matrix, columns)
    }
    return replace(matrix, codes=pack_codes(codes, matrix.bits), **arrays)


def take_outputs(matrix: Quantized, ids: Int[Array, " ids"]) -> Quantized:
    """Takes these outputs from a packed matrix, each as a panel with a single output."""
    taken: Quantized = along_outputs(lambda array: array[ids // PANEL, :, ids % PANEL][:, :, None], matrix)
    return taken
