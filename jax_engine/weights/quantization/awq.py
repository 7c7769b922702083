"""AWQ in its GEMM layout. Codes and zero points are both packed along the outputs, eight to a word."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from jax_engine.kernels.quantized import Quantized
from jax_engine.model.config_fields import ConfigFields
from jax_engine.weights.quantization.canonical import Grid, canonical, matrix_shape, pack
from jax_engine.weights.quantization.settings import Rules, read_bits, read_dynamic, read_group, read_layout, refuse
from jax_engine.weights.sources.safetensors import Tensors

OUTPUTS_IN_A_WORD = (0, 2, 4, 6, 1, 3, 5, 7)  # the order in which a word holds eight outputs, from its lowest bits up


@dataclass(frozen=True)
class Awq:
    """The `Scheme` of an AWQ checkpoint."""

    grids: Rules[Grid]
    name = "awq"
    rounding = None

    def holds(self, tensors: Tensors, module: str) -> bool:
        return f"{module}.qweight" in tensors

    def claim(self, tensors: Tensors, module: str, *shape: int) -> Callable[[], Quantized]:
        outputs, inputs = matrix_shape(module, shape)
        grid = self.grids.find(module)
        codes = tensors.claim(f"{module}.qweight", (inputs, grid.words(outputs)), ["I32"])
        zeros = tensors.claim(f"{module}.qzeros", (grid.groups(inputs), grid.words(outputs)), ["I32"])
        scales = tensors.claim(f"{module}.scales", (grid.groups(inputs), outputs))

        def read() -> Quantized:
            packed = pack(_unpack_by_output(codes())[:outputs], grid.bits)
            return canonical(module, grid, inputs, packed, scales().T, _unpack_by_output(zeros())[:outputs])

        return read


def _unpack_by_output(words: np.ndarray) -> np.ndarray:
    """One uint8 for each code, with a row for each output."""
    words = np.ascontiguousarray(words.T)
    codes = np.empty((len(words) * 8, words.shape[1]), np.uint8)
    for position, output in enumerate(OUTPUTS_IN_A_WORD):
        codes[output::8] = (words >> 4 * position).astype(np.uint8) & 15
    return codes


def read_awq(fields: ConfigFields) -> Awq:
    return Awq(read_dynamic(fields, _read_grid))


def _read_grid(fields: ConfigFields) -> Grid:
    read_layout(fields, ("version", "checkpoint_format", "format"), ("gemm",))
    # Other values of `backend` only name a kernel, but this one also changes how the tensors are stored.
    if fields.values.get("backend") == "llm-awq":
        raise ValueError(f"backend 'llm-awq' in {fields.place} is not supported; only AWQ's GEMM layout is")
    refuse(fields, "rotation", "activation", "adapter")
    fields.require(method="awq", pack_dtype="int32")
    return Grid(read_bits(fields, "bits", (4,)), read_group(fields), symmetric=not fields.flag("zero_point", True))
