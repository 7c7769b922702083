"""Writes canonical weights as transformers' safetensors files. It undoes what assembly.py does on the way in."""

import json
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import Any

import jax
import numpy as np
from huggingface_hub.constants import SAFETENSORS_INDEX_FILE, SAFETENSORS_SINGLE_FILE
from safetensors import SafetensorError
from safetensors.numpy import save_file

from jax_engine.kernels.quantized import Quantized, dequantize
from jax_engine.model.architecture import Architecture
from jax_engine.model.layers import Linear, Parameters
from jax_engine.weights.assembly import joined_rows
from jax_engine.weights.modules import expert_count, parameters
from jax_engine.weights.naming import Destination
from jax_engine.weights.transformers_names import saved_tensors

SHARD_BYTES = 2**30  # A shard is held in memory whole. One tensor that is larger has a shard to itself.

NamedArray = tuple[str, np.ndarray]


def write_safetensors(file: Path, tensors: Mapping[str, np.ndarray]) -> None:
    file.touch()
    mode = file.stat().st_mode  # The library makes a file that only its owner can read.
    try:
        save_file({name: np.asarray(array, order="C") for name, array in tensors.items()}, file, {"format": "pt"})
    except SafetensorError as error:
        raise OSError(f"cannot write {file}: {error}") from error
    file.chmod(mode)


def write_shards(folder: Path, tensors: Iterable[NamedArray]) -> None:
    """Writes one file, or several with their index. `tensors` is asked for the next only when there is room."""
    written: list[list[str]] = []  # each shard's names
    shard: dict[str, np.ndarray] = {}
    shard_bytes = total_bytes = 0

    def end_shard() -> None:
        write_safetensors(folder / str(len(written)), shard)
        written.append(list(shard))
        shard.clear()

    for name, array in tensors:
        if shard and shard_bytes + array.nbytes > SHARD_BYTES:
            end_shard()
            shard_bytes = 0
        shard[name] = array
        shard_bytes += array.nbytes
        total_bytes += array.nbytes
    end_shard()
    count = len(written)
    weight_map: dict[str, str] = {}
    for index, names in enumerate(written):
        file = f"model-{index + 1:05}-of-{count:05}.safetensors" if count > 1 else SAFETENSORS_SINGLE_FILE
        (folder / str(index)).rename(folder / file)
        weight_map |= dict.fromkeys(names, file)
    if count > 1:
        content = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
        (folder / SAFETENSORS_INDEX_FILE).write_text(f"{json.dumps(content, indent=2)}\n")


def stored_tensors(
    architecture: Architecture, modules: Iterable[tuple[str, Linear | Parameters]], dtype: str
) -> Iterator[NamedArray]:
    """The tensors of these filled modules, as transformers names and shapes them. Quantised ones expand to `dtype`."""
    blocks_by_name: dict[str, dict[int, np.ndarray]] = {}  # of a tensor that several modules share, by their first row
    for path, module in modules:
        values = [_floats(jax.device_get(parameter.get_value()), dtype) for parameter in parameters(module)]
        for name, destination in saved_tensors(architecture, path, module):
            tensor = _stored(module, values, destination)
            if rows := destination.head_rows:
                blocks = blocks_by_name.setdefault(name, {})
                blocks[rows.start] = tensor
                if sum(block.shape[1] for block in blocks.values()) < rows.total:
                    continue
                tensor = np.concatenate([blocks[start] for start in sorted(blocks)], axis=1)
                del blocks_by_name[name]
            yield name, np.ascontiguousarray(tensor).reshape(destination.stored_shape)


@partial(jax.jit, static_argnames="dtype")
def _expanded(matrix: Quantized, dtype: str) -> jax.Array:
    return dequantize(matrix).astype(dtype)


def _floats(value: Any, dtype: str) -> np.ndarray:
    if not isinstance(value, Quantized):
        return np.asarray(value)
    if len(value.shape) == 2:
        return np.asarray(_expanded(value, dtype))
    return np.stack([_floats(jax.tree.map(itemgetter(expert), value), dtype) for expert in range(value.shape[0])])


def _stored(module: Linear | Parameters, values: list[np.ndarray], destination: Destination) -> np.ndarray:
    """Joins and transposes the parameters that one tensor holds."""
    expert = destination.expert
    # An expert is copied, so that it does not keep its whole stack in memory.
    pieces = [values[index] if expert is None else values[index][expert].copy() for index in destination.indices]
    tensor = pieces[0]
    if len(pieces) > 1:
        axis = 1 if expert_count(module) and expert is None else 0
        tensor = np.empty(destination.shape, tensor.dtype)
        widths = [piece.shape[axis] for piece in pieces]
        for rows, piece in zip(joined_rows(widths, destination.turns), pieces, strict=True):
            tensor[(*[slice(None)] * axis, rows)] = piece
    return tensor.mT if destination.transposed else tensor
