"""How llama.cpp's converter stores each family: what its metadata means, and its tensors' names and order."""

from collections.abc import Mapping
from typing import Any

from jax_engine.model.config_fields import ConfigFields
from jax_engine.model.families.gguf import deepseek, gemma, granite, llama, qwen
from jax_engine.model.families.gguf.common import GgufFamily, Metadata

# By the value of general.architecture.
GGUF_FAMILIES = dict(
    sorted((llama.FAMILIES | qwen.FAMILIES | gemma.FAMILIES | granite.FAMILIES | deepseek.FAMILIES).items())
)


def gguf_family(metadata: Mapping[str, Any], file: str) -> GgufFamily:
    fields = ConfigFields(metadata, file)
    if metadata.get("general.architecture") == "clip":
        raise ValueError(f"{file} is a model's image tower (mmproj), which is not used; give the model's own file")
    fields.require(**{"general.type": "model", "prism.hadamard.version": None})
    family: GgufFamily = fields.choice("general.architecture", GGUF_FAMILIES)
    return family


def draft_layers(metadata: Mapping[str, Any], file: str) -> range:
    """The numbers of the layers after the model's last, which predict further tokens and are never read."""
    counts = Metadata(metadata, file, shapes={}, rope_factors={})
    return range(counts.layers, counts.layers + counts.draft_layers)
