"""The weights of a saved checkpoint: canonical arrays in a few Orbax checkpoints, and an index of them.

docs/checkpoints.md describes the format. A change that an earlier release would misread needs a new FORMAT_VERSION.
"""

import json
import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_engine.kernels.quantized import Quantized
from jax_engine.model.config_fields import ConfigFields
from jax_engine.model.layers import Linear, Parameters
from jax_engine.weights.folder import ModelFolder
from jax_engine.weights.loading import Convert, Reader
from jax_engine.weights.modules import canonical_names, in_image_encoder, parameters
from jax_engine.weights.naming import Shape
from jax_engine.weights.quantization.matching import Weight
from jax_engine.weights.sources.orbax import PART_ENTRY, start_reading, write_part
from jax_engine.weights.sources.saved_matrix import FLOATS, arrays_of, expected_matrix, index_entry

_INDEX = "weights.json"
_PARTS = "weights"
_PART_BYTES = 2**24  # A part is held in memory whole, so it is written as soon as its modules reach this size.
_FLOAT8 = ("float8_e4m3fn", "float8_e8m0fnu")  # These are stored as their bytes, which every version of Orbax can read.
_DTYPES = {name: jnp.dtype(name) for name in (*FLOATS, *_FLOAT8, "float16", "uint8", "int8", "int32")}


