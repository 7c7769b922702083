"""Converts GGUF's quantised blocks to the arrays of a `Quantized`. Bits only move, so no weight changes value.

A block keeps in each byte the codes of columns that lie far apart, and `pack_codes` those of near ones. The moves work
on whole words of contiguous arrays, and never give a weight a byte of its own.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import ml_dtypes
import numpy as np

from jax_engine.kernels.quantized import Encoding, Quantized

FLOAT_TYPES = {"F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}

Fields = dict[str, np.ndarray]  # each field of some blocks, as contiguous bytes [blocks, the field's size]
Arrays = dict[str, np.ndarray]  # arrays of a `Quantized` by name, in any shape

_CACHE_LINE = 64
_CHUNK_BYTES = 2**20  # The temporaries for this many bytes of blocks stay in the processor's cache.


def _items(array: np.ndarray, size: int) -> np.ndarray:
    """Views an array as items of `size` bytes. NumPy moves those whole, and far faster than short rows of bytes."""
    return array.reshape(-1).view(f"V{size}")


def _fold(words: np.ndarray, dtype: str, shift: int) -> np.ndarray:
    """Halves each word, by putting its upper half `shift` bits above the start of its lower half."""
    words = words.view(dtype)
    folded = words >> (words.itemsize * 4 - shift)
    folded |= words
    return folded.astype(f"u{words.itemsize // 2}")


def _plane(stored: np.ndarray, width: int, span: int) -> np.ndarray:
    """One plane of `pack_codes`, from bytes whose fields of `width` bits are for columns that are `span` apart."""
    pairs = stored.reshape(-1).view("u2")
    size = span * width // 8
    plane = np.empty((stored.size // span, 8 // width), f"V{size}")
    for field in range(8 // width):
        codes = _fold((pairs >> field * width if field else pairs) & 0x0101 * (2**width - 1), "u2", width)
        filled = 2 * width  # bits of each byte
        while filled < 8:
            codes = _fold(codes, "u8", filled)
            filled *= 2
        plane[:, field] = _items(codes, size)
    return plane.view(np.uint8)


def _plane_of_bits(stored: np.ndarray) -> np.ndarray:
    """The plane of one bit, from words whose bit j is for column j. It transposes 4 by 4 pairs of bits."""
    words = stored.view("u4")
    for distance, mask in ((6, 0x00CC00CC), (12, 0x0000F0F0)):
        differing = (words ^ words >> distance) & mask
        words = words ^ differing ^ differing << distance
    return words.view(np.uint8)


def _joined(low: np.ndarray, low_width: int, high: np.ndarray, high_width: int) -> np.ndarray:
    """Puts each run's two planes one after the other."""
    runs = np.empty(low.size // (4 * low_width), f"V{4 * low_width},V{4 * high_width}")
    runs["f0"] = _items(low, 4 * low_width)
    runs["f1"] = _items(high, 4 * high_width)
    return runs.view(np.uint8)


def _halves(fields: Fields, **arrays: str) -> Arrays:
    """The arrays that are float16 fields as they stand. Each keyword gives the field's name."""
    return {array: fields[field].view(np.float16) for array, field in arrays.items() if field in fields}


def _q4_or_q5(fields: Fields) -> Arrays:
    codes = _plane(fields["low"], 4, 16)
    if "high" in fields:
        codes = _joined(codes, 4, _plane_of_bits(fields["high"]), 1)
    return {"codes": codes, **_halves(fields, scales="d", offsets="m")}


def _q8(fields: Fields) -> Arrays:
    return {"codes": fields["codes"] ^ 0x80, **_halves(fields, scales="d")}


def _mxfp4(fields: Fields) -> Arrays:
    """The scale is halved, since the table is doubled. Half of 2^-127 has no code, so that one scale stays."""
    scales = (np.maximum(fields["exponent"], 1) - 1).view(ml_dtypes.float8_e8m0fnu)
    return {"codes": _plane(fields["low"], 4, 16), "scales": scales}


def _with_minimums(fields: Fields, codes: np.ndarray, scales: np.ndarray, minimums: np.ndarray) -> Arrays:
    """A K type subtracts its minimums, and a `Quantized` adds its offsets."""
    return {
        "codes": codes,
        "scales": scales.view(np.int8),
        "offsets": minimums.view(np.int8),
        "coarse_scales": fields["d"].view(np.float16),
        "coarse_offsets": (fields["m"].view("u2") ^ 0x8000).view(np.float16),
    }


def _q2_k(fields: Fields) -> Arrays:
    return _with_minimums(fields, _plane(fields["low"], 2, 32), fields["scales"] & 15, fields["scales"] >> 4)


def _q4_k_or_q5_k(fields: Fields) -> Arrays:
    codes = _plane(fields["low"], 4, 32)
    if "high" in fields:
        codes = _joined(codes, 4, _plane(fields["high"], 1, 32), 1)
    scales, minimums, last_nibbles = np.ascontiguousarray(fields["scales"].view("u4").T)

    def six_bit_numbers(first: np.ndarray, nibbles: np.ndarray) -> np.ndarray:
        """The first four fill six bits of a byte each, and the two bits above those are the top of the last four."""
        return np.stack([first & 0x3F3F3F3F, nibbles & 0x0F0F0F0F | first >> 2 & 0x30303030], axis=1)

    return _with_minimums(
        fields, codes, six_bit_numbers(scales, last_nibbles), six_bit_numbers(minimums, last_nibbles >> 4)
    )


def _signed_scales(fields: Fields, codes: np.ndarray, scales: np.ndarray) -> Arrays:
    return {"codes": codes, "scales": scales.view(np.int8), **_halves(fields, coarse_scales="d")}


def _q3_k(fields: Fields) -> Arrays:
    codes = _joined(_plane(fields["low"], 2, 32), 2, _plane(fields["high"], 1, 32), 1)
    first, second, tops = np.ascontiguousarray(fields["scales"].view("u4").T)
    nibbles = (first, second, first >> 4, second >> 4)
    words = [low & 0x0F0F0F0F | (tops >> 2 * index & 0x03030303) << 4 for index, low in enumerate(nibbles)]
    return _signed_scales(fields, codes, np.stack(words, axis=1).view(np.int8) - 32)


def _q6_k(fields: Fields) -> Arrays:
    codes = _joined(_plane(fields["low"], 4, 64), 4, _plane(fields["high"], 2, 32), 2)
    return _signed_scales(fields, codes, fields["scales"])


def _iq4_xs(fields: Fields) -> Arrays:
    nibbles = fields["scales"].view("u4")[:, 0]
    tops = fields["tops"].view("u2")[:, 0]
    scales = [nibbles >> 4 * group & 15 | (tops >> 2 * group & 3) << 4 for group in range(8)]
    return _signed_scales(fields, _plane(fields["low"], 4, 16), np.stack(scales, axis=1).astype(np.int8) - 32)


@dataclass(frozen=True)
class BlockType:
    """One of GGUF's quantised types, and the kind of `Quantized` that holds it."""

    bits: int
    group: int
    convert: Callable[[Fields], Arrays]
    field_sizes: dict[str, int]  # in bytes, in the order of a block. `low` and `high` hold the codes' bits.
    encoding: Encoding = "integer"
    coarse_group: int = 0

    @cached_property
    def layout(self) -> np.dtype[Any]:
        return np.dtype([(name, f"V{size}") for name, size in self.field_sizes.items()])

    def convert_blocks(self, data: np.ndarray) -> Arrays:
        """Each array has a row for each of the blocks in these bytes."""
        blocks = data.view(self.layout)
        fields = {name: blocks[name].copy().view(np.uint8).reshape(len(blocks), -1) for name in self.field_sizes}
        return {name: array.reshape(len(blocks), -1) for name, array in self.convert(fields).items()}

    @cached_property
    def example(self) -> Arrays:
        """The arrays for one block."""
        return self.convert_blocks(np.zeros(self.layout.itemsize, np.uint8))

    def block_count(self, weights: int) -> int:
        return weights // (self.coarse_group or self.group)

    def loaded_bytes(self, weights: int) -> int:
        return self.block_count(weights) * sum(array.nbytes for array in self.example.values())


_K = 256  # weights in a block of a K type
BLOCK_TYPES = {
    "Q4_0": BlockType(4, 32, _q4_or_q5, {"d": 2, "low": 16}),
    "Q4_1": BlockType(4, 32, _q4_or_q5, {"d": 2, "m": 2, "low": 16}),
    "Q5_0": BlockType(5, 32, _q4_or_q5, {"d": 2, "high": 4, "low": 16}),
    "Q5_1": BlockType(5, 32, _q4_or_q5, {"d": 2, "m": 2, "high": 4, "low": 16}),
    "Q8_0": BlockType(8, 32, _q8, {"d": 2, "codes": 32}),
    "Q2_K": BlockType(2, 16, _q2_k, {"scales": 16, "low": 64, "d": 2, "m": 2}, coarse_group=_K),
    "Q3_K": BlockType(3, 16, _q3_k, {"high": 32, "low": 64, "scales": 12, "d": 2}, coarse_group=_K),
    "Q4_K": BlockType(4, 32, _q4_k_or_q5_k, {"d": 2, "m": 2, "scales": 12, "low": 128}, coarse_group=_K),
    "Q5_K": BlockType(5, 32, _q4_k_or_q5_k, {"d": 2, "m": 2, "scales": 12, "high": 32, "low": 128}, coarse_group=_K),
    "Q6_K": BlockType(6, 16, _q6_k, {"low": 128, "high": 64, "scales": 16, "d": 2}, coarse_group=_K),
    "IQ4_NL": BlockType(4, 32, _q4_or_q5, {"d": 2, "low": 16}, "iq4"),
    "IQ4_XS": BlockType(4, 32, _iq4_xs, {"d": 2, "tops": 2, "scales": 4, "low": 128}, "iq4", _K),
    "MXFP4": BlockType(4, 32, _mxfp4, {"exponent": 1, "low": 16}, "fp4"),
}


def _aligned_like(block: np.ndarray, count: int) -> np.ndarray:
    """Room for `count` blocks. JAX's CPU devices take an array with no copy only if it starts on a cache line."""
    memory = np.empty(count * block.nbytes + _CACHE_LINE, np.uint8)
    start = -memory.ctypes.data % _CACHE_LINE
    return memory[start : start + count * block.nbytes].view(block.dtype).reshape(count, -1)


def read_blocks(kind: BlockType, shape: tuple[int, ...], read_bytes: Callable[[int, int], np.ndarray]) -> Quantized:
    """Converts a tensor a chunk at a time. `read_bytes` takes a start and a stop among the tensor's bytes."""
    size = kind.layout.itemsize
    count = kind.block_count(math.prod(shape))
    arrays = {name: _aligned_like(block, count) for name, block in kind.example.items()}
    for start in range(0, count, _CHUNK_BYTES // size):
        stop = min(start + _CHUNK_BYTES // size, count)
        for name, converted in kind.convert_blocks(read_bytes(start * size, stop * size)).items():
            arrays[name][start:stop] = converted
    by_row: dict[str, Any] = {name: array.reshape(*shape[:-1], -1) for name, array in arrays.items()}
    return Quantized(
        **by_row,
        zeros=None,
        order=None,
        bits=kind.bits,
        group=kind.group,
        inputs=shape[-1],
        encoding=kind.encoding,
        coarse_group=kind.coarse_group,
    )
