"""Picks the reader that a config.json's quantization_config calls for."""

from collections.abc import Callable
from typing import Protocol

from jax_engine.kernels.quantized import Quantized
from jax_engine.model.config_fields import ConfigFields
from jax_engine.weights.quantization.awq import read_awq
from jax_engine.weights.quantization.compressed_tensors import read_compressed_tensors
from jax_engine.weights.quantization.gptq import read_gptq
from jax_engine.weights.sources.safetensors import Tensors


class Scheme(Protocol):
    """A published format of quantised checkpoints, with one checkpoint's settings. Its `module` is a stored name."""

    @property
    def name(self) -> str: ...

    def holds(self, tensors: Tensors, module: str) -> bool:
        """Whether the module is stored quantised. Its tensors say so, since configs list the plain ones unevenly."""

    def claim(self, tensors: Tensors, module: str, outputs: int, inputs: int) -> Callable[[], Quantized]:
        """Claims all the module's tensors but its bias, and returns a function that reads and checks their values."""


READERS: dict[str, Callable[[ConfigFields], Scheme]] = {
    "gptq": read_gptq,
    "awq": read_awq,
    "compressed-tensors": read_compressed_tensors,
}
# These are transformers' defaults for GPTQ and AWQ. If they are wrong for a checkpoint, its tensors' shapes show it.
_DEFAULTS = {"bits": 4, "group_size": 128}


def read_scheme(config: object) -> Scheme:
    fields = ConfigFields(config, "quantization_config")
    return fields.choice("quant_method", READERS)(ConfigFields({**_DEFAULTS, **fields.values}, fields.place))
