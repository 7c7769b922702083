"""A GGUF file's tensors as a checkpoint: it finds each module's, and undoes what llama.cpp's converter did to them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np

from jax_engine.kernels.quantized import Quantized, along_outputs, values_of
from jax_engine.model.decoder import Decoder
from jax_engine.model.families.gguf import draft_layers, gguf_family
from jax_engine.model.families.gguf.common import NEGATED_EXPONENTIAL, NORM_BY_GROUP, ROPE_TENSORS, Reordering
from jax_engine.model.layers import Linear, Norm, Parameters
from jax_engine.weights.assembly import Part, assemble
from jax_engine.weights.loading import Convert, Reader
from jax_engine.weights.modules import modules_of
from jax_engine.weights.naming import ExpectedTensor, expected_biases, expected_weights
from jax_engine.weights.sources.gguf.blocks import BLOCK_TYPES, read_blocks
from jax_engine.weights.sources.gguf.header import Header, StoredTensor

_Claim = tuple[ExpectedTensor, Callable[[], Any]]  # a tensor whose header was checked, and a function that reads it


def _without_ones(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


def _fits(stored: StoredTensor, shape: tuple[int, ...]) -> bool:
    """The converter adds and drops axes of size 1."""
    if stored.type in BLOCK_TYPES and stored.shape[-1] != shape[-1]:
        return False
    if stored.name.endswith(NORM_BY_GROUP):
        return math.prod(stored.shape) == math.prod(shape)
    return _without_ones(stored.shape) == _without_ones(shape)


def _read_quantized(stored: StoredTensor, shape: tuple[int, ...]) -> Quantized:
    matrix = read_blocks(BLOCK_TYPES[stored.type], shape, stored.read_bytes)
    for array in (matrix.scales, matrix.offsets, matrix.coarse_scales, matrix.coarse_offsets):
        if array is not None and array.dtype == np.float16 and not _is_finite(array):
            raise ValueError(f"the tensor {stored.name!r} in {stored.file} holds a scale that is not finite")
    return matrix


def _is_finite(halves: np.ndarray) -> bool:
    """It compares the bits, which is far quicker than NumPy's arithmetic on float16, and copies nothing."""
    return bool(halves.view(np.int16).max() < 0x7C00 and halves.view(np.uint16).max() < 0xFC00)


def _read(stored: StoredTensor, shape: tuple[int, ...], is_matrix: bool) -> Any:
    if stored.type not in BLOCK_TYPES:
        return stored.read_floats().reshape(shape)
    if is_matrix:
        return _read_quantized(stored, shape)
    return np.asarray(values_of(_read_quantized(stored, (1, math.prod(shape))))).reshape(shape)


def in_order(tensor: Any, reordering: Reordering, name: str) -> Any:
    if name in reordering.rows:
        tensor = along_outputs(itemgetter(reordering.rows[name]), tensor)
    if name not in reordering.columns:
        return tensor
    if isinstance(tensor, Quantized):  # Columns share their scales, so they stay, and take their inputs in this order.
        return replace(tensor, order=np.argsort(reordering.columns[name]).astype(np.int32))
    return tensor[:, reordering.columns[name]]


class GgufCheckpoint:
    """A `Checkpoint` of one GGUF file, or of the parts of one. It checks every tensor's name and shape as it opens."""

    def __init__(self, header: Header, model: Decoder) -> None:
        self._file = header.files[0]
        self._architecture = model.architecture
        self._family = gguf_family(header.metadata, str(self._file))
        self._unclaimed = {name: tensor for name, tensor in header.tensors.items() if name not in ROPE_TENSORS}
        self.expected_bytes = 0  # of the loaded weights
        self._readers = {path: self._claim_module(path, module) for path, module in modules_of(model).items()}
        drafts = (rf"^blk\.{index}\." for index in draft_layers(header.metadata, str(self._file)))
        names = self._family.names.skipping(*drafts, *self._family.unused(model.architecture))
        if unused := [name for name in self._unclaimed if not names.is_skipped(name)]:
            more = f" and {len(unused) - 3} more" if len(unused) > 3 else ""
            raise ValueError(
                f"{self._unclaimed[unused[0]].file} holds {', '.join(map(repr, unused[:3]))}{more}, "
                "which the model that its metadata describes has no place for"
            )

    def claim(self, path: str, module: Linear | Parameters) -> tuple[Reader, Reader]:
        return self._readers[path]

    def finish(self) -> None:
        """Opening has already refused a tensor that is left over."""

    def _claim_module(self, path: str, module: Linear | Parameters) -> tuple[Reader, Reader]:
        def missing(tensors: Sequence[ExpectedTensor]) -> tuple[bool, int]:
            """Ranks spellings, so that if none is whole the error names a tensor of one that the file began."""
            absent = sum(tensor.names[0] not in self._unclaimed for tensor in tensors)
            return absent > 0, absent - len(tensors)

        spellings = self._family.names.spellings(path)
        spelling = min(spellings, key=lambda spelling: missing(list(expected_weights(path, module, spelling))))
        weights = [self._claim(path, module, tensor, True) for tensor in expected_weights(path, module, spelling)]
        biases = [self._claim(path, module, tensor, False) for tensor in expected_biases(path, module, spelling)]

        def values(claims: Sequence[_Claim], convert: Convert) -> list[Any]:
            parts = (Part(tensor.names[0], tensor.destination, read()) for tensor, read in claims)
            return assemble(spelling.modules[0], module, parts, lambda _, array: convert(array))

        first_bias = len(module.weights)
        return (
            lambda convert: values(weights, convert)[:first_bias],
            lambda convert: values(biases, convert)[first_bias:] if biases else [],
        )

    def _claim(self, path: str, module: Linear | Parameters, expected: ExpectedTensor, is_weight: bool) -> _Claim:
        name = expected.names[0]
        shape = expected.destination.stored_shape
        if (stored := self._unclaimed.pop(name, None)) is None:
            raise ValueError(f"{self._file} lacks the tensor {name!r}, which its metadata calls for")
        if not _fits(stored, shape):
            raise ValueError(
                f"the tensor {name!r} in {stored.file} has shape {stored.shape}, but the metadata gives {shape}"
            )
        is_matrix = is_weight and isinstance(module, Linear)
        if is_matrix and stored.type in BLOCK_TYPES:
            self.expected_bytes += BLOCK_TYPES[stored.type].loaded_bytes(math.prod(shape))
        else:
            self.expected_bytes += math.prod(shape) * (module.weights[0].dtype.itemsize if is_weight else 4)
        read = partial(_read, stored, shape, is_matrix)
        return expected, lambda: self._restored(read(), path, module, name)

    def _restored(self, tensor: Any, path: str, module: Linear | Parameters, name: str) -> Any:
        """The tensor as transformers has it."""
        if isinstance(module, Norm) and module.kind.weight_offset:  # A stored gain includes the offset.
            return tensor.astype(np.float32) - module.kind.weight_offset
        if not path.startswith("layers."):
            return tensor
        _, index, name_in_layer, *_ = name.split(".")
        if name_in_layer == NEGATED_EXPONENTIAL:
            with np.errstate(divide="ignore", invalid="ignore"):
                tensor = np.log(-tensor.astype(np.float64))
        mixer = self._architecture.layers[int(index)].mixer
        return in_order(tensor, self._family.reordering(mixer), name_in_layer) if mixer else tensor
