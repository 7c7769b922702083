"""An image encoder's weights take the same trips as the decoder's, and a model without them still takes text."""

import json

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jax_engine import LLM
from tests import vision
from tests.answers import prompt_logprobs
from tests.vision_answers import SETTINGS, answers, assert_golden_answers

pytestmark = pytest.mark.usefixtures("quick_compilation")
TOWER_MATRIX = "model.vision_model.encoder.layers.1.mlp.fc1"


@pytest.fixture
def folder(tmp_path):
    return vision.write_model(tmp_path / "source", "idefics3")


def takes_images(llm):
    return llm._instance.limits.images is not None


def test_a_saved_model_keeps_its_encoder_and_opens_without_it_too(folder, tmp_path):
    with LLM(folder, **SETTINGS) as llm:
        llm.save(tmp_path / "saved")
        expected = answers(llm)
        text = prompt_logprobs(llm, [5, 6, 7])
    assert json.loads((tmp_path / "saved" / "jax-engine.json").read_text())["format_version"] == 3
    with LLM(tmp_path / "saved", **SETTINGS) as llm:
        assert answers(llm) == expected
    with LLM(tmp_path / "saved", language_model_only=True, **SETTINGS) as llm:
        np.testing.assert_array_equal(prompt_logprobs(llm, [5, 6, 7]), text)
        assert "image_encoder" not in llm.weights()
        llm.save(tmp_path / "text")
    assert json.loads((tmp_path / "text" / "jax-engine.json").read_text())["format_version"] == 1


@pytest.mark.parametrize("name", ["idefics3", "qwen3_5", "gemma3", "gemma4_causal", "gemma4_unified"])
def test_an_export_holds_the_tensors_that_transformers_saved(tmp_path, name):
    with LLM(vision.write_model(tmp_path / "source", name), **SETTINGS) as llm:
        llm.save(tmp_path / "exported", format="huggingface")
    exported = load_file(tmp_path / "exported" / "model.safetensors")
    expected = vision.tensors(name)
    if name == "gemma3":  # We write the names of the published checkpoints, which every version of transformers reads.
        expected = {key.replace("vision_tower.", "vision_tower.vision_model."): each for key, each in expected.items()}
    assert {key: tensor.shape for key, tensor in exported.items()} == {key: t.shape for key, t in expected.items()}
    assert all(np.array_equal(exported[key], expected[key]) for key in expected)
    assert (tmp_path / "exported" / "preprocessor_config.json").exists()


def test_new_weights_reach_the_encoder_and_its_cached_features_go(folder):
    with LLM(folder, load_format="dummy", **SETTINGS) as llm:
        answers(llm)
        llm.update_weights(vision.tensors("idefics3"))
        assert_golden_answers(llm, "idefics3")
        weights = llm.weights()
        llm.sleep(2)
        llm.update_weights(weights)
        llm.wake_up()
        assert_golden_answers(llm, "idefics3")
        logprobs = jax.nn.log_softmax(jax.jit(llm.forward)(weights, np.array([5, 6])).logits)
        np.testing.assert_allclose(prompt_logprobs(llm, [5, 6]), logprobs[0, 6], atol=1e-4)
    with LLM(folder, weights=weights, **SETTINGS) as llm:
        assert_golden_answers(llm, "idefics3")


def test_a_model_whose_tower_cannot_run_takes_text_and_says_why(folder, caplog):
    whole = vision.tensors("idefics3")
    text = {name: tensor for name, tensor in whole.items() if "text_model" in name or "lm_head" in name}

    def reason(tensors, **settings):
        save_file(tensors, folder / "model.safetensors")
        caplog.clear()
        with LLM(folder, **SETTINGS, **settings) as llm:
            assert not takes_images(llm)
        (line,) = [line for line in caplog.messages if "only text" in line]
        return line

    assert "lacks 'model.vision_model." in reason(text)
    assert "no place for" in reason(whole | {"model.vision_model.adapter.weight": np.zeros(3)})
    assert "given weights" in reason(whole, weights=text)
    assert "hidden_act 'relu'" in reason(whole, hf_overrides={"vision_config": {"hidden_act": "relu"}})


def test_a_model_that_would_see_past_its_window_in_an_image_takes_only_text(tmp_path, caplog):
    folder = vision.write_model(tmp_path, "gemma4_unified")
    with LLM(folder, mm_processor_kwargs={"max_soft_tokens": 140}, **SETTINGS) as llm:
        assert llm._instance.limits.images is None
    assert "140 tokens would pass the window of 96" in caplog.text


def test_a_layer_that_a_checkpoint_stores_in_fp8_runs(folder):
    tensors = vision.tensors("idefics3")
    codes = (tensors[f"{TOWER_MATRIX}.weight"] * 64).astype("float8_e4m3fn")
    save_file(tensors | {f"{TOWER_MATRIX}.weight": codes.astype("f") / 64}, folder / "model.safetensors")
    with LLM(folder, **SETTINGS) as llm:
        expected = answers(llm)["one"]["logprobs"]
    stored = {f"{TOWER_MATRIX}.weight": codes, f"{TOWER_MATRIX}.weight_scale": np.array(1 / 64, "f")}
    save_file(tensors | stored, folder / "model.safetensors")
    config = vision.CASES["idefics3"].config | {"quantization_config": {"quant_method": "fp8"}}
    (folder / "config.json").write_text(json.dumps(config))
    with LLM(folder, **SETTINGS) as llm:
        np.testing.assert_allclose(answers(llm)["one"]["logprobs"], expected, atol=0.02)


def test_an_adapter_may_change_the_decoder_but_not_the_encoder(folder, tmp_path):
    file = tmp_path / "adapter" / "adapter_model.safetensors"
    with LLM(folder, **SETTINGS) as llm:
        llm.save_adapter(llm.new_adapter(rank=2), file.parent)
        assert all(".text_model." in name for name in load_file(file))
        llm.load_adapter(file.parent)
        shapes = {"A": (2, 42), "B": (50, 2)}
        added = {f"base_model.model.{TOWER_MATRIX}.lora_{key}.weight": np.ones(shapes[key], "f") for key in shapes}
        save_file(load_file(file) | added, file)
        with pytest.raises(ValueError, match=r"fc1\.lora_B\.weight' adapts the image encoder"):
            llm.load_adapter(file.parent)
        untrained = {
            name: factor * ("lora_A" in name) for name, factor in added.items()
        }  # as training on text leaves it
        save_file(load_file(file) | untrained, file)
        assert all(".text_model." in name for name in llm.load_adapter(file.parent).factors)


def test_a_step_grows_to_hold_a_crop_whose_tokens_see_each_other(tmp_path, caplog):
    with LLM(vision.write_model(tmp_path, "gemma4"), **SETTINGS) as llm:
        assert llm.config.max_num_batched_tokens == 70 + SETTINGS["max_num_seqs"]
    assert "max_num_batched_tokens is 74, not 21" in caplog.text
