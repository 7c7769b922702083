"""The settings that change what a model's files say: hf_overrides and override_generation_config."""

import json

import pytest

from jax_engine import LLM, SamplingParams
from jax_engine.model.config_overrides import overridden
from jax_engine.model.families import read_architecture
from tests import tiny

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
BASE = {key: value for key, value in tiny.LLAMA.items() if "rope" not in key}
SMALL = {"max_model_len": 32, "max_num_seqs": 1, "max_num_batched_tokens": 8}


def spellings(theta, scaling):
    """One RoPE, as transformers 4 and 5 write it."""
    parameters = {"rope_type": "default", **(scaling or {}), "rope_theta": theta}
    return [{"rope_theta": theta, "rope_scaling": scaling}, {"rope_parameters": parameters}]


@pytest.mark.parametrize("stored", [*spellings(500, None), *spellings(500, LLAMA3)])
@pytest.mark.parametrize(
    ("override", "theta", "scaling"),
    [
        ({"rope_scaling": YARN}, 500, YARN),
        ({"rope_scaling": {"type": "linear", "factor": 2}}, 500, {"rope_type": "linear", "factor": 2}),
        ({"rope_parameters": YARN}, 500, YARN),
        ({"rope_parameters": YARN | {"rope_theta": 900}}, 900, YARN),
        ({"rope_scaling": None, "rope_theta": 900}, 900, None),
    ],
)
@pytest.mark.parametrize("place", ["plain", "inside the wrapper", "beside the wrapper"])
def test_a_rope_override_holds_in_any_spelling(stored, override, theta, scaling, place):
    config = BASE | stored
    if place != "plain":
        text_config = config | {"model_type": "mistral"}
        config = {"model_type": "mistral3", "text_config": text_config}
        override = {"text_config": override} if place == "inside the wrapper" else override
    before = json.dumps(config)
    expected = read_architecture(BASE | spellings(theta, scaling)[0])
    assert read_architecture(overridden(config, override)).ropes == expected.ropes
    assert json.dumps(config) == before


def test_a_flat_scaling_reaches_only_the_full_attention_layers():
    ropes = {"full_attention": {"rope_type": "default", "rope_theta": 9}, "sliding_attention": {"rope_theta": 5}}
    changed = overridden({"rope_parameters": ropes}, {"rope_scaling": YARN})
    assert changed["rope_parameters"] == ropes | {"full_attention": YARN | {"rope_theta": 9}}
    assert not changed["rope_scaling"]


@pytest.mark.parametrize("config", [BASE, {"model_type": "mistral3", "text_config": BASE}])
def test_a_key_that_the_file_lacks_is_warned_of(config, caplog):
    overridden(config, {"rope_scaling": YARN, "hidden_size": 8})
    assert not caplog.records
    overridden(config, {"rope_scalling": YARN, "hidden_size": 8})
    assert "has no 'rope_scalling'." in caplog.text


def logprobs(llm):
    params = SamplingParams(max_tokens=1, prompt_logprobs=0)
    (result,) = llm.generate({"prompt_token_ids": list(range(1, 9))}, params, use_tqdm=False)
    return [entry.logprob for position in result.prompt_logprobs[1:] for entry in position.values()]


def test_an_overridden_model_and_its_checkpoint_answer_as_an_edited_one(tiny_folder, tiny_llm, tmp_path):
    changes = {"rms_norm_eps": 0.5}
    with LLM(tiny.write_model(tmp_path / "edited", tiny.LLAMA | changes), **SMALL) as edited:
        expected = logprobs(edited)
    with LLM(tiny_folder, hf_overrides=changes, hf_token="hunter2", **SMALL) as llm:
        assert logprobs(llm) == expected != logprobs(tiny_llm)
        assert llm.config.hf_token is None
        llm.save(tmp_path / "saved")
    with LLM(tmp_path / "saved", **SMALL) as reopened:
        assert logprobs(reopened) == expected


def test_overridden_sampling_defaults_win_and_limit_the_answer(tmp_path):
    folder = tiny.write_model(tmp_path)
    (folder / "generation_config.json").write_text(json.dumps({"temperature": 0.7, "top_k": 5, "top_p": 0.5}))
    overrides = {"temperature": 0.2, "top_p": None, "max_new_tokens": 3}
    with LLM(folder, override_generation_config=overrides, **SMALL) as llm:
        assert llm.get_default_sampling_params() == SamplingParams(temperature=0.2, top_k=5, max_tokens=3)
        (result,) = llm.generate("a", SamplingParams(max_tokens=9, ignore_eos=True), use_tqdm=False)
        assert len(result.outputs[0].token_ids) == 3


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"override_generation_config": {"temperature": -1}}, "override_generation_config: temperature"),
        ({"kv_cache_dtype": "float32"}, "kv_cache_dtype float32 .* runs in bfloat16"),
        ({"hf_overrides": {"rope_scaling": "yarn"}}, "rope_scaling in hf_overrides"),
    ],
)
def test_a_wrong_override_is_refused_by_name(settings, message, tiny_folder):
    with pytest.raises(ValueError, match=message):
        LLM(tiny_folder, **settings)
