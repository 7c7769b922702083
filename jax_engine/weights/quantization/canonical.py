"""Builds a `Quantized` from what every scheme stores: unsigned codes, scales, zero points and each input's group."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np

from jax_engine.kernels.quantized import GROUP_MULTIPLE, Quantized


def _ceil_div(total: int, size: int) -> int:
    return -(-total // size)


@dataclass(frozen=True)
class Grid:
    """How a module was quantised: the bits of a code, the inputs under one scale, and whether zero points vary."""

    bits: int
    group: int | None  # None if a whole row shares one scale
    symmetric: bool

    @property
    def midpoint(self) -> int:
        return 2 ** (self.bits - 1)

    def groups(self, inputs: int) -> int:
        return _ceil_div(inputs, self.group or inputs)

    def words(self, codes: int) -> int:
        """How many 32-bit words hold this many codes."""
        return _ceil_div(codes * self.bits, 32)


def matrix_shape(module: str, shape: tuple[int, ...]) -> tuple[int, int]:
    if len(shape) != 2:
        raise ValueError(f"{module} is a stack of experts in integers, which is not supported; store them one by one")
    return shape[0], shape[1]


def unpack(packed: np.ndarray, bits: int) -> np.ndarray:
    """One uint8 for each code in the rows of bytes or words, lowest bits first."""
    packed = np.ascontiguousarray(packed).view(np.uint8)
    if bits == 8:
        return packed
    pairs = packed.astype("<u2")
    pairs |= pairs << 4
    pairs &= 0x0F0F
    return pairs.view(np.uint8)


def pack(codes: np.ndarray, bits: int) -> np.ndarray:
    """The inverse of `unpack`, into bytes."""
    if bits == 8:
        return codes
    if codes.shape[1] % 2:
        codes = np.pad(codes, ((0, 0), (0, 1)))
    pairs = np.ascontiguousarray(codes).view("<u2")
    merged = pairs >> 4
    merged |= pairs
    return merged.astype(np.uint8)


def canonical(
    module: str,
    grid: Grid,
    inputs: int,
    packed: np.ndarray,
    scales: np.ndarray,
    zeros: np.ndarray | None,
    input_groups: np.ndarray | None = None,
) -> Quantized:
    """Checks a stored matrix's values, sorts its columns by group, and pads each group as the kernels require.

    `packed`, `scales` and `zeros` have a row for each output. `packed` holds the codes in bytes or words, lowest bits
    first. `zeros` is None if all are the midpoint, and `input_groups` is None if each group is a run of inputs.
    """
    scales = np.ascontiguousarray(scales, scales.dtype if scales.dtype == jnp.bfloat16 else np.float32)
    if not np.isfinite(scales).all():
        raise ValueError(f"{module} has scales that are not finite")
    zeros = None if zeros is None or (zeros == grid.midpoint).all() else np.ascontiguousarray(zeros)
    if grid.symmetric and zeros is not None:
        raise ValueError(
            f"quantization_config calls {module} symmetric, so its zero points must be {grid.midpoint}, "
            f"but one reads as {zeros[zeros != grid.midpoint][0]}; the checkpoint's format may be mislabelled"
        )

    size = min(grid.group or inputs, inputs)  # of a stored group, and `group` is that size after padding
    group = _ceil_div(size, GROUP_MULTIPLE) * GROUP_MULTIPLE
    ranks = np.arange(inputs)
    columns = ranks // size * group + ranks % size  # the column of each input, once they are sorted by group
    order = np.zeros(_ceil_div(int(columns[-1]) + 1, GROUP_MULTIPLE) * GROUP_MULTIPLE, np.int32)
    order[columns] = ranks if input_groups is None else _sort_by_group(module, input_groups, size)
    in_place = np.array_equal(order[:inputs], ranks) and columns[-1] == inputs - 1

    packed = np.ascontiguousarray(packed).view(np.uint8)
    if not in_place or len(order) > inputs:
        codes = unpack(packed, grid.bits).take(order, axis=1)
        padding = np.delete(np.arange(len(order)), columns)
        codes[:, padding] = grid.midpoint if zeros is None else zeros[:, padding // group]
        packed = pack(codes, grid.bits)
    return Quantized(packed, scales, zeros, None if in_place else order, grid.bits, group, inputs)


def _sort_by_group(module: str, input_groups: np.ndarray, size: int) -> np.ndarray:
    """Act-order only shuffles the inputs, so any other list of groups is damage."""
    order = np.argsort(input_groups, kind="stable")
    expected = np.arange(len(order)) // size
    if not np.array_equal(input_groups[order], expected):
        raise ValueError(
            f"the g_idx of {module} must put {size} inputs in each of the groups 0 to {expected[-1]} (the last may be "
            f"short), and does not; its values run from {input_groups.min()} to {input_groups.max()}"
        )
    return order
