"""FP8, MXFP4 and NVFP4: checkpoints against their formats' own tools, FP8 on load, and what is refused."""

import contextlib
import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import save_file

from jax_engine import LLM
from jax_engine.kernels.quantized import dequantize
from jax_engine.weights.loading import weight_bytes
from jax_engine.weights.quantization.choose import read_scheme
from jax_engine.weights.quantization.rounding import MXFP4, NVFP4, Rounding, rounded
from jax_engine.weights.sources.safetensors import Tensors
from tests import tiny
from tests.answers import dense_model, prompt_logprobs
from tests.oracle import cases
from tests.weights.quantization.configs import compressed, group_of, with_one_value_changed

pytestmark = pytest.mark.usefixtures("quick_compilation")
WRITTEN = Path(cases.__file__).with_name("quantized") / "floats"
NAMES = sorted(folder.name for folder in WRITTEN.iterdir())
SETTINGS = {"dtype": "float32", "max_num_batched_tokens": 32, "max_model_len": 128}
values_of = jax.jit(dequantize)


def written(name, file):
    return json.loads((WRITTEN / name / file).read_text())


def copy_of(name, folder):
    shutil.copytree(WRITTEN / name, folder, dirs_exist_ok=True)
    tiny.write_tokenizer(folder)
    return folder


def logprobs_of(logits):
    return np.asarray(jax.nn.log_softmax(logits))[range(len(cases.TOKENS) - 1), cases.TOKENS[1:]]


@pytest.mark.parametrize("name", NAMES)
def test_a_checkpoint_has_the_matrices_and_the_logprobs_that_its_own_tool_gives(name):
    golden = written(name, "golden.json")
    scheme = read_scheme(written(name, "config.json")["quantization_config"])
    tensors = Tensors([WRITTEN / name / "model.safetensors"])
    for module, expected in golden["modules"].items():
        matrix = scheme.claim(tensors, module, *expected["shape"])()
        values = values_of(jax.tree.map(lambda array: array.reshape(-1, array.shape[-1]), matrix))
        product = np.asarray(values) @ tiny.random_tensor("probe", (matrix.inputs,))
        np.testing.assert_allclose(product, np.ravel(expected["product"]), atol=1e-5)
    logits = jax.jit(lambda model: model(np.array(cases.TOKENS)))(dense_model(WRITTEN / name))
    np.testing.assert_allclose(logprobs_of(logits), golden["logprobs"], atol=1e-3)


def test_a_checkpoint_keeps_its_bits_through_two_devices_an_update_and_a_save(tmp_path):
    folder = copy_of("mxfp4_gpt_oss", tmp_path / "source")
    expected = written("mxfp4_gpt_oss", "golden.json")["logprobs"]
    with LLM(folder, quantization="gpt_oss_mxfp4", kernel_backend="xla", tensor_parallel_size=2, **SETTINGS) as llm:
        weights = llm.weights()
        llm.update_weights(weights)
        np.testing.assert_allclose(prompt_logprobs(llm, cases.TOKENS), expected, atol=1e-3)
        logits = jax.jit(lambda weights: llm.forward(weights, np.array(cases.TOKENS)).logits)(weights)
        np.testing.assert_allclose(logprobs_of(logits), expected, atol=1e-3)
        llm.save(tmp_path / "saved")
    assert json.loads((tmp_path / "saved" / "jax-engine.json").read_text())["format_version"] == 2
    with LLM(tmp_path / "saved", kernel_backend="cpu", **SETTINGS) as llm:
        assert llm.config.quantization == "mxfp4"
        for got, source in zip(jax.tree.leaves(llm.weights()), jax.tree.leaves(weights), strict=True):
            assert np.asarray(got).tobytes() == np.asarray(source).tobytes()
        assert np.median(np.abs(prompt_logprobs(llm, cases.TOKENS) - expected)) < 0.02  # It rounds the inputs.


def test_modelopts_settings_may_be_only_in_hf_quant_config(tmp_path):
    config = written("modelopt_nvfp4", "config.json")
    del config["quantization_config"]
    (copy_of("modelopt_nvfp4", tmp_path) / "config.json").write_text(json.dumps(config))
    leaves = (jax.tree.leaves(dense_model(folder)) for folder in (tmp_path, WRITTEN / "modelopt_nvfp4"))
    assert all(map(np.array_equal, *leaves))
    (tmp_path / "hf_quant_config.json").unlink()
    with pytest.raises(ValueError, match=r"no hf_quant_config\.json"):
        dense_model(tmp_path)


