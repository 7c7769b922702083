"""FP8: float8_e4m3fn weights, with a scale for the whole tensor, for each output or for each block.

Every method stores them alike but for the scale's name. The methods `fp8` and `fbgemm_fp8` are here too.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from jax_engine.kernels.quantized import GROUP_MULTIPLE, SMALLEST_GROUP, Quantized
from jax_engine.model.config_fields import ConfigFields
from jax_engine.weights.naming import Shape
from jax_engine.weights.quantization.rounding import Rounding
from jax_engine.weights.sources.safetensors import FLOATS, Tensors

FP8 = "F8_E4M3"
Block = tuple[int, int]  # the outputs and the inputs under one scale


def weight_name(tensors: Tensors, module: str) -> str:
    """A stack of experts may be a bare parameter. The names of its scales begin with this name either way."""
    return module if module in tensors else f"{module}.weight"


def claim_fp8_values(tensors: Tensors, name: str, shape: Shape) -> Callable[[], np.ndarray]:
    """The kernels decode FP8 by moving bits, which would turn a NaN into a number. So one is refused here."""
    read_values = tensors.claim(name, shape, [FP8])

    def read() -> np.ndarray:
        values = read_values()
        if values.view(np.int8).max() == 0x7F or values.view(np.uint8).max() == 0xFF:
            raise tensors.error(name, "holds a NaN")
        return values

    return read


def claim_scales(tensors: Tensors, name: str, shapes: dict[Shape, Shape]) -> Callable[[], np.ndarray]:
    """`shapes` maps each shape that writers use to the shape to return. An error names the first."""
    stored = tensors.shape(name) if tensors.shape(name) in shapes else next(iter(shapes))
    read_scales = tensors.claim(name, stored, [*FLOATS, "F8_E8M0"])

    def read() -> np.ndarray:
        scales = read_scales().astype(np.float32).reshape(shapes[stored])
        if not np.isfinite(scales).all():
            raise tensors.error(name, "holds a scale that is not finite")
        return scales

    return read


def shapes_by_tensor(shape: Shape) -> dict[Shape, Shape]:
    """The shapes of one scale for a matrix, or for each matrix of a stack, as `claim_scales` takes them."""
    stack = shape[:-2]
    return {(*outer, *ones): (*outer, 1, 1) for outer in (stack, ()) for ones in ((), (1,), (1, 1))}


@dataclass(frozen=True)
class Fp8Layout:
    """Which weights share a scale. With None, the scale's shape tells whether it is the tensor's or a channel's."""

    sharing: Block | Literal["tensor", "channel"] | None

    @property
    def rounding(self) -> Rounding:
        return Rounding("fp8", self.sharing[1] if isinstance(self.sharing, tuple) else None)

    def claim(self, tensors: Tensors, module: str, shape: Shape, suffix: str = "_scale") -> Callable[[], Quantized]:
        *rows, inputs = shape
        name = weight_name(tensors, module)
        values = claim_fp8_values(tensors, name, shape)
        scales = claim_scales(tensors, name + suffix, self._scale_shapes(shape))
        columns = inputs + -inputs % GROUP_MULTIPLE
        height, width = self.sharing if isinstance(self.sharing, tuple) else (1, inputs)
        group = self.rounding.group_for(inputs)
        groups = np.arange(0, columns, group).clip(max=inputs - 1) // width

        def read() -> Quantized:
            codes = values().view(np.uint8)
            if columns > inputs:
                codes = np.pad(codes, [(0, 0)] * len(rows) + [(0, columns - inputs)])
            stored = scales()
            by_row = stored.take(np.arange(rows[-1]) // height, axis=-2, mode="clip").take(groups, axis=-1)
            return Quantized(
                codes, np.broadcast_to(by_row, (*rows, len(groups))).copy(), None, None, 8, group, inputs, "fp8"
            )

        return read

    def _scale_shapes(self, shape: Shape) -> dict[Shape, Shape]:
        *stack, outputs, inputs = shape
        if isinstance(self.sharing, tuple):
            down = -(-outputs // self.sharing[0])
            across = -(-inputs // self.sharing[1])
            return dict.fromkeys([(*stack, down, across), (*stack, down, 1, across, 1)], (*stack, down, across))
        by_channel = dict.fromkeys([(*stack, outputs, 1), (*stack, outputs)], (*stack, outputs, 1))
        if self.sharing is None:
            return shapes_by_tensor(shape) | by_channel
        return by_channel if self.sharing == "channel" else shapes_by_tensor(shape)


def read_block(fields: ConfigFields, key: str) -> Block:
    block: Any = fields.values.get(key)
    is_pair = isinstance(block, list) and len(block) == 2
    if not is_pair or not all(type(size) is int and 0 < size < 2**31 for size in block) or block[1] % SMALLEST_GROUP:
        raise ValueError(
            f"{key} {block!r:.200} in {fields.place} is not supported; "
            f"it must be two positive integers, the second a multiple of {SMALLEST_GROUP}"
        )
    return block[0], block[1]


@dataclass(frozen=True)
class Fp8:
    """The `Scheme` of a checkpoint whose method is `fp8` or `fbgemm_fp8`."""

    layout: Fp8Layout
    name = "fp8"

    @property
    def rounding(self) -> Rounding:
        return self.layout.rounding

    def holds(self, tensors: Tensors, module: str) -> bool:
        name = weight_name(tensors, module)
        return name in tensors and (tensors.type(name) == FP8 or f"{name}_scale_inv" in tensors)

    def claim(self, tensors: Tensors, module: str, *shape: int) -> Callable[[], Quantized]:
        # In spite of its name, weight_scale_inv multiplies too. Writers use it for blocks, and some for tensors.
        name = weight_name(tensors, module)
        usual = ("_scale_inv", "_scale") if self.layout.sharing else ("_scale", "_scale_inv")
        suffix = next((suffix for suffix in usual if name + suffix in tensors), usual[0])
        return self.layout.claim(tensors, module, shape, suffix)


def read_fp8(fields: ConfigFields) -> Fp8:
    fields.require(fmt="e4m3", store_dtype="fp8", expert_dtype="fp8")
    has_blocks = fields.values.get("weight_block_size") is not None
    return Fp8(Fp8Layout(read_block(fields, "weight_block_size") if has_blocks else None))
