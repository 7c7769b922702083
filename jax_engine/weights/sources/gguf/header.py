"""Reads the header of a GGUF file, or those of all the parts of a split one, and checks it against the files' sizes."""

import math
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from jax_engine.core import checks
from jax_engine.weights.sources.gguf.blocks import BLOCK_TYPES, FLOAT_TYPES
from jax_engine.weights.sources.lfs import refuse_lfs_pointer

# Real headers take about 15 MB, for lists of up to 520,000 merges and a few thousand tensors.
_MAX_HEADER_BYTES = 2**28
_MAX_LIST_ITEMS = 2**22  # in all the lists together
_MAX_KEYS = 2**14
_MAX_TENSORS = 2**16
_MAX_AXES = 4
_MAX_NAME_LENGTH = 256
_LENGTH = struct.Struct("<Q")


@dataclass(frozen=True)
class StoredTensor:
    """Where a tensor's bytes are. Its shape is in NumPy's order, which is the reverse of the file's."""

    file: Path
    name: str
    type: str
    shape: tuple[int, ...]
    offset: int
    size: int  # in bytes

    def read_bytes(self, start: int, stop: int) -> np.ndarray:
        """The file is not mapped, since its pages would count as a second copy of the weights."""
        data = np.fromfile(self.file, np.uint8, stop - start, offset=self.offset + start)
        if len(data) < stop - start:
            raise ValueError(f"{self.file} was cut short while the tensor {self.name!r} was being read")
        return data

    def read_floats(self) -> np.ndarray:
        return self.read_bytes(0, self.size).view(FLOAT_TYPES[self.type]).reshape(self.shape)


@dataclass(frozen=True)
class Header:
    """A model's metadata, and its tensors by name."""

    files: Sequence[Path]  # The first holds the metadata.
    metadata: Mapping[str, Any]
    tensors: Mapping[str, StoredTensor]

    @property
    def is_quantized(self) -> bool:
        return any(tensor.type in BLOCK_TYPES for tensor in self.tensors.values())


class _Reader(gguf.GGUFReader):
    """The library's reader, made quick on a vocabulary and wary of counts.

    The library takes seconds to make an array for each token, and believes any count. It has no option for either, so
    its private methods are overridden, and pyproject.toml pins its version.
    """

    def __init__(self, file: Path) -> None:
        self.tensor_fields: list[gguf.ReaderField] = []
        self._list_items = 0
        super().__init__(file)

    def _check_end(self, end: int) -> None:
        if end > len(self.data):
            raise ValueError(f"its header runs past the end of its {len(self.data)} bytes")
        if end > _MAX_HEADER_BYTES:
            raise ValueError(f"its header is longer than the limit of {_MAX_HEADER_BYTES} bytes")

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        if self.byte_order == "S":
            raise ValueError("it is big-endian")
        self._check_end(offset + int(count) * np.dtype(dtype).itemsize)
        return np.frombuffer(self.data, dtype, int(count), offset)

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        """Reads a list as one part, where the library makes an array for each item."""
        if raw_type != gguf.GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        item_type = gguf.GGUFValueType(self._get(orig_offs, np.uint32)[0])
        count = int(self._get(orig_offs + 4, np.uint64)[0])
        start = orig_offs + 12
        self._list_items += count
        if self._list_items > _MAX_LIST_ITEMS:
            raise ValueError(f"its header has a list of {count} items, and the limit is {_MAX_LIST_ITEMS} in all lists")
        if item_type == gguf.GGUFValueType.ARRAY:
            raise ValueError("its header has a list of lists")
        if item_type == gguf.GGUFValueType.STRING:
            items, end = self._strings(start, count)
        else:
            numbers = self._get(start, self.gguf_scalar_to_np[item_type], count)
            items = numbers.tolist()
            end = start + numbers.nbytes
        return end - orig_offs, [items], [0], [gguf.GGUFValueType.ARRAY, item_type]

    def _strings(self, offset: int, count: int) -> tuple[list[str], int]:
        data = self.data[:_MAX_HEADER_BYTES].data
        size = len(data)
        strings = []
        for _ in range(count):
            start = offset + _LENGTH.size
            offset = start + _LENGTH.unpack_from(data, offset)[0] if start <= size else start
            if offset > size:
                break
            strings.append(str(data[start:offset], "utf-8", "replace"))
        self._check_end(offset)
        return strings, offset

    def _build_fields(self, offs: int, count: int) -> int:
        if count > _MAX_KEYS:
            raise ValueError(f"it claims {count} keys, and the limit is {_MAX_KEYS}")
        return super()._build_fields(offs, count)

    def _build_tensor_info(self, offs: int, count: int) -> Any:
        if count > _MAX_TENSORS:
            raise ValueError(f"it claims {count} tensors, and the limit is {_MAX_TENSORS}")
        return super()._build_tensor_info(offs, count)

    def _build_tensors(self, start_offs: int, fields: list[gguf.ReaderField]) -> None:
        self.tensor_fields = fields