def test_fp8_on_load_rounds_each_row_and_so_do_updates(tmp_path):
    config = tiny.LLAMA | {"num_hidden_layers": 1}
    tensors = tiny.llama_tensors(config)
    name = "model.layers.0.mlp.down_proj.weight"

    def assert_holds(llm, weight):
        scales = np.abs(weight).max(1, keepdims=True) / 448
        matrix = llm.weights()["layers"][0]["mlp"]["down"]["weights"][0].get_value()
        expected = (weight / scales).astype(jnp.float8_e4m3fn).astype("f") * scales
        np.testing.assert_allclose(values_of(matrix), expected, rtol=1e-6)
        assert weight_bytes(matrix) < 1.3 * weight.size

    with LLM(tiny.write_model(tmp_path, config, tensors), quantization="fp8", **SETTINGS) as llm:
        assert_holds(llm, tensors[name])
        llm.update_weights({name: tensors[name][::-1] * 3})
        assert_holds(llm, tensors[name][::-1] * 3)
    with LLM(tmp_path, quantization="fp8", weights=tensors, **SETTINGS) as llm:
        assert_holds(llm, tensors[name])


@pytest.mark.parametrize(("rounding", "error"), [(Rounding("fp8", 128), 0.03), (MXFP4, 0.2), (NVFP4, 0.11)])
def test_rounding_is_as_near_as_its_format_allows(rounding, error):
    weight = tiny.random_tensor("weight", (5, 200)) * np.float32([[0], [1], [1], [50], [1e-3]])
    errors = np.linalg.norm(values_of(rounded(weight, rounding)) - weight, axis=1)
    assert (errors <= error * np.linalg.norm(weight, axis=1)).all()


RANDOM = np.random.default_rng(0)
CODES = RANDOM.normal(size=(2, 20, 72)).astype(jnp.float8_e4m3fn)
SCALES = RANDOM.random((2, 20, 72), np.float32)
FP8 = {"quant_method": "fp8"}
BLOCKS = FP8 | {"weight_block_size": [8, 32]}
PACKED = RANDOM.integers(256, size=(20, 32), dtype=np.uint8)
MX = {"_blocks": PACKED.reshape(20, 2, 16), "_scales": np.full((20, 2), 127, np.uint8)}
NV = {".weight_packed": PACKED, ".weight_scale": CODES[0, :, :4], ".weight_global_scale": np.ones(1, "f")}
FLOATS = {"type": "float", "symmetric": True, "group_size": 16, "strategy": "tensor_group"}
COMPRESSED_NV = compressed(group_of(**FLOATS), format="nvfp4-pack-quantized")


def compressed_fp8(**weights):
    return compressed(group_of(**FLOATS | {"num_bits": 8} | weights), format="float-quantized")


@pytest.fixture
def read(tmp_path):
    def read(config, stored, shape):
        save_file({f"up{key}": np.array(value, order="C") for key, value in stored.items()}, tmp_path / "m.safetensors")
        tensors = Tensors([tmp_path / "m.safetensors"])
        scheme = read_scheme(config)
        assert scheme.holds(tensors, "up")
        return scheme.claim(tensors, "up", *shape)()

    return read


