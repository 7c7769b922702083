"""Embedders and cross-encoders against sentence-transformers, whose outputs are in tests/oracle's golden file."""

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jax_engine import LLM
from tests.oracle import embedding_cases as cases
from tests.pooled import assert_golden, case_values

pytestmark = pytest.mark.usefixtures("quick_compilation")
FLOAT32 = {"dtype": "float32", "kernel_backend": "cpu"}


@pytest.mark.parametrize("name", cases.TINY)
def test_a_folder_gives_what_sentence_transformers_gives(tmp_path, name):
    with LLM(cases.write_tiny(tmp_path, name), **FLOAT32) as llm:
        assert_golden(llm, name)


@pytest.mark.parametrize("name", ["bert_with_projections", "bert_without_pooling_its_prompt", "xlm_roberta_scorer"])
def test_so_does_the_folder_as_the_newest_version_saves_it(tmp_path, name):
    with LLM(cases.write_tiny(tmp_path, name, cases.golden(name)["saved_files"]), **FLOAT32) as llm:
        assert_golden(llm, name)


@pytest.mark.parametrize(("name", "backend"), [("bert_scorer", "xla"), ("xlm_roberta", "cpu")])
def test_so_do_two_devices(tmp_path, name, backend):
    with LLM(cases.write_tiny(tmp_path, name), kernel_backend=backend, tensor_parallel_size=2) as llm:
        assert_golden(llm, name)


def test_the_first_bert_checkpoints_load_with_their_prefix_head_and_names_for_norms(tmp_path):
    file = cases.write_tiny(tmp_path, "bert") / "model.safetensors"
    tensors = {
        "bert." + name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): tensor
        for name, tensor in load_file(file).items()
    }
    save_file(tensors | {"cls.predictions.bias": np.zeros(140, "f")}, file)
    with LLM(tmp_path, **FLOAT32) as llm:
        assert_golden(llm, "bert")


def test_the_dense_encoder_gives_the_states_of_a_padded_batch(tmp_path):
    name = "xlm_roberta"
    with LLM(cases.write_tiny(tmp_path, name), **FLOAT32) as llm:
        batch = llm.get_tokenizer()(cases.TEXTS, padding=True, truncation=True, return_tensors="np")
        mask = batch.attention_mask > 0
        states = jax.jit(llm.forward)(llm.weights(), batch.input_ids, mask=mask).logits
    pooled = np.max(np.asarray(states), axis=1, where=mask[..., None], initial=-np.inf)
    np.testing.assert_allclose(pooled, cases.golden(name)["values"], atol=1e-4)


@pytest.mark.parametrize("settings", [{"dtype": "bfloat16"}, {"quantization": "int8"}], ids=["bfloat16", "int8"])
def test_fewer_bits_keep_a_vectors_direction(tmp_path, settings):
    with LLM(cases.write_tiny(tmp_path, "bert"), kernel_backend="cpu", **settings) as llm:
        cosines = (case_values(llm, "bert") * cases.golden("bert")["values"]).sum(1)
    assert cosines.min() > 0.999


@pytest.mark.downloads
@pytest.mark.parametrize("name", cases.REAL)
def test_a_real_model_gives_what_sentence_transformers_gives_with_no_settings(name):
    with LLM(name, revision=cases.REAL[name]) as llm:
        assert llm.config.max_model_len == max(cases.golden(name)["lengths"])
        assert_golden(llm, name)
