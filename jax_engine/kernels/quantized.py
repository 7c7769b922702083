"""The canonical layout of a quantised matrix, whichever scheme it came from."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import reduce
from operator import or_
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

GROUP_MULTIPLE = 32  # Kernels process this many columns at once. They call that a run.
SMALLEST_GROUP = 16

# What a code stands for: an integer less its zero point, a float8_e4m3fn, or an item of a table of 16 integers.
Encoding = Literal["integer", "fp8", "fp4", "iq4"]
TABLES = {
    "fp4": (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12),  # twice the values of E2M1
    "iq4": (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113),  # GGUF's IQ4_NL and IQ4_XS
}
# A code narrower than a byte is stored as planes of these widths, with its lowest bits first.
PLANES = {2: (2,), 3: (2, 1), 4: (4,), 5: (4, 1), 6: (4, 2)}
# The arrays of a `Quantized` that have an item for each group, and for each coarse group.
BY_GROUP = ("scales", "zeros", "offsets")
BY_COARSE_GROUP = ("coarse_scales", "coarse_offsets")


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Quantized:
    """A matrix of small codes, with a scale for each group of columns.

    Column j has the value decoded * scale + offset, using group j // `group`, and it multiplies input `order[j]`. An
    integer code is decoded as code - zero. Where there are coarse scales, a group's scale is its own times that of its
    `coarse_group` columns, and likewise its offset. All of this is computed in float32.

    The number of columns is a multiple of GROUP_MULTIPLE. So is `group`, unless it is SMALLEST_GROUP, and the last
    group may be short. A padding column is zero if the matrix has an `order`, and otherwise meets an input of zero. The
    arrays are NumPy's or JAX's, and experts add a first axis.
    """

    codes: Any  # uint8 [outputs, columns * bits / 8], as `pack_codes` lays them out
    # [outputs, groups]: bfloat16, float16, float32 or float8_e8m0fnu; or, under coarse scales, int8 or float8_e4m3fn
    scales: Any
    zeros: Any  # uint8 [outputs, groups]; or None if all are `default_zero`
    order: Any  # int32 [columns], each below `inputs`; or None if column j multiplies input j
    bits: int = field(metadata={"static": True})  # 8, or a key of PLANES
    group: int = field(metadata={"static": True})
    inputs: int = field(metadata={"static": True})
    encoding: Encoding = field(default="integer", metadata={"static": True})
    offsets: Any = None  # [outputs, groups], of the scales' type. Only integers without `zeros` have them.
    coarse_scales: Any = None  # float16 or float32 [outputs, coarse groups]
    coarse_offsets: Any = None  # the same, if there are both offsets and coarse scales
    coarse_group: int = field(default=0, metadata={"static": True})  # a multiple of GROUP_MULTIPLE and of `group`

    @property
    def default_zero(self) -> int:
        return 2 ** (self.bits - 1) if self.offsets is None else 0

    @property
    def type_name(self) -> str:
        return f"int{self.bits}" if self.encoding == "integer" else self.encoding

    @property
    def is_simple(self) -> bool:
        """Whether it is 4-bit or 8-bit integers in groups of whole runs, with neither offsets nor coarse scales."""
        has_more_arrays = self.offsets is not None or self.coarse_scales is not None
        return self.type_name in ("int4", "int8") and self.group % GROUP_MULTIPLE == 0 and not has_more_arrays

    @property
    def columns(self) -> int:
        return self.codes.shape[-1] * 8 // self.bits

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.codes.shape[:-1], self.inputs)


def pack_codes(codes: Any, bits: int) -> Any:
    """Packs uint8 codes [..., columns], NumPy's or JAX's, into bytes [..., columns * bits / 8].

    A run's planes follow each other. In a plane, a shift and a mask of a 32-bit word give four codes, one in each byte:
    step s of eight has the columns 8 * (s // 2) + 2 * byte + s % 2. So a byte of 4-bit codes holds two neighbours.
    """
    if bits == 8:
        return codes
    rows = codes.shape[:-1]
    steps = codes.reshape(*rows, -1, 4, 4, 2).swapaxes(-1, -2)
    planes = []
    for width in PLANES[bits]:
        fields = (steps & (2**width - 1)).reshape(*rows, -1, width, 8 // width, 4)
        planes.append(reduce(or_, (fields[..., at, :] << width * at for at in range(8 // width))))
        steps = steps >> width
    return codes.__array_namespace__().concat(planes, axis=-2).reshape(*rows, -1)


def unpack_codes(packed: Any, bits: int) -> Any:
    """The inverse of `pack_codes`."""
    if bits == 8:
        return packed
    rows = packed.shape[:-1]
    words = packed.reshape(*rows, -1, bits, 4)
    planes = []
    lowest = 0
    for width in PLANES[bits]:
        plane = words[..., lowest : lowest + width, :]
        fields = [plane >> width * at & (2**width - 1) for at in range(8 // width)]
        planes.append(packed.__array_namespace__().stack(fields, axis=-2).reshape(*rows, -1, 4, 2, 4) << lowest)
        lowest += width
    return reduce(or_, planes).swapaxes(-1, -2).reshape(*rows, -1)


def column_values(matrix: Quantized) -> Float[Array, "outputs columns"]:
    """Dequantises the matrix, but keeps the stored column order and the padding columns."""
    codes = unpack_codes(jnp.asarray(matrix.codes), matrix.bits)

    def by_column(by_group: Any, group: int = matrix.group) -> Array:
        return jnp.repeat(jnp.asarray(by_group).astype(jnp.float32), group, axis=1)[:, : matrix.columns]

    def under(coarse: Any, fine: Any) -> Array:
        return by_column(fine) if coarse is None else by_column(coarse, matrix.coarse_group) * by_column(fine)

    if matrix.encoding == "integer":
        decoded = codes.astype(jnp.float32) - (matrix.default_zero if matrix.zeros is None else by_column(matrix.zeros))
    elif matrix.encoding == "fp8":
        decoded = codes.view(jnp.float8_e4m3fn).astype(jnp.float32)
    else:
        decoded = jnp.asarray(TABLES[matrix.encoding], jnp.float32)[codes]
    values = decoded * under(matrix.coarse_scales, matrix.scales)
    return values if matrix.offsets is None else values + under(matrix.coarse_offsets, matrix.offsets)


def dequantize(matrix: Quantized) -> Float[Array, "outputs inputs"]:
    values = column_values(matrix)
    if matrix.order is None:
        return values[:, : matrix.inputs]
    return jnp.zeros(matrix.shape, jnp.float32).at[:, matrix.order].add(values)


def along_outputs(function: Callable[..., Any], *matrices: Any) -> Any:
    """Maps a function over the arrays whose first axis is the matrix's outputs, as `jax.tree.map` would.

    That is a plain matrix itself, or every array of a quantised one but its order.
    """
    first = matrices[0]
    if not isinstance(first, Quantized):
        return function(*matrices)
    mapped = jax.tree.map(function, *(replace(matrix, order=None) for matrix in matrices))
    return replace(mapped, order=first.order)


def values_of(matrix: Any) -> Array:
    """Returns a plain matrix unchanged, and dequantises a quantised one to float32."""
    return dequantize(matrix) if isinstance(matrix, Quantized) else matrix
