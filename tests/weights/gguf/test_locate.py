"""Which GGUF file a name means, in a folder and on a stand-in for the Hub."""

import os
import shutil
import tempfile

import pytest
from huggingface_hub import constants

from jax_engine.core.config import EngineConfig
from jax_engine.weights.fingerprint import sampled_digest, weights_digest
from jax_engine.weights.folder import ModelFolder
from tests import tiny
from tests.weights.gguf import files
from tests.weights.stand_in_hub import NAME, serving

SPLIT = [f"UD-Q4_K_XL/M-UD-Q4_K_XL-0000{number}-of-00002.gguf" for number in (1, 2)]
MEANINGS = {
    ":Q4_K_M": ["M-Q4_K_M.gguf"],
    ":q4_k_m": ["M-Q4_K_M.gguf"],
    ":Q4_K": ["M.q4_k.gguf"],
    ":F16": ["M-F16.gguf"],
    ":UD-Q4_K_XL": SPLIT,
    ":Q4_K_XL": SPLIT,
    "/M-F16.gguf": ["M-F16.gguf"],
    f"/{SPLIT[1]}": SPLIT,
}


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("repository")
    tensors = {"token_embd.weight": files.llama_tensors()["token_embd.weight"]}
    for name in ("M-Q4_K_M", "M-UD-Q4_K_M", "M.q4_k", "M-F16", "M-BF16", "M-IQ2_XS", "mmproj-F16"):
        files.write(folder / f"{name}.gguf", tensors, {"general.name": name})
    files.write(folder / "UD-Q4_K_XL/M-UD-Q4_K_XL.gguf", files.llama_tensors(), split_max_tensors=6)
    (folder / "M-Q4_K_M-00001-of-00001.gguf").write_bytes(b"the same model, split")
    (folder / "config.json").write_text("{}")
    return folder


@pytest.fixture
def hub(repository, tmp_path, monkeypatch):
    with serving(tmp_path, monkeypatch) as hub:
        hub.push({file.relative_to(repository).as_posix(): file.read_bytes() for file in repository.rglob("*.*")})
        yield hub


def opened(name, **settings):
    return ModelFolder.of_model(EngineConfig(model=str(name), **settings))


@pytest.mark.parametrize(("ending", "meant"), MEANINGS.items())
def test_only_the_named_file_is_fetched_and_it_then_opens_offline(hub, repository, monkeypatch, ending, meant):
    assert opened(f"{repository}{ending}").weight_files() == [repository / name for name in meant]
    online = opened(NAME + ending).weight_files()
    assert [file.read_bytes() for file in online] == [(repository / name).read_bytes() for name in meant]
    assert {path.partition(f"{hub.head}/")[2] for path in hub.paths if "/resolve/" in path} == set(meant)
    hub.faults = {"": 500}
    assert opened(NAME + ending).weight_files() == online
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert opened(NAME + ending).weight_files() == online
    with pytest.raises(ValueError, match="the cache has no whole copy"):
        opened(f"{NAME}:BF16")


def test_a_missing_or_unsupported_type_is_told_with_the_choices_and_nothing_is_fetched(hub, repository):
    choices = "BF16, F16, IQ2_XS, Q4_K, Q4_K_M, UD-Q4_K_M, UD-Q4_K_XL"
    for name in (NAME, f"{NAME}:Q8_0", f"{NAME}:IQ2_XS", repository, f"{repository}:Q8_0"):
        with pytest.raises(ValueError, match=choices):
            opened(name)
    assert not [path for path in hub.paths if path.endswith(".gguf")]


@pytest.mark.parametrize("digest", [weights_digest, sampled_digest])
def test_two_files_of_one_place_are_different_models(hub, repository, digest):
    for place in (NAME, repository):
        first, again, other = (digest(opened(f"{place}:{type_name}")) for type_name in ("F16", "f16", "BF16"))
        assert first == again != other


def test_a_folder_means_its_one_gguf_file_unless_it_has_safetensors(tmp_path):
    file = files.write(tmp_path / "model.gguf")
    (tmp_path / "mmproj-F16.gguf").touch()
    assert opened(tmp_path).weight_files() == [file]
    tiny.write_model(tmp_path)
    assert opened(tmp_path).weight_files() == [tmp_path / "model.safetensors"]
    assert opened(tmp_path, load_format="gguf").weight_files() == [file]
    assert opened(file.rename(tmp_path / "sha256-0123")).config["model_type"] == "llama"


def test_the_small_files_go_with_the_model(tmp_path):
    folder = opened(files.write(tmp_path / "model.gguf"))
    path = folder.path
    assert (path / "tokenizer.json").exists()
    del folder
    assert not path.exists()


def test_small_files_that_a_killed_process_left_are_removed_and_those_in_use_are_not(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    file = files.write(tmp_path / "model.gguf")
    live = opened(file)
    abandoned = shutil.copytree(live.path, f"{live.path}-copy")  # A killed process leaves its files unlocked.
    opened(file)
    assert not os.path.exists(abandoned)
    assert (live.path / "tokenizer.json").exists()


def test_a_mistyped_file_in_a_local_folder_is_not_sought_on_the_hub(hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    files.write(tmp_path / "models/small/model.gguf")
    for name in ("models/other.gguf", "models/small/other.gguf"):
        with pytest.raises(ValueError, match=r"other\.gguf does not exist"):
            opened(name)
    assert not hub.paths
    (tmp_path / NAME).parent.mkdir()
    assert opened(f"{NAME}:M-F16.gguf").hub_name == NAME
