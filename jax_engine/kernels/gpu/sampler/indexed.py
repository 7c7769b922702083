"""Accesses to memory in which each lane has its own index. Pallas lowers none, so they are written in Mosaic's MLIR.

The tests' interpreter has a twin of each inlined function, which it finds by name. Like Mosaic's own stores, those
that write lie between two barriers.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, memref
from jaxlib.mlir.dialects import vector as vector_dialect
from jaxtyping import Bool, Int

from jax_engine.kernels.gpu.launch import Ref
from jax_engine.kernels.gpu.sampler.vectors import Vector

_GLOBAL = 1  # LLVM's number for that state space
# JAX 0.11 takes every reference to be written, and does not mind.
_READ_ONLY = plgpu.RefType(**({"write": False} if hasattr(plgpu.RefType, "write") else {}))


def _elements(*arrays: Any) -> Iterator[tuple[Any, ...]]:
    """For each element that a lane holds, its value in each array."""
    for registers in zip(*(array.registers.flat for array in arrays), strict=True):
        for place in range(registers[0].type.shape[0]):
            yield tuple(vector_dialect.extract(register, [], [place]) for register in registers)


def _from_elements(elements: Sequence[Any], like: Any, dtype: DTypeLike) -> Any:
    run = like.layout.vector_length
    register_type = ir.VectorType.get((run,), elements[0].type)
    registers = np.empty(like.registers.shape, object)
    for place in range(registers.size):
        registers.flat[place] = vector_dialect.from_elements(register_type, elements[place * run : (place + 1) * run])
    return mgpu.FragmentedArray(_registers=registers, _layout=like.layout, _is_signed=utils.is_signed(dtype))


def _index(value: Any) -> Any:
    return arith.index_cast(ir.IndexType.get(), value)


def _is_nonzero(value: Any) -> Any:
    return arith.cmpi(arith.CmpIPredicate.ne, value, mgpu.c(0, value.type))


def _address(ref: Any, index: Any) -> Any:
    """Of an element of a one-dimensional array, in its own state space."""
    address = utils.getelementptr(utils.memref_ptr(ref), [index], ref.type.element_type)
    return address if utils.is_smem_ref(ref) else llvm.addrspacecast(llvm.PointerType.get(_GLOBAL), address)


def gather(
    vector: Vector, ref: Ref, indices: Sequence[Int[Array, " size"]], mask: Bool[Array, " size"], other: float
) -> Array:
    """ref[*indices] where the mask is set. Elsewhere it is `other`, and the indices are not used."""
    result = plgpu.ShapeDtypeStruct((vector.size,), ref.dtype, vector.layout)

    def load_each(_: Any, source: Any, *indices: Any) -> Any:
        values = [memref.load(source, [_index(index) for index in place]) for place in _elements(*indices)]
        return _from_elements(values, indices[0], result.dtype)

    load = plgpu.inline_mgpu(arg_types=(_READ_ONLY, *[vector.layout] * len(indices)), return_type=result)(load_each)
    return jnp.where(mask, load(ref, *(jnp.where(mask, index, 0) for index in indices)), other)


def scatter_add(vector: Vector, ref: Ref, indices: Int[Array, " size"], amounts: Int[Array, " size"]) -> None:
    """ref[indices] += amounts, atomically. An index is not used where its amount is zero."""

    def add_each(_: Any, target: Any, indices: Any, amounts: Any) -> None:
        space, constraints = ("shared", "b,r,r") if utils.is_smem_ref(target) else ("global", "b,l,r")
        instruction = f"@$0 red.{space}.add.s32 [$1], $2;"
        mgpu.warpgroup_barrier()
        for index, amount in _elements(indices, amounts):
            operands = [_is_nonzero(amount), _address(target, index), amount]
            llvm.inline_asm(ir.Type.parse("!llvm.void"), operands, instruction, constraints, has_side_effects=True)
        mgpu.warpgroup_barrier()

    plgpu.inline_mgpu(arg_types=(plgpu.RefType(), vector.layout, vector.layout))(add_each)(ref, indices, amounts)


def append(
    vector: Vector, length: Ref, mask: Bool[Array, " size"], lists: Sequence[Ref], values: Sequence[Array]
) -> None:
    """Adds the masked values to the ends of lists that many blocks share, in no fixed order. They must have room.

    `length` holds one integer. Each lane reserves all the slots that it needs with one atomic addition to it.
    """

    def append_each(_: Any, length: Any, takes: Any, lists: Any, values: Any) -> None:
        zero = needed = mgpu.c(0, takes.mlir_dtype)
        for (take,) in _elements(takes):
            needed = arith.addi(needed, take)
        mgpu.warpgroup_barrier()
        with mgpu.when(_is_nonzero(needed)):
            operands = [_address(length, zero), needed]
            instruction = "atom.global.add.s32 $0, [$1], $2;"
            slot: Any = llvm.inline_asm(needed.type, operands, instruction, "=r,l,r", has_side_effects=True)
            for take, *entry in _elements(takes, *values):
                with mgpu.when(_is_nonzero(take)):
                    for value, target in zip(entry, lists, strict=True):
                        memref.store(value, target, [_index(slot)])
                slot = arith.addi(slot, take)
        mgpu.warpgroup_barrier()

    types = plgpu.RefType(), vector.layout, [plgpu.RefType()] * len(lists), [vector.layout] * len(lists)
    plgpu.inline_mgpu(arg_types=types)(append_each)(length, mask.astype(jnp.int32), list(lists), list(values))
