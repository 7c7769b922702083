"""NVIDIA's ModelOpt: FP8, NVFP4, or a mixture of the two in which each weight's type tells which it is."""

from collections.abc import Callable
from dataclasses import dataclass

from jax_engine.kernels.quantized import Quantized
from jax_engine.model.config_fields import ConfigFields
from jax_engine.weights.quantization.fp4 import claim_nvfp4
from jax_engine.weights.quantization.fp8 import FP8, Fp8Layout, weight_name
from jax_engine.weights.quantization.rounding import NVFP4, Rounding
from jax_engine.weights.sources.safetensors import Tensors

# Each value of quant_algo, with its layout if it is FP8.
_ALGORITHMS = {
    "FP8": Fp8Layout(None),
    "FP8_PER_CHANNEL_PER_TOKEN": Fp8Layout(None),
    "FP8_PB_WO": Fp8Layout((128, 128)),
    "NVFP4": None,
    "W4A16_NVFP4": None,
}


@dataclass(frozen=True)
class ModelOpt:
    """The `Scheme` of a ModelOpt checkpoint."""

    fp8: Fp8Layout | None
    has_nvfp4: bool
    name = "modelopt"

    @property
    def rounding(self) -> Rounding | None:
        if self.has_nvfp4:
            return NVFP4
        return self.fp8.rounding if self.fp8 else None

    def holds(self, tensors: Tensors, module: str) -> bool:
        name = weight_name(tensors, module)
        return name in tensors and (tensors.type(name) in (FP8, "U8") or f"{name}_scale" in tensors)

    def claim(self, tensors: Tensors, module: str, *shape: int) -> Callable[[], Quantized]:
        name = weight_name(tensors, module)
        if self.fp8 and (tensors.type(name) == FP8 or not self.has_nvfp4):
            return self.fp8.claim(tensors, module, shape)
        if not self.has_nvfp4:
            raise tensors.error(name, "is quantised, but quant_algo is null")
        return claim_nvfp4(tensors, name, f"{name}_scale", f"{name}_scale_2", shape, divides=False)


def read_modelopt(fields: ConfigFields) -> ModelOpt:
    if "quantization" in fields.values:  # as in hf_quant_config.json
        fields = ConfigFields(fields.values["quantization"], "quantization in ModelOpt's settings")
    if fields.values.get("quant_algo") == "MIXED_PRECISION":
        layers = ConfigFields(fields.values.get("quantized_layers"), f"quantized_layers of {fields.place}")
        layouts = {_read_algorithm(ConfigFields(layer, layers.place)) for layer in layers.values.values()}
    elif fields.values.get("quant_algo") is None:  # Only the KV cache was calibrated.
        layouts = set()
    else:
        layouts = {_read_algorithm(fields)}
    if len(fp8_layouts := layouts - {None}) > 1:
        raise ValueError(f"{fields.place} mixes FP8 by block with other FP8, which is not supported")
    return ModelOpt(next(iter(fp8_layouts), None), has_nvfp4=None in layouts)


def _read_algorithm(fields: ConfigFields) -> Fp8Layout | None:
    layout: Fp8Layout | None = fields.choice("quant_algo", _ALGORITHMS)
    if layout is None:
        fields.require(group_size=16)
    return layout