def _value(field: gguf.ReaderField) -> Any:
    part = field.parts[field.data[0]]
    if field.types[0] == gguf.GGUFValueType.ARRAY:
        return part
    if field.types[0] == gguf.GGUFValueType.STRING:
        return part.tobytes().decode(errors="replace")
    # The shortest decimal that rounds to a float32 is nearly always the number that the model's own config had.
    return float(str(part[0])) if field.types[0] == gguf.GGUFValueType.FLOAT32 else part[0].item()


def _type_name(number: int) -> str:
    return next((known.name for known in gguf.GGMLQuantizationType if known == number), f"number {number}")


def _stored_tensor(file: Path, reader: _Reader, field: gguf.ReaderField) -> StoredTensor:
    *_, axes, type_number, offset = field.parts
    if len(field.name) > _MAX_NAME_LENGTH:
        raise ValueError(f"{file} is damaged: a tensor is named {checks.shown(field.name)}")
    place = f"the tensor {field.name!r} in {file}"
    type_name = _type_name(int(type_number[0]))
    if type_name not in FLOAT_TYPES and type_name not in BLOCK_TYPES:
        supported = ", ".join([*FLOAT_TYPES, *BLOCK_TYPES])
        raise ValueError(f"{place} has type {type_name}, which is not supported; these are: {supported}")
    if not 0 < len(axes) <= _MAX_AXES:
        raise ValueError(f"{place} has {len(axes)} axes")
    shape = tuple(reversed(axes.tolist()))
    block_weights, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type_name]]
    if shape[-1] % block_weights:
        raise ValueError(f"{place} has shape {shape}, but the rows of {type_name} are blocks of {block_weights}")
    start = int(reader.data_offset) + int(offset[0])
    size = math.prod(shape) // block_weights * block_bytes
    if start + size > len(reader.data):
        raise ValueError(
            f"{file} is damaged or incomplete: the tensor {field.name!r} of shape {shape} would end at "
            f"byte {start + size}, and the file has {len(reader.data)}"
        )
    return StoredTensor(file, field.name, type_name, shape, start, size)


def _check_start(file: Path) -> None:
    """A failed download often leaves some text under the model's name."""
    refuse_lfs_pointer(file)
    with file.open("rb") as opened:
        start = opened.read(32)
    if not b"GGUF".startswith(start[:4]):
        raise ValueError(f"{file} is not a GGUF file: it starts with {start!r}")


def _read_part(file: Path) -> tuple[dict[str, Any], list[StoredTensor]]:
    _check_start(file)
    try:
        reader = _Reader(file)
    except (ValueError, KeyError) as error:
        raise ValueError(f"{file} is damaged or incomplete, or cannot be read: {error}") from error
    tensors = [_stored_tensor(file, reader, field) for field in reader.tensor_fields]
    # Tensors that shared their bytes could make a small file fill any amount of memory.
    in_order = sorted(tensors, key=lambda tensor: tensor.offset)
    for first, second in pairwise(in_order):
        if first.offset + first.size > second.offset:
            raise ValueError(
                f"{file} is damaged: the tensor {first.name!r} of shape {first.shape} runs into {second.name!r}"
            )
    return {name: _value(field) for name, field in reader.fields.items()}, tensors


def read_header(files: Sequence[Path]) -> Header:
    """`files` are all the parts of one model, in order."""
    parts = [_read_part(file) for file in files]
    tensors: dict[str, StoredTensor] = {}
    for index, (file, (metadata, listed)) in enumerate(zip(files, parts, strict=True)):
        number = metadata.get(gguf.Keys.Split.LLM_KV_SPLIT_NO, 0)
        count = metadata.get(gguf.Keys.Split.LLM_KV_SPLIT_COUNT) or 1
        if (number, count) != (index, len(files)):
            raise ValueError(
                f"{file} is named as part {index + 1} of {len(files)}, but its header has split.no "
                f"{checks.shown(number)} and split.count {checks.shown(count)}; the parts of a split file must keep "
                "names that end like -00001-of-00003.gguf"
            )
        for tensor in listed:
            if tensors.setdefault(tensor.name, tensor) is not tensor:
                raise ValueError(f"{file} is damaged: the tensor {tensor.name!r} is stored twice")
    return Header(files, parts[0][0], tensors)
