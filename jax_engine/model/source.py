"""Decides where a model's weights come from, and in what form they will be kept."""

from dataclasses import dataclass

import jax

from jax_engine.model.checkpoint import Checkpoint
from jax_engine.model.decoder import Decoder
from jax_engine.model.dummy import DummyCheckpoint
from jax_engine.model.families import FAMILIES
from jax_engine.model.folder import ModelFolder
from jax_engine.model.loading import weight_bytes
from jax_engine.model.schemes.choose import read_scheme
from jax_engine.model.tensors import Tensors

_BITS = {"int8": 8, "int4": 4}


@dataclass(frozen=True)
class Source:
    checkpoint: Checkpoint | DummyCheckpoint
    quantization: str | None
    bits: int | None  # to quantise to while loading
    expected_bytes: int  # near enough to size the pool before anything is read


def open_weights(folder: ModelFolder, model: Decoder, quantization: str | None, dummy: bool) -> Source:
    described = folder.read_json("config.json").get("quantization_config")
    scheme = None if described is None else read_scheme(described)
    if quantization not in ((None, scheme.name) if scheme else (None, *_BITS)):
        stored = f"is already quantised with {scheme.name}" if scheme else "has no quantization_config"
        raise ValueError(f"quantization is {quantization!r}, but this checkpoint {stored}")
    if scheme and dummy:
        raise ValueError("load_format='dummy' takes no quantization_config; remove it and set quantization instead")
    files = [] if dummy else folder.weight_files()
    names, tied_head = FAMILIES[model.architecture.family].names, model.architecture.tied_head
    checkpoint = DummyCheckpoint() if dummy else Checkpoint(Tensors(files), names, scheme, tied_head)
    if scheme:
        return Source(checkpoint, scheme.name, None, sum(file.stat().st_size for file in files))
    if quantization:
        bits = _BITS[quantization]
        return Source(
            checkpoint, quantization, bits, sum(leaf.size for leaf in jax.tree.leaves(model)) * (bits + 1) // 8
        )
    return Source(checkpoint, None, None, weight_bytes(model))
