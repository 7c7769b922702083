"""Which of a folder's files are read, and which wins where they disagree."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from jax_engine import LLM, SamplingParams
from jax_engine.api.instance import ModelInstance
from jax_engine.core.config import EngineConfig
from jax_engine.weights.folder import MARKER, TOKENIZER_FILES, ModelFolder, last_save
from tests import tiny

INDEX = "model.safetensors.index.json"
TOOL_USE = "additional_chat_templates/tool_use.jinja"


def write(folder, files, **config):
    tiny.write_model(folder, tiny.LLAMA | config)
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return folder


def weight_file_names(folder):
    return [file.relative_to(folder).as_posix() for file in ModelFolder.open(str(folder)).weight_files()]


def sampling_defaults(folder):
    instance = ModelInstance(EngineConfig(model=str(folder), max_model_len=64))
    instance.close()
    return instance.sampling_defaults


@pytest.mark.parametrize(
    ("generation", "stop_ids"),
    [
        ({"eos_token_id": [9]}, {9}),
        ({"eos_token_id": [9, tiny.VOCAB, -1, "x", None]}, {9}),
        ({"temperature": 0.5}, set()),
        (None, {7}),
    ],
)
def test_generation_config_replaces_the_ending_tokens_of_config_json(tmp_path, generation, stop_ids):
    write(tmp_path, {"generation_config.json": generation} if generation else {}, eos_token_id=7)
    tokens = [7, 9, tiny.EOS]
    with LLM(tmp_path, max_model_len=64) as llm:
        results = llm.generate(["a"] * 3, [SamplingParams(allowed_token_ids=[id], max_tokens=2) for id in tokens])
    ended = {id for id, result in zip(tokens, results, strict=True) if result.outputs[0].finish_reason == "stop"}
    assert ended == stop_ids | {tiny.EOS}


def test_penalties_and_length_default_to_generation_configs(tmp_path):
    generation = {"presence_penalty": 1.5, "frequency_penalty": -0.5, "max_new_tokens": 3, "do_sample": False}
    write(tmp_path, {"generation_config.json": generation}, temperature=0.25)
    assert sampling_defaults(tmp_path) == {"presence_penalty": 1.5, "frequency_penalty": -0.5, "max_tokens": 3}


def test_an_older_model_keeps_its_sampling_defaults_in_config_json(tmp_path):
    assert sampling_defaults(write(tmp_path, {}, temperature=0.25, max_length=20)) == {"temperature": 0.25}


def test_settings_that_cannot_apply_are_dropped_with_a_warning(tmp_path, caplog):
    bad = {"temperature": -1, "top_k": "many", "max_new_tokens": 0, "suppress_tokens": [3], "eos_token_id": 999}
    write(tmp_path, {"generation_config.json": bad | {"top_p": 0.5, "num_beams": 1}})
    assert sampling_defaults(tmp_path) == {"top_p": 0.5}
    assert [key for key in [*bad, "num_beams"] if key in caplog.text] == list(bad)


@pytest.mark.parametrize("has_shard", [True, False])
def test_a_single_weight_file_wins_over_an_index(tmp_path, has_shard):
    write(tmp_path, {INDEX: {"weight_map": {"x": "old.safetensors"}}})
    if has_shard:
        save_file({"x": np.zeros(1)}, tmp_path / "old.safetensors")
    assert weight_file_names(tmp_path) == ["model.safetensors"]


@pytest.mark.parametrize("named", ["parts/new.safetensors", "new.safetensors.index.json"])
def test_the_weights_that_config_json_names_win_over_both(tmp_path, named):
    index = {"weight_map": {"x": "parts/new.safetensors"}}
    write(tmp_path, {"parts/new.safetensors": "", "new.safetensors.index.json": index}, transformers_weights=named)
    assert weight_file_names(tmp_path) == ["parts/new.safetensors"]


@pytest.mark.parametrize("named", ["../model.safetensors", "/model.safetensors", "model.bin", 3])
def test_config_json_can_name_only_safetensors_in_its_folder(tmp_path, named):
    with pytest.raises(ValueError, match="transformers_weights"):
        weight_file_names(write(tmp_path, {}, transformers_weights=named))


@pytest.mark.parametrize("absent", ["config.json", "model.safetensors"])
def test_an_adapters_folder_is_refused_as_one(tmp_path, absent):
    (write(tmp_path, {"adapter_config.json": {}}) / absent).unlink()
    with pytest.raises(ValueError, match="PEFT adapter"):
        LLM(tmp_path)


def test_the_tokenizers_files_include_the_older_and_the_nested_ones(tmp_path):
    write(tmp_path, {TOOL_USE: "{{ tools }}", "added_tokens.json": {}, "additional_chat_templates/notes.txt": ""})
    files = ModelFolder.open(str(tmp_path)).read_files(TOKENIZER_FILES)
    assert set(files) == {"config.json", "tokenizer.json", "tokenizer_config.json", "added_tokens.json", TOOL_USE}


def test_a_save_may_list_additional_templates_but_no_file_elsewhere(tmp_path):
    def listing(name):
        (tmp_path / MARKER).write_text(json.dumps({"format_version": 1, "save": 1, "files": [name]}))
        return last_save(tmp_path)[1]

    assert listing(TOOL_USE) == [TOOL_USE]
    for name in ["../config.json", "/config.json", "other/config.json", "additional_chat_templates/a/b.jinja", 3]:
        with pytest.raises(ValueError, match="must be a list"):
            listing(name)
