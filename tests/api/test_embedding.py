"""`LLM.embed` and `LLM.score`: their options, their refusals and the promises."""

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jax_engine import LLM, LoRARequest, PoolingParams
from jax_engine.core.checks import InvalidRequestError
from tests import tiny
from tests.compilation import no_compilation
from tests.oracle import embedding_cases as cases
from tests.pooled import assert_golden, case_values, embed, golden, score

SHORT = cases.TEXTS[:4]
CLS, SEP = 2, 3


def start(folder, name, **settings):
    return LLM(cases.write_tiny(folder, name), dtype="float32", kernel_backend="cpu", **settings)


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    with start(tmp_path_factory.mktemp("bert"), "bert", hf_overrides={"matryoshka_dimensions": [8]}) as llm:
        yield llm


@pytest.fixture(scope="module")
def scorer(tmp_path_factory):
    with start(tmp_path_factory.mktemp("scorer"), "bert_scorer") as llm:
        yield llm


@pytest.mark.parametrize("name", ["bert", "xlm_roberta_scorer", "qwen3_with_a_mean"])
def test_neighbours_buckets_chunks_and_threads_change_no_bit(tmp_path, monkeypatch, name):
    with start(tmp_path, name) as llm:
        alone = np.concatenate([case_values(llm, name, slice(at, at + 1)) for at in range(len(golden(name)))])
        np.testing.assert_array_equal(case_values(llm, name), alone)
        np.testing.assert_array_equal(case_values(llm, name, slice(None, None, -1))[::-1], alone)
    monkeypatch.setenv("JAX_ENGINE_CPU_THREADS", "5")
    with start(tmp_path, name, max_num_batched_tokens=23 if "qwen" in name else 70) as llm:
        np.testing.assert_array_equal(case_values(llm, name), alone)


def test_a_decoders_last_token_reuses_cached_pages_and_keeps_its_bits(tmp_path):
    with start(tmp_path, "qwen3") as llm:
        first, again = (llm.embed(cases.LONG[:60], use_tqdm=False)[0] for _ in range(2))
    assert (first.num_cached_tokens, again.num_cached_tokens) == (0, 48)
    assert first.outputs == again.outputs


