"""Hugging Face folders: they hold the tensors that transformers saved, and a save that fails leaves nothing."""

import json
import re
import weakref
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from jax_engine import LLM
from jax_engine.api import saving
from jax_engine.model.decoder import Decoder
from jax_engine.model.families import read_architecture, weight_names, without_towers
from jax_engine.weights import writing
from jax_engine.weights.folder import ModelFolder
from jax_engine.weights.loading import load
from jax_engine.weights.modules import modules_of
from jax_engine.weights.sources.choose import open_weights
from tests import tiny
from tests.answers import SMALL, dense_logits
from tests.oracle import cases

QUANTIZED = Path(__file__).parents[1] / "oracle" / "quantized"


def exported(source):
    """The config and the tensors that an engine on this folder would write."""
    folder = ModelFolder.open(str(source))
    model = Decoder(read_architecture(folder.config), np.float32)
    filled = load(model, open_weights(folder, model, None, dummy=False).checkpoint, lambda module: module)
    config = without_towers(folder.config)
    return config, dict(writing.stored_tensors(read_architecture(config), modules_of(filled).items(), "float32"))


def tensors_in(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


@pytest.mark.parametrize("case", [case for case in cases.TINY if not case.endswith("_rope")])
def test_the_tensors_are_those_that_transformers_saved(case, tmp_path):
    """transformers saves experts one by one unless it is told not to, and a decoder has no wrapper's prefix."""
    names = weight_names(read_architecture(cases.TINY[case]))
    expected = {}
    for name, tensor in cases.tensors(case).items():
        if not names.is_skipped(name):
            expected[re.sub(r"^(model\.)?language_model\.", r"\1", name)] = tensor
    _, tensors = exported(cases.write_tiny(tmp_path / "source", case))
    if case.endswith("_stacked"):
        assert not any(name.endswith("_proj") for name in tensors)
        config = without_towers(cases.TINY[case])
        folder = ModelFolder(tiny.write_model(tmp_path / "saved", config, tensors))
        first, second = (read(each) for each in (ModelFolder(tmp_path / "source"), folder))
        np.testing.assert_equal(first, second)
    else:
        np.testing.assert_equal(tensors, expected)
