"""Writes what a GGUF file's metadata describes as transformers' config and tokenizer files, in a temporary folder."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from jax_engine.model.families import read_architecture
from jax_engine.model.families.gguf import gguf_family
from jax_engine.model.families.gguf.common import ROPE_TENSORS, GgufFamily, Metadata
from jax_engine.weights.sources.gguf.blocks import FLOAT_TYPES
from jax_engine.weights.sources.gguf.header import Header, StoredTensor, read_header
from jax_engine.weights.sources.gguf.temporary import folder_for
from jax_engine.weights.sources.gguf.tokenizer import StoredTokenizer

_SAMPLING_KEYS = {"temp": "temperature", "penalty_repeat": "repetition_penalty"}
_SAMPLING_KEYS |= {key: key for key in ("top_k", "top_p", "min_p")}
_DTYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_MAX_ROPE_FACTORS = 2**15


def _rope_factors(tensor: StoredTensor) -> list[float]:
    if tensor.type not in FLOAT_TYPES or len(tensor.shape) > 1 or not 0 < tensor.shape[0] <= _MAX_ROPE_FACTORS:
        raise ValueError(f"the tensor {tensor.name!r} in {tensor.file} must hold a float for each frequency")
    return [float(factor) for factor in tensor.read_floats()]


def _config(header: Header, family: GgufFamily) -> dict[str, Any]:
    file = str(header.files[0])
    shapes = {name: tensor.shape for name, tensor in header.tensors.items()}
    factors = {name: _rope_factors(header.tensors[name]) for name in ROPE_TENSORS if name in header.tensors}
    config = family.config(Metadata(header.metadata, file, shapes, factors))
    try:
        config["architectures"] = [read_architecture(config).class_name]
    except ValueError as error:
        raise ValueError(f"{file} describes a model that cannot be run; in transformers' terms, {error}") from error
    if header.is_quantized:
        return config | {"dtype": "bfloat16", "quantization_config": {"quant_method": "gguf"}}
    matrix_types = Counter(tensor.type for tensor in header.tensors.values() if len(tensor.shape) > 1)
    narrow_types = [name for name, _ in matrix_types.most_common() if name != "F32"]  # Routers are always F32.
    return config | {"dtype": _DTYPES[narrow_types[0] if narrow_types else "F32"]}


class GgufModel:
    """An opened GGUF file. Its `folder` lasts as long as it does."""

    def __init__(self, files: Sequence[Path]) -> None:
        header = read_header(files)
        metadata = header.metadata
        family = gguf_family(metadata, str(files[0]))
        tokenizer = StoredTokenizer(metadata, str(files[0]))
        ends = tokenizer.end_token_ids()
        token_ids = {"bos_token_id": tokenizer.token_id("bos"), "eos_token_id": ends}
        sampling = {name: metadata.get(f"general.sampling.{key}") for key, name in _SAMPLING_KEYS.items()}
        contents = {
            "config.json": _config(header, family) | token_ids,
            "generation_config.json": token_ids
            | {name: value for name, value in sampling.items() if value is not None},
        }
        # It matters only if no other tokenizer is given.
        self.tokenizer_refusal: str | None = None
        try:
            contents |= {
                "tokenizer.json": tokenizer.tokenizer_json(family.special_tokens, family.strips_after_markers),
                "tokenizer_config.json": tokenizer.config_json(),
            }
        except ValueError as error:
            self.tokenizer_refusal = f"{error}; set `tokenizer` to the model that it was made from"
        self.folder = folder_for(self)
        for name, content in contents.items():
            (self.folder / name).write_text(json.dumps(content, ensure_ascii=False), encoding="utf-8")
        # A vocabulary takes tens of megabytes as Python's objects.
        kept = {key: value for key, value in metadata.items() if not key.startswith("tokenizer.")}
        self.header = replace(header, metadata=kept)