def test_a_warm_engine_compiles_nothing(bert, scorer):
    bert._instance.warm_up()
    scorer._instance.warm_up()
    with no_compilation():
        for count in (1, 3, 200):
            embed(bert, [cases.TEXTS[3]] * count, dimensions=8)
            score(scorer, "Wet?", [cases.LONG] * count, truncate_prompt_tokens=20 + count // 4)


def test_a_state_that_is_not_finite_fails_its_call_and_no_later_one(tmp_path):
    with start(tmp_path, "bert") as llm:
        name = "embeddings.word_embeddings.weight"
        table = tiny.random_tensor(name, (140, cases.WIDTH))
        table[139] = np.nan
        llm.update_weights({name: table})
        with pytest.raises(RuntimeError, match="prompt 1 has no result"):
            embed(llm, ["a", {"prompt_token_ids": [CLS, 139, SEP]}, "b"])
        assert_golden(llm, "bert")


def test_dimensions_cut_before_normalising(bert):
    np.testing.assert_allclose(embed(bert, SHORT, dimensions=8), unit(golden("bert")[:4, :8]), atol=1e-5)
    raw = embed(bert, SHORT, use_activation=False)
    assert np.linalg.norm(raw, axis=1).min() > 2
    np.testing.assert_allclose(unit(raw), golden("bert")[:4], atol=1e-5)


def test_an_embedders_score_is_the_cosine(bert):
    vectors = golden("bert")[:4]
    np.testing.assert_allclose(score(bert, SHORT[0], SHORT), vectors @ vectors[0], atol=1e-5)
    np.testing.assert_allclose(score(bert, SHORT, SHORT[::-1]), (vectors * vectors[::-1]).sum(1), atol=1e-5)


def test_a_cross_encoder_gives_its_logit_without_the_activation(scorer):
    (logit,) = score(scorer, *cases.PAIRS[0], use_activation=False)
    assert 1 / (1 + np.exp(-logit)) == pytest.approx(golden("bert_scorer")[0], abs=1e-5)


@pytest.mark.parametrize("copies", [1, 4], ids=["short", "read in pieces"])
@pytest.mark.parametrize(("side", "kept"), [("right", slice(8)), ("left", slice(-8, None))])
def test_truncation_cuts_one_end_and_keeps_the_special_tokens(bert, copies, side, kept):
    text = cases.LONG * copies
    ids = bert.get_tokenizer().encode(text)
    params = PoolingParams(truncate_prompt_tokens=10, truncation_side=side)
    results = bert.embed([text, {"prompt_token_ids": ids}], pooling_params=params, use_tqdm=False)
    assert [result.prompt_token_ids for result in results] == [[CLS, *ids[1:-1][kept], SEP]] * 2
    assert results[0].outputs == results[1].outputs


def test_a_text_of_exactly_the_models_length_is_taken_and_one_more_token_is_refused(bert, scorer):
    assert len(bert.embed("a " * 68, use_tqdm=False)[0].prompt_token_ids) == 70
    with pytest.raises(InvalidRequestError, match=r"item 1: .* 70 tokens, and there are 71 .*truncate_prompt_tokens"):
        embed(bert, ["a", "a " * 69])
    with pytest.raises(InvalidRequestError, match="there are 71 in documents and its query"):
        score(scorer, "a " * 34, "b " * 34)


@pytest.mark.parametrize(
    ("prompt", "params", "message"),
    [
        ("a" * 10**7, {}, "10000000 characters"),
        ("\ud800", {}, "valid Unicode"),
        ({"prompt_token_ids": [140]}, {}, "140"),
        ({"prompt_token_ids": []}, {}, "is empty"),
        ("a", {"dimensions": 9}, r"one of this model's \[8\]"),
        ("a", {"dimensions": 37}, "dimensions"),
        ("a", {"truncate_prompt_tokens": 2}, "more than the 2 special tokens"),
        ("a", {"truncate_prompt_tokens": 71}, "truncate_prompt_tokens"),
        ("a", {"truncation_side": "middle"}, "left or right"),
        ("a", {"prompt_name": "query"}, "prompt_name 'query' .* it has none"),
        ("a", {"normalize": True, "use_activation": False}, "the two differ"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_bad_call_is_refused_with_its_cause(bert, prompt, params, message):
    with pytest.raises(InvalidRequestError, match=message):
        embed(bert, prompt, **params)


def test_a_model_is_asked_only_for_what_it_gives(bert, scorer, tiny_llm):
    for call, message in [
        (lambda: bert.generate("a"), "does not generate"),
        (lambda: scorer.embed("a"), "cross-encoder"),
        (lambda: tiny_llm.embed("a"), "runner set to pooling"),
        (lambda: scorer.score(["a", "b"], ["a", "b", "c"]), "2 texts for the 3"),
    ]:
        with pytest.raises(InvalidRequestError, match=message):
            call()


@pytest.mark.parametrize(
    ("name", "format"),
    [
        ("bert_with_projections", "jax-engine"),
        ("bert_with_projections", "huggingface"),
        ("bert_scorer", "huggingface"),
        ("qwen3", "huggingface"),
    ],
)
def test_a_saved_model_opens_as_the_same_model(tmp_path, name, format):
    with start(tmp_path / "source", name) as llm:
        llm.save(tmp_path / "saved", format=format)
    with LLM(tmp_path / "saved") as llm:
        assert_golden(llm, name)


def test_settings_make_an_embedder_of_a_bare_decoder_and_are_saved_with_it(tmp_path):
    name = "qwen3_with_a_mean"
    (cases.write_tiny(tmp_path / "source", name) / "modules.json").unlink()
    settings = {"runner": "pooling", "pooler_config": {"pooling_type": "MEAN", "normalize": False}}
    with LLM(tmp_path / "source", dtype="float32", max_model_len=70, **settings) as llm:
        assert_golden(llm, name)
        llm.save(tmp_path / "saved")
    with LLM(tmp_path / "saved", max_model_len=70) as llm:
        assert_golden(llm, name)


def test_a_cross_encoders_adapter_has_transformers_names_and_scores_as_if_merged(tmp_path, quick_compilation):
    random = np.random.default_rng(0)
    with start(tmp_path, "bert_scorer", enable_lora=True) as llm:
        adapter = jax.tree.map(lambda zeros: random.normal(0, 0.1, zeros.shape).astype("f"), llm.new_adapter())
        llm.save_adapter(adapter, tmp_path / "adapter")
        (result,) = llm.score(*cases.PAIRS[0], lora_request=LoRARequest("a", 1, str(tmp_path / "adapter")))
        assert_golden(llm, "bert_scorer")
    tensors = load_file(tmp_path / "model.safetensors")
    factors = load_file(tmp_path / "adapter" / "adapter_model.safetensors")
    for name in (name for name in factors if "lora_A" in name):
        addend = factors[name.replace("lora_A", "lora_B")] @ factors[name]
        tensors[name.removeprefix("base_model.model.").replace("lora_A.", "")] += addend
    save_file(tensors, tmp_path / "model.safetensors")
    with LLM(tmp_path) as merged:
        assert result.outputs.score == pytest.approx(score(merged, *cases.PAIRS[0])[0], abs=1e-5)
    assert abs(result.outputs.score - golden("bert_scorer")[0]) > 1e-3
