"""The weights of a saved checkpoint: canonical arrays in a few Orbax checkpoints, and an index of them.

docs/checkpoints.md describes the format. A change that an earlier release would misread needs a new FORMAT_VERSION.
"""

import json
import zlib
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_engine.kernels.quantized import GROUP_MULTIPLE, Quantized
from jax_engine.model.config_fields import ConfigFields
from jax_engine.model.layers import Linear, Parameters
from jax_engine.weights.folder import ModelFolder
from jax_engine.weights.loading import Convert, Reader
from jax_engine.weights.modules import canonical_names, parameters
from jax_engine.weights.naming import Shape
from jax_engine.weights.quantization.matching import Weight
from jax_engine.weights.sources.orbax import PART_ENTRY, start_reading, write_part

_INDEX = "weights.json"
_PARTS = "weights"
_PART_BYTES = 2**24  # A part is held in memory whole, so it is written as soon as its modules reach this size.
_FLOATS = ("bfloat16", "float32")
_DTYPES = {name: jnp.dtype(name) for name in (*_FLOATS, "uint8", "int32")}
_QUANTIZED_ARRAYS = ("codes", "scales", "zeros", "order")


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
        write_part(folder.resolve() / _PARTS / str(len(index["parts"])), part)
        entries = {
            name: {"dtype": array.dtype.name, "shape": array.shape, "crc32": _checksum(array)}
            for name, array in part.items()
        }
        index["parts"].append(entries)
        part.clear()

    def add(name: str, value: Weight) -> None:
        if isinstance(value, Quantized):
            index["quantized"][name] = {key: getattr(value, key) for key in ("bits", "group", "inputs")}
            arrays = {f"{name}.{key}": getattr(value, key) for key in _QUANTIZED_ARRAYS}
            part.update({key: array for key, array in arrays.items() if array is not None})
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
        if self._unclaimed:
            raise ValueError(f"the checkpoint holds {min(self._unclaimed)!r}, which config.json has no place for")

    def _damaged(self, reason: str) -> ValueError:
        if not self._folder.exists():
            return ValueError(f"{self._folder.parent} was saved over or removed while it was loading; try again")
        return ValueError(f"{self._folder} is damaged or incomplete: {reason}")

    def _claim_weight(self, name: str, shape: Shape) -> Callable[[Convert], Weight]:
        if name in self._quantized:
            return self._claim_quantized(name, shape)
        read = self._claim_array(name, shape, _FLOATS)
        return lambda convert: convert(read())

    def _claim_quantized(self, name: str, shape: Shape) -> Callable[[Convert], Quantized]:
        """The kernels index by these sizes and by the order, so each is checked against the others."""
        *rows, inputs = shape
        bits, group, stored_inputs = (self._quantized[name].size(key) for key in ("bits", "group", "inputs"))
        if stored_inputs != inputs:
            raise ValueError(f"the matrix {name!r} has {stored_inputs} inputs, but config.json gives {inputs}")
        has_zeros = f"{name}.zeros" in self._entries
        has_order = f"{name}.order" in self._entries
        # With an order, each group may be padded, so there can be more columns than the inputs alone would need.
        order_length = prod(self._entries[f"{name}.order"].shape[-1:]) if has_order else inputs
        columns = -(-max(order_length, inputs) // GROUP_MULTIPLE) * GROUP_MULTIPLE
        if bits not in (4, 8) or group % GROUP_MULTIPLE or not rows:
            raise self._damaged(f"{name!r} cannot have {bits} bits in groups of {group}")
        by_group = (*rows, -(-columns // group))
        codes = self._claim_array(f"{name}.codes", (*rows, columns * bits // 8), ["uint8"])
        scales = self._claim_array(f"{name}.scales", by_group, _FLOATS)
        zeros = self._claim_array(f"{name}.zeros", by_group, ["uint8"]) if has_zeros else None
        order = self._claim_array(f"{name}.order", (*rows[:-1], columns), ["int32"]) if has_order else None

        def read(_: Convert) -> Quantized:
            matrix = Quantized(codes(), scales(), zeros and zeros(), order and order(), bits, group, inputs)
            if has_order and not 0 <= matrix.order.min() <= matrix.order.max() < inputs:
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
        return array

    def _start_reading(self, part: int, names: Sequence[str]) -> None:
        if names:
            expected = {name: (self._entries[name].dtype, self._entries[name].shape) for name in names}
            self._reading |= start_reading(self._folder / _PARTS / str(part), expected)
