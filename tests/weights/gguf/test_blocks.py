"""GGUF's quantised types, against the `gguf` library's dequantisation."""

import gguf
import jax
import numpy as np
import pytest

from jax_engine.kernels.quantized import dequantize
from jax_engine.weights.loading import weight_bytes
from jax_engine.weights.sources.gguf import blocks
from tests.weights.gguf.files import random_blocks


def converted(type_name, data, shape):
    return blocks.read_blocks(blocks.BLOCK_TYPES[type_name], shape, lambda start, stop: data.ravel()[start:stop])


@pytest.mark.parametrize("type_name", blocks.BLOCK_TYPES)
def test_every_weight_keeps_its_value(type_name, monkeypatch, quick_compilation):
    monkeypatch.setattr(blocks, "_CHUNK_BYTES", 500)  # Chunks end inside rows, and the last is short.
    data = random_blocks(type_name, (5, 768))
    matrix = converted(type_name, data, (5, 768))
    wanted = gguf.quants.dequantize(data, gguf.GGMLQuantizationType[type_name])
    np.testing.assert_array_equal(jax.jit(dequantize)(matrix), wanted)
    assert weight_bytes(matrix) == blocks.BLOCK_TYPES[type_name].loaded_bytes(5 * 768)
    assert weight_bytes(matrix) <= data.nbytes * (1.2 if type_name == "Q2_K" else 1.04)


def test_no_exponent_of_mxfp4_becomes_nan_or_wraps_around():
    data = np.zeros((256, 17), np.uint8)
    data[:, 0] = np.arange(256)
    scales = converted("MXFP4", data, (256, 32)).scales[:, 0].astype(np.float64)
    np.testing.assert_array_equal(scales, 2.0 ** np.maximum(np.arange(256) - 128, -127))
