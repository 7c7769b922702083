"""Long RoPE, whose factors `max_model_len` chooses.

The golden file was made with the short factors. A config with the two lists swapped must match it with the long ones.
"""

import jax
import numpy as np
import pytest

from jax_engine import LLM
from jax_engine.model.families import read_architecture
from jax_engine.runner.page_identity import page_identity
from tests.answers import prompt_logprobs
from tests.oracle import cases
from tests.oracle.families import phi3

pytestmark = pytest.mark.usefixtures("quick_compilation")
NAME = "phi3_longrope"
ORIGINAL = phi3.SETTINGS["original_max_position_embeddings"]
SWAPPED = cases.TINY[NAME] | {"rope_scaling": phi3.ROPE | {"short_factor": phi3.LONG, "long_factor": phi3.SHORT}}
SETTINGS = {"dtype": "float32", "kernel_backend": "cpu", "max_num_batched_tokens": 8, "max_num_seqs": 4}
TOKENS = np.array(cases.TOKENS)


def test_every_length_on_one_side_of_the_original_gives_the_same_model():
    unset, shortest, original, longer, longest = (
        read_architecture(SWAPPED, length) for length in (None, 2, ORIGINAL, ORIGINAL + 1, 1024)
    )
    assert unset == shortest == original != longer == longest
    assert (unset.max_length, longer.max_length) == (ORIGINAL, 1024)


def test_a_longer_engine_has_the_long_factors_in_its_steps_its_forward_and_its_draft_model(tmp_path):
    folder = cases.write_tiny(tmp_path, NAME, SWAPPED)
    expected = cases.golden(NAME)["logprobs"]
    drafts = {"model": str(folder), "num_speculative_tokens": 2}
    with LLM(folder, max_model_len=ORIGINAL + 1, speculative_config=drafts, **SETTINGS) as llm:
        np.testing.assert_allclose(prompt_logprobs(llm, cases.TOKENS), expected, atol=3e-4)
        logprobs = jax.nn.log_softmax(jax.jit(llm.forward)(llm.weights(), TOKENS).logits)
        np.testing.assert_allclose(logprobs[np.arange(len(TOKENS) - 1), TOKENS[1:]], expected, atol=3e-4)
        target, draft = llm._instance.runners
        assert draft.programs.architecture == target.programs.architecture


def test_a_saved_checkpoint_chooses_its_factors_anew_and_its_pages_tell_which(tmp_path):
    with LLM(cases.write_tiny(tmp_path / "source", NAME, SWAPPED), **SETTINGS) as short:
        assert short.config.max_model_len == ORIGINAL
        short_identity = page_identity(short._instance.runner)
        short.save(tmp_path / "saved")
    with LLM(tmp_path / "saved", max_model_len=ORIGINAL + 1, **SETTINGS) as long:
        np.testing.assert_allclose(prompt_logprobs(long, cases.TOKENS), cases.golden(NAME)["logprobs"], atol=3e-4)
        long_identity = page_identity(long._instance.runner)
    assert long_identity["weights"] == short_identity["weights"]
    assert long_identity["architecture"] != short_identity["architecture"]