def _stored_type(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return _DTYPES["uint8"] if dtype.name in _FLOAT8 else dtype


def _checksum(array: np.ndarray) -> str:
    """Orbax's storage checks its own index, but not the values."""
    return f"{zlib.crc32(np.ascontiguousarray(array).view(np.uint8).data):08x}"


def is_weights_entry(name: str) -> bool:
    """Whether `write_weights` makes a file or a folder of this name, which is relative to a save's folder."""
    top, _, rest = name.partition("/")
    return name in (_INDEX, _PARTS) or (top == _PARTS and bool(PART_ENTRY.fullmatch(rest)))


def write_weights(folder: Path, modules: Iterable[tuple[str, Linear | Parameters]], quantization: str | None) -> None:
    """`modules` gives each path with its canonical module, and is asked for the next only when there is room."""
    index: dict[str, Any] = {"quantization": quantization, "quantized": {}, "parts": []}
    part: dict[str, np.ndarray] = {}

    def end_part() -> None:
        stored = {name: array.view(_stored_type(array.dtype)) for name, array in part.items()}
        write_part(folder.resolve() / _PARTS / str(len(index["parts"])), stored)
        entries = {
            name: {"dtype": array.dtype.name, "shape": array.shape, "crc32": _checksum(array)}
            for name, array in part.items()
        }
        index["parts"].append(entries)
        part.clear()

    def add(name: str, value: Weight) -> None:
        if isinstance(value, Quantized):
            index["quantized"][name] = index_entry(value)
            part.update({f"{name}.{key}": array for key, array in arrays_of(value).items()})
        else:
            part[name] = value

    for path, module in modules:
        for name, parameter in zip(canonical_names(path, module), parameters(module), strict=True):
            add(name, jax.device_get(parameter.get_value()))
        if sum(array.nbytes for array in part.values()) >= _PART_BYTES:
            end_part()
    if part:
        end_part()
    (folder / _INDEX).write_text(json.dumps(index))


class _Entry(NamedTuple):
    """What the index says about one array."""

    part: int
    dtype: np.dtype[Any]
    shape: Shape
    checksum: str


class SavedCheckpoint:
    """A `Checkpoint` that `write_weights` wrote. Its arrays already have the canonical names and layout."""

    def __init__(self, folder: ModelFolder) -> None:
        self._folder = folder.path.resolve()  # TensorStore refuses a path with ".." in it.
        index = folder.read_json(_INDEX)
        try:
            self.quantization: str | None = index["quantization"]
            self._quantized = {name: ConfigFields(sizes, _INDEX) for name, sizes in index["quantized"].items()}
            self._entries = {
                name: _Entry(part, _DTYPES[entry["dtype"]], tuple(map(int, entry["shape"])), entry["crc32"])
                for part, entries in enumerate(index["parts"])
                for name, entry in entries.items()
            }
        except (AttributeError, KeyError, OverflowError, TypeError, ValueError) as error:
            raise self._damaged(f"{_INDEX} is malformed ({error!r})") from error
        self.stored_bytes = sum(prod(entry.shape) * entry.dtype.itemsize for entry in self._entries.values())
        self._unclaimed = set(self._entries)
        self._parts_not_started = {part: list(entries) for part, entries in enumerate(index["parts"])}
        self._reading: dict[str, Any] = {}  # TensorStore's futures

    def claim(self, path: str, module: Linear | Parameters) -> tuple[Reader, Reader]:
        def reader(reads: Sequence[Callable[[Convert], Weight]]) -> Reader:
            return lambda convert: [read(convert) for read in reads]

        reads = [
            self._claim_weight(name, parameter.shape)
            for name, parameter in zip(canonical_names(path, module), parameters(module), strict=True)
        ]
        first_bias = len(module.weights)
        return reader(reads[:first_bias]), reader(reads[first_bias:])

    def finish(self) -> None:
        """A model that runs without images leaves the encoder unread."""
        if unused := [name for name in self._unclaimed if not in_image_encoder(name)]:
            raise ValueError(f"the checkpoint holds {min(unused)!r}, which config.json has no place for")

    def _damaged(self, reason: str) -> ValueError:
        if not self._folder.exists():
            return ValueError(f"{self._folder.parent} was saved over or removed while it was loading; try again")
        return ValueError(f"{self._folder} is damaged or incomplete: {reason}")

    def _claim_weight(self, name: str, shape: Shape) -> Callable[[Convert], Weight]:
        if name in self._quantized:
            return self._claim_quantized(name, shape)
        read = self._claim_array(name, shape, FLOATS)
        return lambda convert: convert(read())

    def _claim_quantized(self, name: str, shape: Shape) -> Callable[[Convert], Quantized]:
        """The kernels index by the sizes and by the order, so each is checked against the others."""
        inputs = shape[-1]
        entry = self._quantized[name]
        if (stored_inputs := entry.size("inputs")) != inputs:
            raise ValueError(f"the matrix {name!r} has {stored_inputs} inputs, but config.json gives {inputs}")
        try:
            expected = expected_matrix(entry, shape, lambda key: self._entries.get(f"{name}.{key}"))
        except ValueError as error:
            raise self._damaged(f"{name!r} {error}") from error
        reads = {key: self._claim_array(f"{name}.{key}", *array) for key, array in arrays_of(expected).items()}

        def read(_: Convert) -> Quantized:
            arrays: dict[str, Any] = {key: read_array() for key, read_array in reads.items()}
            matrix = replace(expected, **arrays)
            if matrix.order is not None and not 0 <= matrix.order.min() <= matrix.order.max() < inputs:
                raise self._damaged(f"the order of {name!r} is not within its {inputs} inputs")
            return matrix

        return read

    def _claim_array(self, name: str, shape: Shape, dtypes: Sequence[str]) -> Callable[[], np.ndarray]:
        if (entry := self._entries.get(name)) is None:
            raise ValueError(f"the checkpoint lacks {name!r}, which config.json calls for")
        if entry.shape != shape:
            raise ValueError(f"the array {name!r} has shape {entry.shape}, but config.json gives {shape}")
        if entry.dtype.name not in dtypes:
            raise self._damaged(f"{name!r} cannot be {entry.dtype.name}")
        self._unclaimed.discard(name)
        return partial(self._read, name, entry)

    def _read(self, name: str, entry: _Entry) -> np.ndarray:
        """Arrays are saved in the order that they load, so the next part is read while this one is placed."""
        try:
            for part in (entry.part, entry.part + 1):
                self._start_reading(part, self._parts_not_started.pop(part, []))
            if name not in self._reading:  # The quantiser reads a norm again.
                self._start_reading(entry.part, [name])
            array = self._reading.pop(name).result()
        except ValueError as error:
            status = str(error).partition(":")[0]  # The rest runs to a page, and stays in the traceback.
            raise self._damaged(f"a file under {_PARTS}/ is missing or cannot be read ({status})") from error
        if _checksum(array) != entry.checksum:
            raise self._damaged(f"{name!r} in {_PARTS}/{entry.part} fails its checksum")
        return array.view(entry.dtype)

    def _start_reading(self, part: int, names: Sequence[str]) -> None:
        if names:
            expected = {name: (_stored_type(self._entries[name].dtype), self._entries[name].shape) for name in names}
            self._reading |= start_reading(self._folder / _PARTS / str(part), expected)
