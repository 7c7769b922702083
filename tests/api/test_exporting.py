"""Hugging Face folders: they hold the tensors that transformers saved, and a save that fails leaves nothing."""

import json
import re

import numpy as np
import pytest
from safetensors.numpy import load_file

from jax_engine import LLM
from jax_engine.model.decoder import Decoder
from jax_engine.model.families import read_architecture, weight_names, without_towers
from jax_engine.weights import writing
from jax_engine.weights.folder import ModelFolder
from jax_engine.weights.loading import load
from jax_engine.weights.modules import modules_of
from jax_engine.weights.sources.choose import open_weights
from tests.answers import SMALL
from tests.oracle import cases


def exported(source):
    """The tensors that an engine on this folder would write."""
    folder = ModelFolder.open(str(source))
    model = Decoder(read_architecture(folder.config), np.float32)
    filled = load(model, open_weights(folder, model, None, dummy=False).checkpoint, lambda module: module)
    architecture = read_architecture(without_towers(folder.config))
    return dict(writing.stored_tensors(architecture, modules_of(filled).items(), "float32"))


def tensors_in(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


@pytest.mark.parametrize("case", [case for case in cases.TINY if not case.endswith(("_rope", "_stacked"))])
def test_the_tensors_are_those_that_transformers_saved(case, tmp_path):
    """A decoder that is saved without its towers has no wrapper's prefix."""
    names = weight_names(read_architecture(cases.TINY[case]))
    expected = {}
    for name, tensor in cases.tensors(case).items():
        if not names.is_skipped(name):
            expected[re.sub(r"^(model\.)?language_model\.", r"\1", name)] = tensor
    np.testing.assert_equal(exported(cases.write_tiny(tmp_path, case)), expected)


@pytest.fixture(scope="module")
def llm(tiny_folder):
    with LLM(tiny_folder, dtype="float32", **SMALL) as llm:
        yield llm


def test_a_saved_folder_has_the_updated_weights_in_indexed_shards(llm, tiny_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "SHARD_BYTES", 2**17)
    changed = {name: tensor * 0.5 for name, tensor in tensors_in(tiny_folder).items()}
    llm.update_weights(changed)
    llm.save(tmp_path, format="huggingface")
    np.testing.assert_equal(tensors_in(tmp_path), changed)
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    assert len(set(index.values())) > 1
    assert index == {name: file.name for file in tmp_path.glob("*.safetensors") for name in load_file(file)}
    assert (tmp_path / "tokenizer.json").read_bytes() == (tiny_folder / "tokenizer.json").read_bytes()
    with pytest.raises(ValueError, match="give a new or empty folder"):
        llm.save(tmp_path, format="huggingface")


def test_a_save_that_fails_leaves_nothing(llm, tmp_path, monkeypatch):
    def full_disk(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(writing, "save_file", full_disk)
    with pytest.raises(OSError, match="No space"):
        llm.save(tmp_path / "saved", format="huggingface")
    with pytest.raises(ValueError, match="format 'pickle' is not supported"):
        llm.save(tmp_path / "saved", format="pickle")
    assert not any(tmp_path.iterdir())
