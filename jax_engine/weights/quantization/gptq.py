"""GPTQ, as AutoGPTQ and GPTQModel write it. Codes are packed along the inputs, and zero points along the outputs."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from jax_engine.kernels.quantized import Quantized
from jax_engine.model.config_fields import ConfigFields
from jax_engine.weights.quantization.canonical import Grid, canonical, matrix_shape, unpack
from jax_engine.weights.quantization.settings import Rules, read_bits, read_dynamic, read_group, read_layout, refuse
from jax_engine.weights.sources.safetensors import Tensors

# Version 1 stores each zero point less one. GPTQModel subtracts from the whole word, so a zero point of 0 borrows from
# its neighbour, and only adding to the whole word gives both back.
ONE_IN_EACH_CODE = {4: np.uint32(0x11111111), 8: np.uint32(0x01010101)}


@dataclass(frozen=True)
class ModuleSettings:
    """How one module is quantised and stored."""

    grid: Grid
    act_order: bool
    version_1: bool
    by_gptqmodel: bool


@dataclass(frozen=True)
class Gptq:
    """The `Scheme` of a GPTQ checkpoint."""

    settings: Rules[ModuleSettings]
    name = "gptq"
    rounding = None

    def holds(self, tensors: Tensors, module: str) -> bool:
        return f"{module}.qweight" in tensors

    def claim(self, tensors: Tensors, module: str, *shape: int) -> Callable[[], Quantized]:
        outputs, inputs = matrix_shape(module, shape)
        settings = self.settings.find(module)
        grid = settings.grid
        groups = grid.groups(inputs)
        codes = tensors.claim(f"{module}.qweight", (grid.words(inputs), outputs), ["I32"])
        zeros = tensors.claim(f"{module}.qzeros", (groups, grid.words(outputs)), ["I32"])
        scales = tensors.claim(f"{module}.scales", (groups, outputs))
        indexed = f"{module}.g_idx" in tensors or (settings.act_order and groups > 1)
        input_groups = tensors.claim(f"{module}.g_idx", (inputs,), ["I32", "I64"]) if indexed else lambda: None

        def read() -> Quantized:
            words = zeros().view(np.uint32)
            if settings.version_1:
                if not settings.by_gptqmodel:
                    _refuse_overwritten_zeros(module, words, grid.bits)
                words = words + ONE_IN_EACH_CODE[grid.bits]
            points = unpack(words, grid.bits)[:, :outputs]
            return canonical(module, grid, inputs, codes().T, scales().T, points.T, input_groups())

        return read


def _refuse_overwritten_zeros(module: str, words: np.ndarray, bits: int) -> None:
    """AutoGPTQ packs a zero point of 0 as a 32-bit -1, whose ones cover the zero points after it in the word.

    Those are lost, and its own kernels disagree on what to read instead. If a code of all ones is ever followed by
    another value in its word, the writer borrowed as GPTQModel does, and nothing was lost.
    """
    is_ones = unpack(words, bits).reshape(-1, 32 // bits) == 2**bits - 1
    earlier = is_ones[:, :-1]
    following = is_ones[:, 1:]
    if earlier.any() and following[earlier].all():
        raise ValueError(
            f"{module}.qzeros has a zero point of 0 that overwrote its neighbours, as AutoGPTQ's packer does; "
            "quantise the model again with sym=True, or with GPTQModel"
        )


def read_gptq(fields: ConfigFields) -> Gptq:
    return Gptq(read_dynamic(fields, _read_module_settings))


def _read_module_settings(fields: ConfigFields) -> ModuleSettings:
    version = read_layout(fields, ("checkpoint_format", "format"), ("gptq", "gptq_v2"))
    refuse(fields, "is_marlin_format", "rotation", "activation", "adapter")
    fields.require(method="gptq", pack_dtype="int32")
    grid = Grid(read_bits(fields, "bits"), read_group(fields), fields.flag("sym", False))
    meta = fields.values.get("meta")
    by_gptqmodel = isinstance(meta, dict) and "gptqmodel" in str(meta.get("quantizer"))
    return ModuleSettings(grid, fields.flag("desc_act", False), version == "gptq", by_gptqmodel)
