"""Speculation through the whole engine, with every step taken to cost the same so that it always drafts."""

import json
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from scipy import stats
from scipy.special import softmax

from jax_engine import LLM, SamplingParams
from tests import tiny
from tests.answers import all_pages_are_back, answer, complete, dense_logits, totals
from tests.runner.varied_requests import PARAMS, PROMPTS

pytestmark = pytest.mark.usefixtures("eager_drafts")
SETTINGS = {"kernel_backend": "cpu", "max_model_len": 352, "max_num_seqs": 16}


def write_drafter(folder, vocabulary=tiny.VOCAB, **changes):
    """The tiny model with another padding of its vocabulary, and in 4 bits: often right, and often wrong."""
    tensors = tiny.llama_tensors()
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        tensors[name] = np.resize(tensors[name], (vocabulary, tensors[name].shape[1]))
    folder = tiny.write_model(folder, tiny.LLAMA | {"vocab_size": vocabulary} | changes, tensors)
    return {"method": "draft_model", "model": str(folder), "quantization": "int4"}


@pytest.mark.parametrize(
    ("drafter", "length", "settings"),
    [
        (None, 1, {}),
        (None, 9, {"kv_cache_tokens": 352, "async_scheduling": False}),
        ({"vocabulary": tiny.TOKENS}, 2, {"kv_cache_tokens": 352}),
        ({"vocabulary": 400, "max_position_embeddings": 90}, 7, {"async_scheduling": False}),
    ],
)
def test_drafts_change_no_bit(tiny_folder, tiny_llm, tmp_path, drafter, length, settings):
    prompts = [*PROMPTS, [tiny.VOCAB - 1, 5], [7]]
    params = [*PARAMS, PARAMS[0], replace(PARAMS[0], temperature=0, logit_bias={tiny.VOCAB - 1: 1}, stop=["ab", "~"])]
    config = write_drafter(tmp_path, **drafter) if drafter else {"method": "ngram", "prompt_lookup_min": 1}
    expected = list(map(answer, complete(tiny_llm, prompts, params)))
    with LLM(
        tiny_folder, speculative_config=config | {"num_speculative_tokens": length}, **SETTINGS, **settings
    ) as llm:
        for _ in ("computed", "cached"):
            results = complete(llm, prompts, params)
            assert list(map(answer, results)) == expected
            accepted, drafted = totals(results)
            assert (100 if drafter else 5) < accepted < drafted
        assert all_pages_are_back(llm)


def test_the_xla_kernels_verify_drafts_too(tiny_folder):
    """Every step is in the smallest bucket, within which that back end gives the same bits."""
    params = replace(PARAMS[0], allowed_token_ids=[1, 2, 3], max_tokens=40)
    settings = {"kernel_backend": "xla"}
    with LLM(tiny_folder, **settings) as plain, LLM(tiny_folder, speculative_config={}, **settings) as drafting:
        expected, got = (complete(llm, [[1, 2]], params) for llm in (plain, drafting))
    assert answer(got[0]) == answer(expected[0]) and totals(got)[0] > 0


@pytest.mark.usefixtures("quick_compilation")
def test_verified_samples_follow_the_processed_softmax(tiny_folder, tmp_path):
    """The third token is one that was drafted. Its distribution given the two before it comes from the dense model."""
    ids = [11, 12, 13]
    temperature = 1.5
    penalty = 0.7
    params = SamplingParams(n=1000, seed=0, max_tokens=4, allowed_token_ids=ids, temperature=temperature)
    with LLM(tiny_folder, speculative_config=write_drafter(tmp_path), dtype="float32", **SETTINGS) as llm:
        results = complete(llm, [[5]] * 3, [replace(params, seed=seed, frequency_penalty=penalty) for seed in range(3)])
    assert totals(results)[0] > 2000 and totals(results)[1] - totals(results)[0] > 100
    seen = Counter(tuple(output.token_ids[:3]) for result in results for output in result.outputs)
    answers = np.array(np.meshgrid(ids, ids, ids)).reshape(3, -1).T
    logits = dense_logits(tiny_folder, np.insert(answers[:, :2], 0, 5, axis=1))[..., ids]
    chosen = answers[..., None] == ids
    chances = softmax((logits - penalty * (chosen.cumsum(1) - chosen)) / temperature, axis=-1)[chosen].reshape(-1, 3)
    counts = [seen[tuple(row)] for row in answers.tolist()]
    expected = chances.astype(float).prod(1)
    assert stats.chisquare(counts, 3000 * expected / expected.sum()).pvalue > 0.001


def test_a_draft_model_full_of_nan_fails_no_request(tiny_folder, tiny_llm, tmp_path):
    tensors = {name: tensor * np.nan for name, tensor in tiny.llama_tensors().items()}
    with LLM(tiny_folder, speculative_config={"model": tiny.write_model(tmp_path, tensors=tensors)}, **SETTINGS) as llm:
        assert answer(complete(llm, [[1]], PARAMS[0])[0]) == answer(complete(tiny_llm, [[1]], PARAMS[0])[0])


def test_a_draft_model_with_another_tokenizer_is_refused(tiny_folder, tmp_path):
    config = write_drafter(tmp_path)
    file = tmp_path / "tokenizer.json"
    file.write_text(json.dumps(json.loads(file.read_text())).replace("<|user|>", "<|human|>"))
    with pytest.raises(ValueError, match=r"another tokenizer .* 2 tokens, such as '<\|human"):
        LLM(tiny_folder, speculative_config=config)
