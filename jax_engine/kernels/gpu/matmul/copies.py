"""The matmul's gathers and scatters of rows. Pallas has none, and TMA can gather rows only from sm_100 on.

A masked element's address is never read or written.
"""

import math
from typing import Any

from jax import Array
from jax._src.pallas.mosaic_gpu import core, lowering
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.core import Primitive
from jaxlib.mlir.dialects import arith, llvm
from jaxtyping import Int

from jax_engine.kernels.gpu.card import Card
from jax_engine.kernels.gpu.inline import SCALAR, SOURCE, TARGET, address, inline, integer, ptx
from jax_engine.kernels.gpu.launch import LANES, Ref, start_copy
from jax_engine.kernels.gpu.registers import Layout, tiled_layout

_SWIZZLED_TARGET = plgpu.RefType((plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128)))


def copy_layout(rows: int, itemsize: int = 2) -> Layout:
    """Neighbouring lanes share 128 bytes of a row. Each has 16 of them, or 8 if the rows are too few.

    Mosaic silently misplaces a wider register in swizzled memory.
    """
    height = 16 if rows % 16 == 0 else 8
    return tiled_layout(
        ((height, 128 // itemsize), (height // 4, 128 // itemsize), (height // itemsize,)), (-5,), (-3, -2)
    )


def _first(register: Any) -> Any:
    return llvm.extractelement(register, mgpu.c(0, integer(32)))


def _coordinates(array: Any, rows: Any, mask: Any, column: Any, shape: tuple[int, int]) -> tuple[Any, Any, Any]:
    """The row and column of each element of a tile, and whether it is wanted and within the array's width."""
    layout = copy_layout(shape[0], mgpu.bytewidth(array.type.element_type)).to_mgpu()
    columns = mgpu.FragmentedArray.broadcasted_iota(integer(32), shape, 1, layout, is_signed=True)
    columns += column.registers.item()
    inside = mask.broadcast_in_dim(shape, (0,), layout) & (columns < array.type.shape[1])
    return rows.broadcast_in_dim(shape, (0,), layout), columns, inside


def _copy_to_swizzled(source: Any, target: Any, rows: Any, columns: Any, wanted: Any) -> None:
    """Each element of the target gets the 16 bits of source[rows, columns], or zero if it is not wanted."""
    layout = rows.layout
    size = 2 * layout.vector_length
    instruction = f"cp.async.{'cg' if size == 16 else 'ca'}.shared.global [$0], [$1], {size}, $2;"
    for pick, *_, pointer in mgpu.FragmentedArray.transfer_tiled(target, 128, layout, rows.shape, optimized=False):
        row, start, inside = (_first(pick(coordinate.registers)) for coordinate in (rows, columns, wanted))
        read = arith.select(inside, mgpu.c(size, integer(32)), mgpu.c(0, integer(32)))
        ptx(instruction, "r,l,r", llvm.ptrtoint(integer(32), pointer), address(source, row, start), read)


def start_row_copies(source: Ref, rows: Array, mask: Array, column: Array, target: Ref) -> None:
    """Starts to copy source[rows, column:] to swizzled shared memory, with zeros for masked rows and past the width.

    The source is bfloat16, and its width is a multiple of eight.
    """
    shape = target.shape
    by_row = copy_layout(len(rows)).reduce(1)

    @inline(SOURCE, by_row, by_row, SCALAR, _SWIZZLED_TARGET)
    def copy_rows(_: Any, source: Any, rows: Any, mask: Any, column: Any, target: Any) -> None:
        _copy_to_swizzled(source, target, *_coordinates(source, rows, mask, column, shape))

    copy_rows(source, rows, mask, column, target)


def start_word_copy(card: Card, source: Ref, target: Ref, barrier: Ref) -> None:
    """`start_copy` for rows of 64 words. Without TMA, Pallas copies only a multiple of 32 rows, and this one of 8."""
    shape = target.shape
    if card.has_tma or shape[0] % 32 == 0:
        start_copy(card, source, target, barrier)
        return
    layout = copy_layout(shape[0]).to_mgpu()

    @inline(SOURCE, _SWIZZLED_TARGET)
    def copy_words(_: Any, source: Any, target: Any) -> None:
        iota = mgpu.FragmentedArray.broadcasted_iota
        rows, columns = (iota(integer(32), shape, axis, layout, is_signed=True) for axis in range(2))
        _copy_to_swizzled(source, target, rows, columns, rows < shape[0])

    copy_words(source, target)


def start_small_copy(source: Ref, target: Ref) -> None:
    """Starts to copy a multiple of 16 contiguous bytes. Pallas's minimum is 128 with TMA, and 512 without."""
    size = math.prod(target.shape) * target.dtype.itemsize

    @inline(SOURCE, TARGET)
    def copy_bytes(_: Any, source: Any, target: Any) -> None:
        i32 = integer(32)
        first = arith.muli(arith.remui(mgpu.thread_idx(), mgpu.c(LANES, i32)), mgpu.c(16, i32))
        for start in range(0, size, 16 * LANES):
            offset = arith.addi(first, mgpu.c(start, i32))
            inside = arith.cmpi(arith.CmpIPredicate.ult, offset, mgpu.c(size, i32))
            written = arith.addi(address(target, bits=32), offset)
            read = arith.addi(address(source), arith.extui(integer(64), offset))
            ptx("@$2 cp.async.cg.shared.global [$0], [$1], 16;", "r,l,b", written, read, inside)

    copy_bytes(source, target)


def store_rows(target: Ref, rows: Array, mask: Array, column: Array, values: Array) -> None:
    """Stores target[rows, column:] = values, except masked rows and columns past the width, a multiple of eight."""
    layout = copy_layout(len(rows), values.dtype.itemsize)

    @inline(TARGET, layout.reduce(1), layout.reduce(1), SCALAR, layout)
    def scatter_rows(_: Any, target: Any, rows: Any, mask: Any, column: Any, values: Any) -> None:
        coordinates = _coordinates(target, rows, mask, column, values.shape)
        for place, register in enumerate(values.registers.flat):
            row, start, inside = (_first(coordinate.registers.flat[place]) for coordinate in coordinates)
            pointer = llvm.inttoptr(llvm.PointerType.get(address_space=1), address(target, row, start))
            with mgpu.when(inside):
                llvm.store(register, pointer, alignment=mgpu.bytewidth(register.type))

    scatter_rows(target, rows, mask, column, values)


def fence_loads() -> None:
    """Keeps the compiler from moving later loads from shared memory before this point."""

    @inline()
    def synchronize_warp(_: Any) -> None:
        ptx("bar.warp.sync 0xffffffff;", "~{memory}")

    synchronize_warp()


def _lower_arrival(_: Any, barriers: Any, index: Any) -> tuple[()]:
    address = llvm.ptrtoint(integer(32), barriers[index.registers.item()].get_ptr())
    ptx("cp.async.mbarrier.arrive.noinc.shared.b64 [$0];", "r", address)
    return ()


# `inline_mgpu` takes no barrier, so this is a primitive.
_arrive_p = Primitive("arrive_after_copies")
_arrive_p.multiple_results = True
_arrive_p.def_effectful_abstract_eval(lambda *_: ((), {core._memory_effect}))
lowering.register_lowering_rule(_arrive_p, plgpu.LoweringSemantics.Lane)(_lower_arrival)


def arrive_after_copies(barriers: Ref, index: Int[Array, ""]) -> None:
    """Counts one arrival on barriers[index] once every `cp.async` that this thread has started is done."""
    _arrive_p.bind(barriers, index)
