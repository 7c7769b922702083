"""MXFP4 and NVFP4, whose bytes hold two E2M1 codes just as a `Quantized` does. The method `mxfp4` is here too.

Our table holds twice each code's value, to make integers of them, so one scale of each format is halved.
"""

from collections.abc import Callable
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np

from jax_engine.kernels.quantized import GROUP_MULTIPLE, Quantized
from jax_engine.model.config_fields import ConfigFields
from jax_engine.weights.naming import Shape
from jax_engine.weights.quantization.fp8 import claim_fp8_values, claim_scales, shapes_by_tensor
from jax_engine.weights.quantization.rounding import MXFP4, NVFP4, Rounding
from jax_engine.weights.sources.safetensors import Tensors

_NAN_EXPONENT = 255
# Half of any smaller scale is subnormal in float32, which devices flush to zero. Its weights are below 1e-37.
_LEAST_EXPONENT = 2


def _groups(tensors: Tensors, name: str, inputs: int, size: int) -> int:
    if inputs % size:
        raise tensors.error(name, f"cannot hold the {inputs} inputs that config.json gives in groups of {size}")
    return inputs // size


def claim_mxfp4(tensors: Tensors, codes_name: str, scales_name: str, shape: Shape) -> Callable[[], Quantized]:
    *rows, inputs = shape
    groups = _groups(tensors, codes_name, inputs, 32)
    row_bytes = (groups, 16) if codes_name.endswith("_blocks") else (inputs // 2,)
    codes = tensors.claim(codes_name, (*rows, *row_bytes), ["U8"])
    scales = tensors.claim(scales_name, (*rows, groups), ["U8", "F8_E8M0"])

    def read() -> Quantized:
        exponents = scales().view(np.uint8)
        if exponents.max() == _NAN_EXPONENT:
            raise tensors.error(scales_name, "holds a NaN")
        halved = (np.maximum(exponents, _LEAST_EXPONENT) - 1).view(jnp.float8_e8m0fnu)
        return Quantized(codes().reshape(*rows, -1), halved, None, None, 4, 32, inputs, "fp4")

    return read


def claim_nvfp4(
    tensors: Tensors, codes_name: str, scales_name: str, global_name: str, shape: Shape, divides: bool
) -> Callable[[], Quantized]:
    """If `divides`, the weights are divided by the global scale, and otherwise multiplied."""
    *rows, inputs = shape
    scales = claim_fp8_values(tensors, scales_name, (*rows, _groups(tensors, codes_name, inputs, 16)))
    codes = tensors.claim(codes_name, (*rows, inputs // 2), ["U8"])
    global_scale = claim_scales(tensors, global_name, shapes_by_tensor(shape))
    padding = -inputs % GROUP_MULTIPLE

    def padded(array: np.ndarray, columns_per_item: int) -> np.ndarray:
        return np.pad(array, [(0, 0)] * len(rows) + [(0, padding // columns_per_item)]) if padding else array

    def read() -> Quantized:
        stored = global_scale()
        if divides and (np.abs(stored) < np.finfo(np.float32).tiny).any():
            raise tensors.error(global_name, "is zero, but the weights are to be divided by it")
        # Every row gets its own copy, so matrices with different global scales can be joined.
        coarse = np.broadcast_to(0.5 / stored if divides else 0.5 * stored, (*rows, 1)).copy()
        arrays = (padded(codes(), 2), padded(scales(), 16), None, None)
        return Quantized(*arrays, 4, 16, inputs, "fp4", coarse_scales=coarse, coarse_group=inputs + padding)

    return read


@dataclass(frozen=True)
class PackedFp4Layout:
    """MXFP4 or NVFP4, under the names that compressed-tensors gives their tensors."""

    rounding: Rounding

    def claim(self, tensors: Tensors, module: str, shape: Shape) -> Callable[[], Quantized]:
        names = (f"{module}.weight_packed", f"{module}.weight_scale")
        if self.rounding == NVFP4:
            return claim_nvfp4(tensors, *names, f"{module}.weight_global_scale", shape, divides=True)
        return claim_mxfp4(tensors, *names, shape)


class Mxfp4:
    """The `Scheme` of a checkpoint whose method is `mxfp4`, as gpt-oss's is. Only its experts are quantised."""

    name = "mxfp4"
    rounding = MXFP4._replace(only_experts=True)

    def holds(self, tensors: Tensors, module: str) -> bool:
        return f"{module}_blocks" in tensors or f"{module}_scales" in tensors

    def claim(self, tensors: Tensors, module: str, *shape: int) -> Callable[[], Quantized]:
        return claim_mxfp4(tensors, f"{module}_blocks", f"{module}_scales", shape)


def read_mxfp4(fields: ConfigFields) -> Mxfp4:
    return Mxfp4()
