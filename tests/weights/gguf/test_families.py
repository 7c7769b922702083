"""What llama.cpp's own converter made of a checkpoint of each family must load as that checkpoint does."""

import dataclasses
import json
import tarfile

import gguf
import jax
import numpy as np
import pytest

from jax_engine.kernels.quantized import dequantize
from jax_engine.model.decoder import Decoder
from jax_engine.model.families import read_architecture
from jax_engine.model.families.gguf import GGUF_FAMILIES
from jax_engine.model.families.gguf.common import Reordering
from jax_engine.weights.folder import ModelFolder
from jax_engine.weights.loading import load
from jax_engine.weights.sources.choose import open_weights
from jax_engine.weights.sources.gguf.blocks import BLOCK_TYPES, read_blocks
from jax_engine.weights.sources.gguf.checkpoint import in_order
from jax_engine.weights.sources.gguf.header import read_header
from tests.oracle import gguf_cases
from tests.weights.gguf.files import random_blocks

_LABELS = ("family", "class_name", "text_family", "draft_layers")


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("converted")
    with tarfile.open(gguf_cases.ARCHIVE) as archive:
        for member in archive:
            (folder / member.name).write_bytes(archive.extractfile(member).read())
    return folder


def maths(architecture):
    fields = {name: value for name, value in dataclasses.asdict(architecture).items() if name not in _LABELS}
    return jax.tree.flatten(fields)


def weights(folder, model):
    return jax.tree.leaves(
        load(model, open_weights(folder, model, None, dummy=False).checkpoint, lambda module: module)
    )


@pytest.mark.parametrize("name", gguf_cases.CASES)
def test_a_converted_file_is_the_model_that_it_was_made_from(name, converted, tmp_path):
    shapes = json.loads((converted / f"{name}.json").read_text())
    original = ModelFolder(gguf_cases.write_marked(tmp_path, name, shapes))
    opened = ModelFolder.open(str(converted / f"{name}.gguf"))
    architecture = read_architecture(original.config)
    values, structure = maths(read_architecture(opened.config))
    wanted_values, wanted_structure = maths(architecture)
    assert structure == wanted_structure
    assert values == [value if isinstance(value, str) else pytest.approx(value) for value in wanted_values]
    model = Decoder(architecture, np.float32)
    for array, wanted in zip(weights(opened, model), weights(original, model), strict=True):
        assert array.shape == wanted.shape
        assert np.abs(array - wanted).max() <= 1e-6  # A_log went through exp and log.


def test_every_architecture_that_is_accepted_has_a_case(converted):
    checked = {read_header([file]).metadata["general.architecture"] for file in converted.glob("*.gguf")}
    assert checked == set(GGUF_FAMILIES)


def test_a_quantised_matrix_is_reordered_as_a_plain_one_is(quick_compilation):
    data = random_blocks("Q4_K", (6, 512))
    random = np.random.default_rng(0)
    rows = random.permutation(6)
    columns = random.permutation(512)
    matrix = read_blocks(BLOCK_TYPES["Q4_K"], (6, 512), lambda start, stop: data.ravel()[start:stop])
    reordered = in_order(matrix, Reordering({"x": rows}, {"x": columns}), "x")
    wanted = gguf.quants.dequantize(data, gguf.GGMLQuantizationType.Q4_K)[rows][:, columns]
    np.testing.assert_array_equal(jax.jit(dequantize)(reordered), wanted)
