"""Gathers and scatters, in which each lane has its own index. Pallas cannot lower these.

The functions that write do so between two barriers, as Mosaic's own stores do.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, memref
from jaxtyping import Bool, Int

from jax_engine.kernels.gpu.inline import SOURCE, TARGET, address, elements, from_elements, inline, integer, ptx
from jax_engine.kernels.gpu.launch import Ref
from jax_engine.kernels.gpu.registers import Layout


def _space(array: Any) -> str:
    return "shared" if mgpu.utils.is_smem_ref(array) else "global"


def _is_nonzero(value: Any) -> Any:
    return arith.cmpi(arith.CmpIPredicate.ne, value, mgpu.c(0, value.type))


def _masked_load(source: Any, indices: Sequence[Any], wanted: Any) -> Any:
    """The last index is added inside the PTX. LLVM would hoist that out of a loop, at a cost in registers."""
    bits = mgpu.bitwidth(source.type.element_type)
    load = f"mov.b{bits} $0, 0; @$3 ld.{_space(source)}.b{bits} $0, [at];"
    instruction = f"{{ .reg .b64 at; mad.wide.u32 at, $2, {bits // 8}, $1; {load} }}"
    constraints = {16: "=&h,l,r,b", 32: "=&r,l,r,b"}[bits]
    value = ptx(instruction, constraints, address(source, *indices[:-1]), indices[-1], wanted, result=integer(bits))
    return arith.bitcast(source.type.element_type, value)


def gather(source: Ref, indices: Sequence[Int[Array, " size"]], mask: Bool[Array, " size"], layout: Layout) -> Array:
    """Loads source[*indices], of 16 or 32 bits. Where the mask is false, it gives zero and reads nothing."""
    result = plgpu.ShapeDtypeStruct(mask.shape, source.dtype, layout)

    @inline(SOURCE, [layout] * len(indices), layout, result=result)
    def gather_elements(_: Any, source: Any, indices: Any, mask: Any) -> Any:
        values = [_masked_load(source, place, wanted) for wanted, *place in elements(mask, *indices)]
        return from_elements(values, result)

    values: Array = gather_elements(source, list(indices), mask)
    return values


def scatter_add(target: Ref, indices: Int[Array, " size"], amounts: Int[Array, " size"], layout: Layout) -> None:
    """target[indices] += amounts, atomically. An index is not used where its amount is zero."""

    @inline(TARGET, layout, layout)
    def add_elements(_: Any, target: Any, indices: Any, amounts: Any) -> None:
        instruction = f"@$0 red.{_space(target)}.add.s32 [$1], $2;"
        bits, constraints = (32, "b,r,r") if _space(target) == "shared" else (64, "b,l,r")
        mgpu.warpgroup_barrier()
        for index, amount in elements(indices, amounts):
            ptx(instruction, constraints, _is_nonzero(amount), address(target, index, bits=bits), amount)
        mgpu.warpgroup_barrier()

    add_elements(target, indices, amounts)


def append(
    lists: Sequence[Ref], length: Ref, values: Sequence[Array], mask: Bool[Array, " size"], layout: Layout
) -> None:
    """Appends the values whose mask is true to lists that many blocks share, in no fixed order.

    The lists must have room. `length` holds one integer, and each lane reserves its slots with one atomic addition.
    """

    @inline([TARGET] * len(lists), TARGET, [layout] * len(lists), layout)
    def append_elements(_: Any, lists: Any, length: Any, values: Any, takes: Any) -> None:
        needed = mgpu.c(0, integer(32))
        for (take,) in elements(takes):
            needed = arith.addi(needed, take)
        mgpu.warpgroup_barrier()
        with mgpu.when(_is_nonzero(needed)):
            slot = ptx("atom.global.add.s32 $0, [$1], $2;", "=r,l,r", address(length), needed, result=integer(32))
            for take, *entry in elements(takes, *values):
                with mgpu.when(_is_nonzero(take)):
                    for value, target in zip(entry, lists, strict=True):
                        memref.store(value, target, [arith.index_cast(ir.IndexType.get(), slot)])
                slot = arith.addi(slot, take)
        mgpu.warpgroup_barrier()

    append_elements(list(lists), length, list(values), mask.astype(jnp.int32))
