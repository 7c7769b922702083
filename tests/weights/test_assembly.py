"""A family's names and reshaping rules, which must give the same model by loading and by an update."""

from functools import partial

import jax
import numpy as np
import pytest

from jax_engine import LLM
from jax_engine.api.forward import Forward
from jax_engine.kernels.quantized import dequantize
from jax_engine.model.decoder import Decoder
from jax_engine.model.families import read_architecture
from jax_engine.model.layers import Linear
from jax_engine.model.weight_names import HeadRows, Spelling
from jax_engine.weights.assembly import Part, assemble
from jax_engine.weights.folder import ModelFolder
from jax_engine.weights.lazy_tensor import LazyTensor
from jax_engine.weights.loading import load
from jax_engine.weights.naming import expected_biases, expected_weights
from jax_engine.weights.sources.choose import open_weights
from tests.answers import SMALL
from tests.kernels.matrices import quantized
from tests.oracle import cases

pytestmark = pytest.mark.usefixtures("quick_compilation")
TOKENS = np.array(cases.TOKENS)


def forward_logits(name, tensors):
    forward = Forward(read_architecture(cases.TINY[name]))
    return np.asarray(jax.jit(partial(forward, tokens=TOKENS))(tensors).logits)


def assert_matches_transformers(name, logits):
    np.testing.assert_allclose(logits[:, : cases.KEPT_LOGITS], cases.golden(name)["logits"], atol=3e-4)


@pytest.mark.parametrize("name", ["gpt2", "phi3", "gemma3_text", "granitemoe", "qwen2_moe", "qwen3_moe_stacked"])
def test_a_callers_tensors_under_hugging_face_names_give_transformers_logits(name):
    assert_matches_transformers(name, forward_logits(name, cases.tensors(name)))


@pytest.mark.parametrize("lazily", [False, True])
def test_stacks_that_are_transposed_and_interleaved_load(tmp_path, lazily):
    folder = ModelFolder(cases.write_tiny(tmp_path, "gpt_oss"))
    unfilled = Decoder(read_architecture(folder.config), np.float32)
    checkpoint = open_weights(folder, unfilled, quantization=None, dummy=False).checkpoint
    checkpoint.reads_lazily = lazily
    model = load(unfilled, checkpoint, partial(jax.tree.map, np.asarray))
    assert_matches_transformers("gpt_oss", jax.jit(lambda model: model(TOKENS))(model))


def test_a_quantised_matrix_is_not_transposed_under_a_name_whose_floats_are():
    name = "transformer.h.0.attn.c_proj.weight"
    matrix, _ = quantized(np.random.default_rng(0), (72, 72))
    tensors = cases.tensors("gpt2")
    expected = forward_logits("gpt2", tensors | {name: dequantize(matrix).T})
    np.testing.assert_allclose(forward_logits("gpt2", tensors | {name: matrix}), expected, atol=1e-4)


@pytest.mark.parametrize("name", ["gpt2", "mixtral"])
def test_an_update_quantises_joined_transposed_and_expert_tensors_as_loading_does(tmp_path, name):
    with LLM(cases.write_tiny(tmp_path, name), quantization="int4", **SMALL) as llm:
        loaded = jax.device_get(llm.weights())
        llm.sleep(2)
        llm.update_weights(cases.tensors(name))
        jax.tree.map(np.testing.assert_array_equal, jax.device_get(llm.weights()), loaded)


def assembled(module, spelling, tensors):
    expected = [*expected_weights("module", module, spelling), *expected_biases("module", module, spelling)]
    parts = []
    for tensor in expected:
        (name,) = tensors.keys() & tensor.names
        assert tensors[name].shape == tensor.destination.stored_shape
        parts.append(Part(name, tensor.destination, tensors[name]))
    return assemble("module", module, parts, lambda _, array: array)


def test_a_quantised_matrix_that_is_interleaved_by_head_is_cut_without_loss():
    matrix, _ = quantized(np.random.default_rng(0), (30, 64))
    module = Linear(64, [12, 18], "outputs", np.float32, head_sizes=[4, 2])
    first, second = assembled(module, Spelling("joined", interleaved=True), {"joined.weight": matrix})
    by_head = dequantize(matrix).reshape(3, 10, 64)
    np.testing.assert_array_equal(dequantize(first), by_head[:, :4].reshape(12, 64))
    np.testing.assert_array_equal(dequantize(second), by_head[:, 4:].reshape(18, 64))


@pytest.mark.parametrize("lazily", [False, True])
def test_transposed_experts_whose_outputs_alternate_are_parted_with_their_biases(lazily):
    stack = np.arange(120.0).reshape(3, 5, 8)
    biases = np.arange(24.0).reshape(3, 8)
    stored = LazyTensor(stack.shape, stack.dtype, stack.__getitem__) if lazily else stack
    module = Linear(5, [4, 4], "outputs", np.float32, bias=True, experts=3)
    values = assembled(module, Spelling("up", transposed=True, interleaved=True), {"up": stored, "up_bias": biases})
    for value, expected in zip(
        values, [stack.mT[:, ::2], stack.mT[:, 1::2], biases[:, ::2], biases[:, 1::2]], strict=True
    ):
        np.testing.assert_array_equal(np.asarray(value[1:, 2:]), expected[1:, 2:])


def test_one_tensor_is_cut_into_two_stacks_of_heads():
    stored = np.arange(105.0).reshape(21, 5)
    keys = Linear(3, [5], "experts", np.float32, experts=3), Spelling("b", transposed=True, head_rows=HeadRows(0, 3, 7))
    values = Linear(5, [4], "experts", np.float32, experts=3), Spelling("b", head_rows=HeadRows(3, 7, 7))
    np.testing.assert_array_equal(assembled(*keys, {"b.weight": stored})[0][1], stored[7:10].T)
    np.testing.assert_array_equal(assembled(*values, {"b.weight": stored})[0][2], stored[17:])
