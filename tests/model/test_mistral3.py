"""The spellings in which Mistral 3 is published."""

import numpy as np
import pytest

from jax_engine.model.families import read_architecture
from tests import tiny
from tests.answers import dense_logits
from tests.oracle import cases


def test_a_wrapper_that_has_its_decoders_model_type_is_known_by_its_class():
    config = cases.TINY["ministral3"]
    assert read_architecture(config | {"model_type": "ministral3"}) == read_architecture(config)


@pytest.mark.usefixtures("quick_compilation")
def test_the_names_of_transformers_modules_load_as_the_published_ones_do(tmp_path):
    def renamed(name):
        if "lm_head" in name:
            return "lm_head.weight"
        return "model." + name.replace("language_model.model.", "language_model.")

    tensors = {renamed(name): tensor for name, tensor in cases.tensors("mistral3").items()}
    assert "model.language_model.norm.weight" in tensors.keys() - cases.tensors("mistral3").keys()
    logits = dense_logits(tiny.write_model(tmp_path, cases.TINY["mistral3"], tensors), [cases.TOKENS])
    np.testing.assert_allclose(logits[0, :, : cases.KEPT_LOGITS], cases.golden("mistral3")["logits"], atol=3e-4)
