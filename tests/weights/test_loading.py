"""Which checkpoints and configs load, and how the others are refused."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from jax_engine import LLM
from tests import tiny
from tests.answers import prompt_logprobs
from tests.oracle import cases

pytestmark = pytest.mark.usefixtures("quick_compilation")
TIED = tiny.LLAMA | {"tie_word_embeddings": True}
QUERY = "model.layers.1.self_attn.q_proj.weight"


def write_sharded(folder):
    tensors = tiny.llama_tensors()
    (tiny.write_model(folder) / "model.safetensors").unlink()
    files = {name: f"model-{index % 3}.safetensors" for index, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in tensors if files[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return folder


def logprobs_of(folder, **settings):
    with LLM(folder, dtype="float32", max_num_batched_tokens=32, **settings) as llm:
        return prompt_logprobs(llm, cases.TOKENS)


def test_shards_load_like_one_file_and_files_outside_the_index_are_left_alone(tmp_path):
    save_file({"stray": np.zeros(1)}, write_sharded(tmp_path) / "consolidated.safetensors")
    np.testing.assert_allclose(logprobs_of(tmp_path), cases.golden("llama")["logprobs"], atol=3e-4)


def test_a_redundant_copy_of_a_tied_head_and_saved_rope_frequencies_change_nothing(tmp_path):
    tensors = tiny.llama_tensors(TIED)
    plain = logprobs_of(tiny.write_model(tmp_path / "plain", TIED, tensors))
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].copy()
    tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = np.ones(10, np.float32)
    np.testing.assert_array_equal(logprobs_of(tiny.write_model(tmp_path / "copy", TIED, tensors)), plain)
    del tensors["model.embed_tokens.weight"]
    np.testing.assert_array_equal(logprobs_of(tiny.write_model(tmp_path / "head only", TIED, tensors)), plain)


def test_a_body_that_was_saved_without_its_prefix_loads(tmp_path):
    tensors = {name.removeprefix("model."): tensor for name, tensor in tiny.llama_tensors().items()}
    folder = tiny.write_model(tmp_path, tiny.LLAMA, tensors)
    np.testing.assert_allclose(logprobs_of(folder), cases.golden("llama")["logprobs"], atol=3e-4)


def test_yarn_extends_the_context_past_max_position_embeddings(tmp_path):
    scaling = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
    with LLM(tiny.write_model(tmp_path, tiny.LLAMA | {"rope_scaling": scaling})) as llm:
        assert llm.config.max_model_len == 4096


def test_dummy_weights_need_no_weight_file_and_are_the_same_each_time(tmp_path):
    (tiny.write_model(tmp_path) / "model.safetensors").unlink()
    first = logprobs_of(tmp_path, load_format="dummy")
    assert first.std() > 0.1
    np.testing.assert_array_equal(logprobs_of(tmp_path, load_format="dummy"), first)


@pytest.mark.parametrize(
    ("config", "changes", "message"),
    [
        (tiny.LLAMA, {QUERY: None}, f"lacks '{QUERY}'"),
        (tiny.LLAMA, {"lm_head.weight": None}, "lacks 'lm_head.weight'"),
        (tiny.LLAMA, {"model.layers.0.mlp.experts.packed": np.zeros(3)}, "holds 'model.layers.0.mlp.experts.packed'"),
        (tiny.LLAMA, {QUERY.replace("weight", "bias"): np.zeros(120)}, "holds '.*q_proj.bias'"),
        (tiny.LLAMA, {QUERY: np.zeros((72, 120))}, r"q_proj.weight' has shape \(72, 120\)"),
        (tiny.LLAMA, {QUERY: np.zeros((120, 72), np.int8)}, "q_proj.weight' is I8"),
        (TIED, {"lm_head.weight": np.zeros((301, 72), np.float32)}, "differs .* tie_word_embeddings"),
    ],
)
def test_tensors_that_do_not_match_the_config_are_refused_by_name(tmp_path, config, changes, message):
    tensors = {name: tensor for name, tensor in (tiny.llama_tensors(config) | changes).items() if tensor is not None}
    with pytest.raises(ValueError, match=message):
        LLM(tiny.write_model(tmp_path, config, tensors))


@pytest.mark.parametrize(
    "file", ["model-1.safetensors", "config.json", "tokenizer.json", "model.safetensors.index.json"]
)
@pytest.mark.parametrize("damage", ["missing", "cut short", "empty"])
def test_a_damaged_folder_is_refused_naming_the_file(tmp_path, file, damage):
    path = write_sharded(tmp_path) / file
    if damage == "missing":
        path.unlink()
    else:
        path.write_bytes(path.read_bytes()[:-9] if damage == "cut short" else b"")
    with pytest.raises(ValueError, match=file.removesuffix(".index.json")):
        LLM(tmp_path)


def test_a_tensor_in_two_shards_is_refused(tmp_path):
    index = write_sharded(tmp_path) / "model.safetensors.index.json"
    save_file({QUERY: np.zeros((120, 72))}, tmp_path / "more.safetensors")
    index.write_text(index.read_text().replace('{"weight_map": {', '{"weight_map": {"x": "more.safetensors", '))
    with pytest.raises(ValueError, match="in another shard"):
        LLM(tmp_path)


def test_an_index_cannot_name_a_file_outside_its_folder(tmp_path):
    tiny.write_model(tmp_path / "other")
    index = write_sharded(tmp_path / "model") / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {QUERY: "../other/model.safetensors"}}))
    with pytest.raises(ValueError, match="weight_map"):
        LLM(index.parent)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mamba"}, "model_type 'mamba'.*llama"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "architectures"),
        ({"hidden_act": "relu6"}, "hidden_act 'relu6'"),
        ({"hidden_size": "72"}, "hidden_size"),
        ({"vocab_size": None}, "has no vocab_size"),
        ({"num_key_value_heads": 4}, "num_key_value_heads 4"),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "bitsandbytes"),
        ({"rms_norm_eps": 10**400}, "rms_norm_eps"),
        ({"rope_theta": 1}, "rope_theta"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope_type 'dynamic'"),
        ({"rope_scaling": {"rope_type": "longrope"}}, "rope_type 'longrope'"),
        ({"rope_scaling": {"rope_type": "linear"}}, "has no factor"),
        ({"rope_scaling": {"rope_type": "linear", "factor": 2, "mrope_section": [1]}}, "mrope_section"),
        ({"rope_parameters": {"rope_theta": 500000}}, "rope_theta as both 10000.0 and 500000"),
        ({"rope_scaling": cases.LINEAR, "rope_parameters": {"rope_theta": 500000}}, "replaces rope_parameters"),
        (cases.TINY["phi3"] | {"rope_parameters": cases.LINEAR}, "'linear' .* for phi3"),
        (cases.TINY["phi3"] | {"rope_parameters": {"rope_type": "yarn", "factor": 2}}, "needs short_factor"),
        (cases.TINY["phi3_longrope"] | {"partial_rotary_factor": 0.5}, "short_factor to be a list of 4 numbers"),
        (cases.TINY["gpt_oss"] | {"swiglu_alpha": 1.0}, "swiglu_alpha"),
        (
            cases.TINY["gpt_oss"] | {"quantization_config": {"quant_method": "bitsandbytes"}},
            "quant_method 'bitsandbytes'",
        ),
        (cases.TINY["smollm3"] | {"no_rope_layers": [1]}, "no_rope_layers"),
        (cases.TINY["qwen2_without_its_window"] | {"layer_types": [cases.SLIDING] * 2}, "use_sliding_window is false"),
        ({"per_layer_config": {"0": {"rms_norm_eps": 0.1}}}, "per_layer_config"),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused_naming_the_key(tmp_path, changes, message):
    with pytest.raises(ValueError, match=message):
        LLM(tiny.write_model(tmp_path, tiny.LLAMA | changes, tiny.llama_tensors()))
