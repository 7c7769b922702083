"""A GGUF file that is damaged, or that holds what the engine cannot run, is refused by name before weights are read."""

import struct
import tracemalloc

import numpy as np
import pytest

from jax_engine.model.decoder import Decoder
from jax_engine.model.families import read_architecture
from jax_engine.weights.folder import ModelFolder
from jax_engine.weights.sources.choose import open_weights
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
        ("tokenizer.ggml.token_type", 8, 2**22, "<Q", "past the end"),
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
