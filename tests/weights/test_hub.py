"""Models opened by name, against a stand-in for the Hub."""

import json

import pytest
from huggingface_hub import constants

from jax_engine.core.config import EngineConfig
from jax_engine.weights import hub as fetching
from jax_engine.weights.folder import TOKENIZER_FILES, ModelFolder
from tests.weights.stand_in_hub import HALF_THEN_SILENCE, NAME, SILENCE, serving

TOOL_USE = "additional_chat_templates/tool_use.jinja"
OLD = {"config.json": b'{"v": 1}', "tokenizer.json": b"{}", "model.safetensors": b"old weights"}
NEW = {"config.json": b'{"v": 2}', "tokenizer.json": b"[]", "model.safetensors": b"new weights"}
SHARDS = {
    "model.safetensors.index.json": json.dumps({"weight_map": {"x": "a.safetensors", "y": "b.safetensors"}}).encode(),
    "a.safetensors": b"first",
    "b.safetensors": b"second",
}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with serving(tmp_path, monkeypatch) as hub:
        hub.push(OLD)
        yield hub


@pytest.fixture
def go_offline(monkeypatch):
    return lambda: monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


@pytest.fixture
def impatient(monkeypatch):
    def shorten():
        monkeypatch.setattr(fetching, "SECONDS_IF_CACHED", 0.2)
        monkeypatch.setattr(fetching, "SECONDS_IF_NOT_CACHED", 0.2)

    return shorten


def weights(revision=None):
    return [file.read_bytes() for file in ModelFolder.open(NAME, revision).weight_files()]


def test_opening_fetches_additional_templates_and_no_weights(hub):
    hub.push(OLD | {TOOL_USE: b"{{ tools }}", "added_tokens.json": b"{}"})
    files = ModelFolder.open(NAME).read_files([*TOKENIZER_FILES, "*.safetensors"])
    assert set(files) == {"config.json", "tokenizer.json", "added_tokens.json", TOOL_USE}


def test_a_single_weight_file_on_the_hub_wins_over_an_index(hub):
    hub.push(OLD | SHARDS)
    assert weights() == [b"old weights"]
    assert not any(path.endswith("a.safetensors") for path in hub.paths)


@pytest.mark.parametrize("fault", [SILENCE, 500, 503, 429])
@pytest.mark.parametrize("part", ["/revision/", "/tree/", "config.json"])
def test_a_cached_model_opens_when_the_hub_fails(hub, impatient, caplog, part, fault):
    weights()
    hub.push(NEW)
    hub.faults = {part: fault}
    impatient()
    assert weights() == [b"old weights"]
    assert f"Using the cached {NAME}" in caplog.text


def test_a_silent_hub_and_an_empty_cache_are_an_error(hub, impatient):
    hub.faults = {"": SILENCE}
    impatient()
    with pytest.raises(ValueError, match=f"{NAME}.* did not supply it.*no answer"):
        weights()


def test_a_newer_commit_serves_offline_starts_once_its_weights_have_arrived(hub, go_offline):
    weights()
    hub.push(NEW)
    assert weights() == [b"new weights"]
    go_offline()
    hub.paths.clear()
    assert weights() == [b"new weights"]
    assert not hub.paths


def test_a_start_that_never_asks_for_the_weights_leaves_offline_starts_working(hub, go_offline):
    weights()
    hub.push(NEW)
    assert ModelFolder.open(NAME).config == {"v": 2}
    go_offline()
    assert (ModelFolder.open(NAME).config, weights()) == ({"v": 1}, [b"old weights"])


@pytest.mark.parametrize("fault", [500, HALF_THEN_SILENCE])
def test_a_failed_download_of_a_shard_leaves_offline_starts_working(hub, go_offline, monkeypatch, fault):
    weights()
    hub.push({"config.json": NEW["config.json"], **SHARDS})
    folder = ModelFolder.open(NAME)
    hub.faults = {"b.safetensors": fault}
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 0.05)
    with pytest.raises(ValueError, match="lacks some of its weights"):
        folder.weight_files()
    go_offline()
    assert weights() == [b"old weights"]


def test_a_tokenizer_that_was_fetched_alone_opens_offline(hub, go_offline):
    ModelFolder.open(NAME)
    go_offline()
    assert ModelFolder.open(NAME).read_files(["tokenizer.json"]) == {"tokenizer.json": b"{}"}
    with pytest.raises(ValueError, match="weights"):
        weights()


def test_a_partly_filled_cache_is_completed_online_and_refused_offline(hub, go_offline):
    hub.push(OLD | {"generation_config.json": b"{}"})
    file = ModelFolder.open(NAME).path / "generation_config.json"
    file.unlink()
    ModelFolder.open(NAME)
    file.unlink()
    go_offline()
    with pytest.raises(ValueError, match="no whole copy"):
        ModelFolder.open(NAME)


def test_a_cached_commit_opens_without_the_hub(hub):
    weights(hub.head)
    hub.paths.clear()
    assert weights(hub.head) == [b"old weights"]
    assert not hub.paths


def test_the_token_and_the_download_folder_serve_every_fetch(hub, tmp_path):
    old = hub.head
    hub.push(NEW)
    config = EngineConfig(NAME, download_dir=tmp_path / "own", hf_token="hunter2", tokenizer_revision=old)
    folder = ModelFolder.of_model(config)
    (file,) = folder.weight_files()
    assert file.read_bytes() == b"new weights"
    assert folder.tokenizer_folder(config).read_files(["tokenizer.json"]) == {"tokenizer.json": b"{}"}
    assert [path.name for path in tmp_path.iterdir()] == ["own"]
    assert hub.authorizations == {"Bearer hunter2"}
    assert "hunter2" not in repr((config, folder))


def test_a_processors_files_are_fetched_with_the_other_small_files(hub):
    files = dict.fromkeys(("preprocessor_config.json", "processor_config.json", "chat_template.json"), b"{}")
    hub.push(NEW | files)
    assert ModelFolder.open(NAME).read_files(list(files)) == files
