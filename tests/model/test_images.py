"""Whole prompts with images against transformers, whose outputs are in the golden files of tests/vision.py."""

import pytest

from jax_engine import LLM
from tests import vision
from tests.vision_answers import SETTINGS, assert_golden_answers


@pytest.mark.parametrize("name", vision.CASES)
@pytest.mark.usefixtures("quick_compilation")
def test_a_chat_with_images_gives_transformers_tokens_and_logprobs(tmp_path, name):
    with LLM(vision.write_model(tmp_path, name), **SETTINGS) as llm:
        assert_golden_answers(llm, name)


@pytest.mark.downloads
def test_greedy_float32_output_of_the_real_smolvlm_equals_transformers():
    settings = {"dtype": "float32", "kernel_backend": "cpu", "max_model_len": 1024, "kv_cache_tokens": 1024}
    with LLM(vision.REAL, revision=vision.REAL_REVISION, **settings) as llm:
        assert_golden_answers(llm, vision.REAL)
