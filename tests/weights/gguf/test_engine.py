"""The engine on a GGUF file of mixed types, against the same weights as the `gguf` library dequantises them."""

import jax
import numpy as np
import pytest

from jax_engine import LLM
from jax_engine.core.config import EngineConfig
from jax_engine.serve.batch.sources import SourceFolders
from tests import tiny
from tests.answers import SMALL, answer, complete, dense_logits, prompt_logprobs, seeded
from tests.oracle.cases import TOKENS
from tests.weights.gguf import files

PROMPT = TOKENS[:24]
SETTINGS = SMALL | {"dtype": "float32"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """The last part of a split file, and the logits of its weights."""
    folder = tmp_path_factory.mktemp("gguf")
    tensors = files.llama_tensors()
    files.write(folder / "model.gguf", tensors, split_max_tensors=7)
    logits = dense_logits(files.write_dequantized(folder / "floats", tensors), PROMPT)
    return str(folder / "model-00002-of-00002.gguf"), logits


def assert_logprobs_match(llm, logits):
    wanted = np.asarray(jax.nn.log_softmax(logits))[np.arange(len(PROMPT) - 1), PROMPT[1:]]
    # The native kernels round the inputs of a quantised matrix to 8 bits.
    np.testing.assert_allclose(prompt_logprobs(llm, PROMPT), wanted, atol=0.1)


def test_a_split_file_runs_and_is_saved_with_its_bits(model, tmp_path):
    file, logits = model
    with LLM(file, **SETTINGS) as llm:
        assert_logprobs_match(llm, logits)
        np.testing.assert_allclose(jax.jit(llm.forward)(llm.weights(), np.array([PROMPT]))[0][0], logits, atol=1e-4)
        params = seeded(logprobs=1)
        alone = answer(complete(llm, [PROMPT], params)[0])
        assert answer(complete(llm, [TOKENS[30:35], PROMPT], params)[1]) == alone
        chat = llm.chat([{"role": "user", "content": "hi"}], params, use_tqdm=False)[0]
        llm.save(tmp_path)
    with LLM(str(tmp_path), **SETTINGS) as saved:
        assert answer(complete(saved, [PROMPT], params)[0]) == alone
        assert answer(saved.chat([{"role": "user", "content": "hi"}], params, use_tqdm=False)[0]) == answer(chat)


def test_a_file_is_sharded_and_serves_as_a_draft_model(model, quick_compilation):
    file, logits = model
    draft = {"model": file, "num_speculative_tokens": 2}
    with LLM(file, tensor_parallel_size=2, speculative_config=draft, **SETTINGS) as llm:
        assert_logprobs_match(llm, logits)


def test_a_batch_job_notices_only_a_file_that_was_replaced(tmp_path):
    engine = EngineConfig(model=str(files.write(tmp_path / "model.gguf")))
    sources = SourceFolders.open(engine)
    sources.check_unchanged(engine)
    files.write(tmp_path / "model.gguf", changes={"general.name": "a name that makes the file longer than it was"})
    with pytest.raises(ValueError, match=r"model\.gguf changed"):
        sources.check_unchanged(engine)


def test_a_rope_that_transformers_lacks_is_not_saved_for_it(tiny_folder, tmp_path):
    rope = {"rope_type": "divided", "divisors": [2.0] * (tiny.LLAMA["head_dim"] // 2)}
    llm = LLM(tiny_folder, hf_overrides={"rope_parameters": rope}, **SETTINGS)
    with llm, pytest.raises(ValueError, match=r"rope_freqs\.weight"):
        llm.save(tmp_path, format="huggingface")
    assert not any(tmp_path.iterdir())
