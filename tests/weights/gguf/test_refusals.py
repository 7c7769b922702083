"""A GGUF file that is damaged, or that holds what the engine cannot run, is refused by name before weights are read."""

import struct
import tracemalloc

import numpy as np
import pytest

from jax_engine.model.decoder import Decoder
from jax_engine.model.families import read_architecture
from jax_engine.weights.folder import ModelFolder
from jax_engine.weights.loading import load
from jax_engine.weights.sources.choose import open_weights
from jax_engine.weights.sources.gguf import header
from tests import tiny
from tests.weights.gguf import files

DOWN = "blk.0.ffn_down.weight"


@pytest.fixture(scope="module")
def tensors():
    return files.llama_tensors()


@pytest.fixture(scope="module")
def content(tmp_path_factory, tensors):
    file = files.write(tmp_path_factory.mktemp("whole") / "model.gguf", tensors)
    open_checkpoint(file)
    return file.read_bytes()


def open_checkpoint(file, quantization=None):
    folder = ModelFolder.open(str(file))
    return open_weights(folder, Decoder(read_architecture(folder.config), np.float32), quantization, dummy=False)


def refusal(file):
    with pytest.raises(ValueError) as caught:
        open_checkpoint(file)
    assert file.name in str(caught.value)
    return str(caught.value)


def overwritten(content, after, skip, number, code="<Q"):
    """The file with a number written `skip` bytes after a text."""
    at = content.index(after.encode()) + len(after) + skip
    packed = struct.pack(code, number)
    return content[:at] + packed + content[at + len(packed) :]


