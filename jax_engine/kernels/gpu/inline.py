"""Inline code for what Pallas cannot lower: a function that emits MLIR for one lane's registers.

The tests' interpreter cannot run such a function. It runs the NumPy function of the same name in
tests/kernels/interpreter/twins.py, so the two must be renamed together.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, vector

SCALAR = plgpu.Layout.WG_SPLAT(())
# JAX 0.11 has no `write` flag. It treats every reference as written, which does no harm there.
SOURCE = plgpu.RefType(**({"write": False} if hasattr(plgpu.RefType, "write") else {}))
TARGET = plgpu.RefType()


def inline(*arguments: Any, result: Any = None) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Makes a function callable in a kernel. Each argument is an array's layout, or a ref's SOURCE or TARGET."""
    decorator: Callable[..., Callable[..., Any]] = plgpu.inline_mgpu(arg_types=arguments, return_type=result)
    return decorator


def integer(bits: int) -> Any:
    return ir.IntegerType.get_signless(bits)


def ptx(instruction: str, constraints: str, *operands: Any, result: Any = None) -> Any:
    """Emits inline PTX that is marked as having side effects, so that LLVM neither drops nor moves it."""
    result = ir.Type.parse("!llvm.void") if result is None else result
    return llvm.inline_asm(result, list(operands), instruction, constraints, has_side_effects=True)


def address(array: Any, *indices: Any, bits: int = 64) -> Any:
    """The address of array[*indices], in the array's PTX state space. Shared memory needs only 32 bits."""
    strides, _ = array.type.get_strides_and_offset()
    total = llvm.ptrtoint(integer(64), mgpu.utils.memref_ptr(array))
    for index, stride in zip(indices, strides, strict=False):
        size = mgpu.c(stride * mgpu.bytewidth(array.type.element_type), integer(64))
        total = arith.addi(total, arith.muli(arith.extui(integer(64), index), size))
    return total if bits == 64 else arith.trunci(integer(bits), total)


def elements(*arrays: Any) -> Iterator[tuple[Any, ...]]:
    """For each element that a lane holds, yields a tuple of its values in the arrays."""
    for registers in zip(*(array.registers.flat for array in arrays), strict=True):
        for place in range(registers[0].type.shape[0]):
            yield tuple(vector.extract(register, [], [place]) for register in registers)


def from_elements(values: Sequence[Any], result: Any) -> Any:
    """Builds an array with the shape, type and layout of `result`, from the values that a lane holds."""
    layout = result.layout.to_mgpu()
    run = layout.vector_length
    register_type = ir.VectorType.get((run,), values[0].type)
    registers = np.empty(layout.registers_shape(result.shape), object)
    for place in range(registers.size):
        registers.flat[place] = vector.from_elements(register_type, values[place * run : (place + 1) * run])
    return mgpu.FragmentedArray(_registers=registers, _layout=layout, _is_signed=mgpu.utils.is_signed(result.dtype))
