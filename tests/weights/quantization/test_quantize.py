"""Whole quantised models: published checkpoints against their writers' logprobs, and quantising on load."""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.tree_util import Partial
from safetensors.numpy import load_file, save_file

from jax_engine import LLM
from jax_engine.model import dense
from tests import tiny
from tests.answers import dense_model, prompt_logprobs
from tests.oracle import cases
from tests.oracle.rounding import rounded_product

pytestmark = pytest.mark.usefixtures("quick_compilation")
WRITTEN = sorted(file.parent for file in Path(cases.__file__).parent.glob("quantized/*/golden.json"))


def published(folder, name):
    shutil.copytree(WRITTEN[0].with_name(name), folder, dirs_exist_ok=True)
    tiny.write_tokenizer(folder)
    return folder


def engine_logprobs(folder, **settings):
    with LLM(folder, dtype="float32", max_num_batched_tokens=8, **settings) as llm:
        return prompt_logprobs(llm, cases.TOKENS)


def dense_logprobs(model):
    logprobs = jax.jit(lambda model: jax.nn.log_softmax(model(np.array(cases.TOKENS))))(model)
    return np.asarray(logprobs)[range(len(cases.TOKENS) - 1), cases.TOKENS[1:]]


@pytest.mark.parametrize("name", [folder.name for folder in WRITTEN])
def test_a_checkpoint_from_its_real_writer_gives_the_writers_logprobs(tmp_path, monkeypatch, name):
    expected = json.loads((published(tmp_path, name) / "golden.json").read_text())["logprobs"]
    model = dense_model(tmp_path)
    np.testing.assert_allclose(dense_logprobs(model), expected, atol=5e-3)
    if "mixed" in name or "mixtral" in name:
        np.testing.assert_allclose(engine_logprobs(tmp_path, kernel_backend="xla"), expected, atol=5e-3)
    monkeypatch.setattr(dense, "_product", rounded_product)
    # An input on the edge between two codes may round either way, which shifts the tokens that follow a little.
    errors = np.abs(engine_logprobs(tmp_path, kernel_backend="cpu") - dense_logprobs(model))
    assert np.median(errors) < 1e-3 and errors.max() < 0.05


def changed(folder, changes):
    file = published(folder, "gptq_4bit_asymmetric_qwen3_moe") / "model.safetensors"
    tensors = load_file(file) | {f"model.layers.0.{name}": tensor for name, tensor in changes.items()}
    save_file({name: tensor for name, tensor in tensors.items() if tensor is not None}, file)
    return folder


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"mlp.experts.3.up_proj.scales": None}, "lacks .*3.up_proj.scales"),
        ({"mlp.experts.w13_packed": np.zeros(1)}, "holds .*w13_packed"),
        ({"self_attn.o_proj.bias": np.ones(64)}, "holds .*o_proj.bias"),
    ],
)
def test_a_quantised_checkpoint_is_read_as_strictly_as_any(tmp_path, changes, message):
    with pytest.raises(ValueError, match=message):
        LLM(changed(tmp_path, changes))


def test_a_bias_of_zeros_on_a_quantised_module_changes_nothing(tmp_path):
    with_bias = changed(tmp_path / "with", {"self_attn.o_proj.bias": np.zeros(64)})
    np.testing.assert_array_equal(engine_logprobs(with_bias), engine_logprobs(changed(tmp_path / "without", {})))


def test_a_quantization_that_contradicts_the_checkpoint_is_refused(tmp_path, tiny_folder):
    with pytest.raises(ValueError, match=r"'int4', but .* already quantised with awq"):
        LLM(published(tmp_path, "awq"), quantization="int4")
    with pytest.raises(ValueError, match=r"'gptq', but .* no quantization_config"):
        LLM(tiny_folder, quantization="gptq")


@pytest.mark.parametrize("name", ["llama", "gpt2", "phi3", "qwen2_moe", "granitemoe"])
def test_int8_on_load_stays_close_to_the_original(tmp_path, name):
    """XLA rounds no inputs, so this is the weights' loss on any processor. Other tests pin the inputs' rounding."""
    logprobs = engine_logprobs(cases.write_tiny(tmp_path, name), quantization="int8", kernel_backend="xla")
    errors = np.abs(logprobs - cases.golden(name)["logprobs"])
    assert 1e-3 < np.median(errors) < 0.05


def test_int4_gives_one_result_on_both_back_ends_and_on_two_devices_and_stays_packed(tmp_path, monkeypatch):
    folder = tiny.write_model(tmp_path, tiny.LLAMA | {"hidden_size": 256, "head_dim": 32, "intermediate_size": 1024})
    with LLM(folder, dtype="float32", quantization="int4", kernel_backend="xla") as llm:
        weights = llm.weights()
    monkeypatch.setattr(dense, "_product", rounded_product)
    reference = dense_logprobs(Partial(lambda weights, tokens: llm.forward(weights, tokens).logits, weights))
    with LLM(folder, dtype="float32", quantization="int4", tensor_parallel_size=2) as llm:
        errors = np.abs(prompt_logprobs(llm, cases.TOKENS) - reference)
        assert np.median(errors) < 1e-3 and errors.max() < 0.05
        resident = sum(weight.nbytes for weight in llm._instance.runner.weights)
    assert resident < (folder / "model.safetensors").stat().st_size * 6 / 32