@pytest.mark.parametrize(
    ("config", "codes", "scale", "stored", "block"),
    [
        (FP8, ".weight", "_scale", SCALES[0, 0, 0], (20, 72)),
        (FP8, ".weight", "_scale_inv", SCALES[0, 0, :1].astype(jnp.bfloat16), (20, 72)),
        ({"quant_method": "fbgemm_fp8"}, ".weight", "_scale", SCALES[0, :, :1], (1, 72)),
        ({"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}, ".weight", "_scale", SCALES[0, :, 0], (1, 72)),
        (BLOCKS, ".weight", "_scale_inv", SCALES[0, :3, :3], (8, 32)),
        (BLOCKS, ".weight", "_scale_inv", SCALES[0, :3, :3].astype(jnp.float8_e8m0fnu), (8, 32)),
        (FP8 | {"weight_block_size": [16, 48]}, ".weight", "_scale_inv", SCALES[0, :2, :2], (16, 48)),
        (BLOCKS, "", "_scale_inv", SCALES[:, :3, :3], (8, 32)),
        (FP8, "", "_scale", SCALES[:, 0, 0], (20, 72)),
    ],
)
def test_each_weight_takes_its_own_blocks_scale_even_at_ragged_edges(read, config, codes, scale, stored, block):
    weights = CODES[:1] if codes else CODES  # A stack of experts has a bare name.
    shape = weights.shape[bool(codes) :]
    matrix = read(config, {codes: weights.reshape(shape), codes + scale: stored}, shape)
    grid = np.reshape(stored, (len(weights), -(-20 // block[0]), -1)).astype("f")
    expected = weights.astype("f") * np.kron(grid, np.ones((1, *block), "f"))[:, :20, :72]
    flat = replace(matrix, codes=matrix.codes.reshape(-1, 96), scales=matrix.scales.reshape(len(weights) * 20, -1))
    np.testing.assert_array_equal(values_of(flat), expected.reshape(-1, 72))


def test_the_smallest_mxfp4_scales_give_weights_of_about_zero(read):
    matrix = read({"quant_method": "mxfp4"}, MX | {"_scales": np.tile(np.uint8([0, 1]), (20, 1))}, (20, 64))
    assert np.abs(values_of(matrix)).max() < 1e-36


WEIGHT = {".weight": CODES[0, :, :64]}


@pytest.mark.parametrize(
    ("config", "stored", "message"),
    [
        (BLOCKS, WEIGHT | {".weight_scale_inv": SCALES[0, :2, :3]}, "'up.weight_scale_inv' has shape (2, 3)"),
        (FP8, WEIGHT | {".weight_scale": SCALES[0, :3, :2]}, "'up.weight_scale' has shape (3, 2)"),
        (
            compressed_fp8(strategy="channel"),
            WEIGHT | {".weight_scale": SCALES[0, 0, :1]},
            "'up.weight_scale' has shape",
        ),
        (FP8, WEIGHT | {".weight_scale": np.float32("inf")}, "'up.weight_scale' holds a scale that is not finite"),
        (FP8, {".weight": np.full((20, 64), np.nan, CODES.dtype), ".weight_scale": 1.0}, "'up.weight' holds a NaN"),
        (FP8, {".weight": np.ones((20, 64), jnp.float8_e5m2), ".weight_scale_inv": 1.0}, "'up.weight' is F8_E5M2"),
        ({"quant_method": "mxfp4"}, MX | {"_scales": MX["_scales"] + 128}, "'up_scales' holds a NaN"),
        ({"quant_method": "mxfp4"}, MX | {"_blocks": PACKED}, "'up_blocks' has shape"),
        (COMPRESSED_NV, NV | {".weight_global_scale": np.zeros(1, "f")}, "'up.weight_global_scale' is zero"),
        (COMPRESSED_NV, NV | {".weight_scale": CODES[0, :, :2]}, "'up.weight_scale' has shape"),
    ],
)
def test_a_bad_tensor_is_refused_naming_it_and_its_file(read, config, stored, message):
    with pytest.raises(ValueError, match=re.escape(f"m.safetensors, the tensor {message}")):
        read(config, stored, (20, 64))


def with_header(entry):
    header = json.dumps({"up.weight": {"dtype": "F8_E4M3", "shape": [4, 4], "data_offsets": [0, 16]} | entry}).encode()
    return len(header).to_bytes(8, "little") + header + bytes(16)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (with_header({})[:-1], "the tensor 'up.weight' ends at byte"),
        (with_header({"shape": [2**30, 2**30], "data_offsets": [0, 2**60]}), "the tensor 'up.weight' ends at byte"),
        (with_header({"shape": [2**40, 2**40]}), "the tensor 'up.weight' has 16 bytes, which cannot hold"),
        (with_header({"shape": None}), ""),
        (b"\xff" * 40, ""),
    ],
)
def test_a_file_that_cannot_hold_a_tensor_is_refused_naming_both(tmp_path, content, message):
    (tmp_path / "m.safetensors").write_bytes(content)
    with pytest.raises(ValueError, match=f"m.safetensors is damaged or incomplete: {message}"):
        Tensors([tmp_path / "m.safetensors"])


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (FP8 | {"fmt": "e5m2"}, "fmt 'e5m2'"),
        (FP8 | {"weight_block_size": [128, 8]}, "weight_block_size [128, 8]"),
        ({"quant_algo": "W4A16_AWQ"}, "quant_algo 'W4A16_AWQ'"),
        ({"quant_algo": "NVFP4", "group_size": 32}, "group_size 32"),
        ({"quant_algo": "MIXED_PRECISION", "quantized_layers": {"up": {"quant_algo": "MXFP8"}}}, "'MXFP8'"),
        (compressed_fp8(strategy="group"), "strategy 'group'"),
        (compressed_fp8(strategy="tensor", symmetric=False), "symmetric False"),
        (COMPRESSED_NV | {"format": "mxfp8-quantized"}, "format 'mxfp8-quantized'"),
    ],
)
def test_other_floating_point_formats_are_refused_by_name(config, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        read_scheme(config)


@pytest.mark.parametrize("name", NAMES)
def test_a_malformed_config_raises_only_value_errors(name):
    for config in with_one_value_changed(written(name, "config.json")["quantization_config"]):
        with contextlib.suppress(ValueError):
            read_scheme(config)