def test_a_file_that_is_cut_anywhere_is_refused(content, tmp_path):
    file = tmp_path / "cut.gguf"
    for length in (0, 3, 8, 20, *range(24, 7000, 331), len(content) // 2, len(content) - 1):
        file.write_bytes(content[:length])
        assert "damaged or incomplete" in (message := refusal(file))
    assert DOWN in message


@pytest.mark.parametrize(
    ("after", "skip", "number", "code", "told"),
    [
        ("GGUF", 4, 2**60, "<Q", "claims 1152921504606846976 tensors"),
        ("GGUF", 12, 2**60, "<Q", "damaged"),
        ("GGUF", 0, 9, "<I", "version 9"),
        ("GGUF", 0, 3, ">I", "big-endian"),
        ("general.architecture", 4, 2**63, "<Q", "past the end"),
        ("tokenizer.ggml.tokens", 8, 2**40, "<Q", "a list of 1099511627776 items"),
        ("tokenizer.ggml.tokens", 8, 2**22, "<Q", "past the end"),
        ("tokenizer.ggml.token_type", 8, 2**21, "<Q", "past the end"),
        (DOWN, 0, 2**31, "<I", "past the end"),
        (DOWN, 12, 2**62, "<Q", f"{DOWN}' of shape (4611686018427387904, 512) would end"),
        (DOWN, 4, 500, "<Q", f"{DOWN}' in"),
        (DOWN, 20, 16, "<I", "has type IQ2_XXS"),
        (DOWN, 20, 999, "<I", "has type number 999"),
        (DOWN, 24, 2**63, "<Q", DOWN),
        (DOWN, 24, 0, "<Q", "runs into"),
        ("llama.block_count", 4, 2**30, "<I", "block_count 1073741824"),
        ("llama.embedding_length", 4, 2**30, "<I", "above the limit"),
        ("llama.feed_forward_length", 4, 2**30, "<I", "gives (256, 1073741824)"),
    ],
)
def test_a_size_that_the_file_cannot_hold_is_not_allocated(content, tmp_path, after, skip, number, code, told):
    file = tmp_path / "damaged.gguf"
    file.write_bytes(overwritten(content, after, skip, number, code))
    tracemalloc.start()
    try:
        assert told in refusal(file)
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()


def test_a_wrong_missing_or_unused_tensor_is_named(tensors, tmp_path):
    file = tmp_path / "model.gguf"
    transposed = files.random_blocks("Q8_0", (512, 256)), "Q8_0"
    message = refusal(files.write(file, tensors | {DOWN: transposed}))
    assert f"{DOWN}' in {file} has shape (512, 256), but the metadata gives (256, 512)" in message
    for missing in (DOWN, "blk.0.attn_k.weight", "token_embd.weight"):
        rest = {name: tensor for name, tensor in tensors.items() if name != missing}
        assert f"lacks the tensor '{missing}'" in refusal(files.write(file, rest))
    for extra in ("blk.1.ffn_down.weight", "blk.0.ffn_down.scale"):
        assert f"holds '{extra}'" in refusal(files.write(file, tensors | {extra: transposed}))


def test_what_would_change_the_maths_is_refused_by_name(tensors, tmp_path):
    file = tmp_path / "model.gguf"
    assert "general.architecture 'rwkv7'" in refusal(files.write(file, tensors, architecture="rwkv7"))
    changes = {"llama.attention.causal": False, "llama.rope.scaling.type": "dynamic", "general.type": "adapter"}
    for key, value in changes.items():
        assert key.removeprefix("llama.") in refusal(files.write(file, tensors, {key: value}))
    with pytest.raises(ValueError, match="already quantised with gguf"):
        open_checkpoint(files.write(file, tensors), "int8")


def test_a_missing_or_renamed_part_is_named(tensors, tmp_path):
    files.write(tmp_path / "model.gguf", tensors, split_max_tensors=5)
    first, second, third = sorted(tmp_path.iterdir())
    renamed = first.rename(tmp_path / "model.gguf")
    assert "split.count 3" in refusal(renamed)
    assert f"{first} does not exist" in refusal(third)
    renamed.rename(first)
    second.unlink()
    assert f"{second} does not exist" in refusal(first)


@pytest.mark.parametrize(
    ("start", "told"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n", "git lfs pull"),
        (b"<!doctype html><html>", "starts with b'<!doctype html>"),
    ],
)
def test_what_a_failed_download_left_is_named(tmp_path, start, told):
    (tmp_path / "model.gguf").write_bytes(start)
    assert told in refusal(tmp_path / "model.gguf")


def test_a_git_lfs_pointer_is_named_in_place_of_safetensors_too(tmp_path):
    tiny.write_model(tmp_path)
    (tmp_path / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(ValueError, match=r"model\.safetensors is only a Git LFS pointer"):
        open_checkpoint(tmp_path)


def test_an_image_tower_is_told_from_its_model(tensors, tmp_path):
    assert "image tower" in refusal(files.write(tmp_path / "mmproj-F16.gguf", tensors, architecture="clip"))


def test_many_keys_or_many_lists_are_refused_as_one_long_list_is(tensors, tmp_path, monkeypatch):
    monkeypatch.setattr(header, "_MAX_KEYS", 50)
    monkeypatch.setattr(header, "_MAX_LIST_ITEMS", 1000)
    file = tmp_path / "model.gguf"
    assert "keys, and the limit is 50" in refusal(files.write(file, tensors, {f"key{n}": n for n in range(50)}))
    assert "the limit is 1000" in refusal(files.write(file, tensors, {f"key{n}": [1] * 300 for n in range(4)}))


@pytest.mark.parametrize(("type_name", "at"), [("Q8_0", 0), ("Q4_1", 2), ("Q4_K", 2), ("Q6_K", 208)])
@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_a_scale_that_is_not_finite_is_refused_as_it_is_read(tensors, tmp_path, type_name, at, value):
    blocks = files.random_blocks(type_name, (256, 512))
    blocks[-1, at : at + 2] = np.array([value], np.float16).view(np.uint8)
    folder = ModelFolder.open(str(files.write(tmp_path / "model.gguf", tensors | {DOWN: (blocks, type_name)})))
    model = Decoder(read_architecture(folder.config), np.float32)
    with pytest.raises(ValueError, match=f"{DOWN}' in .*model.gguf holds a scale that is not finite"):
        load(model, open_weights(folder, model, None, dummy=False).checkpoint, lambda module: module)
