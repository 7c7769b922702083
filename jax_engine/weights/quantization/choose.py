"""Picks the reader that a config.json's quantization_config calls for."""

from collections.abc import Callable
from typing import Protocol

from jax_engine.kernels.quantized import Quantized
from jax_engine.model.config_fields import ConfigFields
from jax_engine.weights.quantization.awq import read_awq
from jax_engine.weights.quantization.compressed_tensors import read_compressed_tensors
from jax_engine.weights.quantization.fp4 import read_mxfp4
from jax_engine.weights.quantization.fp8 import read_fp8
from jax_engine.weights.quantization.gptq import read_gptq
from jax_engine.weights.quantization.modelopt import read_modelopt
from jax_engine.weights.quantization.rounding import Rounding
from jax_engine.weights.sources.safetensors import Tensors


class Scheme(Protocol):
    """A published format of quantised checkpoints, with one checkpoint's settings. Its `module` is a stored name."""

    @property
    def name(self) -> str: ...

    @property
    def rounding(self) -> Rounding | None:
        """How to make dummy weights in this format, if they can be made."""

    def holds(self, tensors: Tensors, module: str) -> bool:
        """Whether the module is stored quantised. Its tensors say so, since configs list the plain ones unevenly."""

    def claim(self, tensors: Tensors, module: str, *shape: int) -> Callable[[], Quantized]:
        """Claims the tensors of the module's weights, and returns a function that reads and checks their values.

        The shape is [outputs, inputs], after the number of experts if they are stacked.
        """


READERS: dict[str, Callable[[ConfigFields], Scheme]] = {
    "gptq": read_gptq,
    "awq": read_awq,
    "compressed-tensors": read_compressed_tensors,
    "fp8": read_fp8,
    "fbgemm_fp8": read_fp8,
    "mxfp4": read_mxfp4,
    **dict.fromkeys(("modelopt", "modelopt_fp4", "modelopt_mixed"), read_modelopt),
}
# These are transformers' defaults for GPTQ and AWQ. If they are wrong for a checkpoint, its tensors' shapes show it.
_DEFAULTS = {"bits": 4, "group_size": 128}


def read_scheme(config: object) -> Scheme:
    fields = ConfigFields(config, "quantization_config")
    read = fields.choice("quant_method", READERS, "modelopt" if "quant_algo" in fields.values else None)
    defaults = _DEFAULTS if read in (read_gptq, read_awq) else {}
    scheme: Scheme = read(ConfigFields({**defaults, **fields.values}, fields.place))
    return scheme
