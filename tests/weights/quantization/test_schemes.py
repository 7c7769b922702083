"""GPTQ, AWQ and compressed-tensors matrices are read exactly, and a config or tensor that cannot be is refused."""

import contextlib
import json
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jax_engine import LLM
from jax_engine.kernels.quantized import GROUP_MULTIPLE, dequantize
from jax_engine.weights.quantization.choose import read_scheme
from jax_engine.weights.sources.safetensors import Tensors
from tests import tiny
from tests.weights.quantization.configs import compressed, group_of, with_one_value_changed

pytestmark = pytest.mark.usefixtures("quick_compilation")
WRITTEN = Path(__file__).parents[2] / "oracle" / "quantized"
MODULE = "model.layers.0.mlp.up_proj"
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "zero_point": True, "version": "gemm"}


def words(codes, bits):
    """Packs each row into int32s, first code lowest. It adds, so a code of -1 borrows from the next."""
    codes = np.pad(codes, ((0, 0), (0, -codes.shape[1] % (32 // bits))))
    return (codes.reshape(len(codes), -1, 32 // bits) << np.arange(0, 32, bits)).sum(-1).astype(np.int32)


class Weights:
    """A random quantised matrix, and its tensors in each layout."""

    def __init__(self, bits=4, group=32, inputs=96, outputs=16, symmetric=False, shuffled=False, dtype=np.float16):
        random = np.random.default_rng(0)
        self.bits = bits
        self.midpoint = 2 ** (bits - 1)
        self.shape = (outputs, inputs)
        self.groups = np.arange(inputs, dtype=np.int32) // (inputs if group == -1 else group)
        self.codes = random.integers(2**bits, size=self.shape)
        self.scales = random.normal(size=(outputs, self.groups[-1] + 1)).astype(dtype)
        self.zeros = random.integers(2**bits, size=self.scales.shape)
        self.zeros[0] = 0
        if symmetric:
            self.zeros[:] = self.midpoint
        if shuffled:
            random.shuffle(self.groups)

    def dense(self):
        steps = (self.codes - self.zeros[:, self.groups]).astype(np.float32)
        return steps * self.scales.astype(np.float32)[:, self.groups]

    def gptq(self, version=1):
        zeros = words(self.zeros.T - (version == 1), self.bits)
        return {
            "qweight": words(self.codes, self.bits).T,
            "qzeros": zeros,
            "scales": self.scales.T,
            "g_idx": self.groups,
        }

    def awq(self):
        def interleaved(codes):
            return words(codes.T.reshape(-1, 4, 2).transpose(0, 2, 1).reshape(-1, len(codes)), 4)

        return {"qweight": interleaved(self.codes), "qzeros": interleaved(self.zeros), "scales": self.scales.T}

    def packed(self):
        return {
            "weight_packed": words(self.codes, self.bits),
            "weight_scale": self.scales,
            "weight_zero_point": words(self.zeros.T, self.bits).T,
            "weight_shape": np.array(self.shape),
            "weight_g_idx": self.groups,
        }

    def unpacked(self):
        codes, zeros = ((values - self.midpoint).astype(np.int8) for values in (self.codes, self.zeros))
        return {"weight": codes, "weight_scale": self.scales, "weight_zero_point": zeros, "weight_g_idx": self.groups}


@pytest.fixture
def read(tmp_path):
    def read(config, stored, shape=(16, 96)):
        named = {f"{MODULE}.{key}": np.ascontiguousarray(value) for key, value in stored.items() if value is not None}
        save_file(named, tmp_path / "model.safetensors")
        tensors = Tensors([tmp_path / "model.safetensors"])
        scheme = read_scheme(config)
        assert scheme.holds(tensors, MODULE)
        later = scheme.claim(tensors, MODULE, *shape)
        assert not tensors.unclaimed
        return later()

    return read


def dense(matrix):
    """Checks the invariants of a `Quantized` and dequantises it, in NumPy so that no shape needs compiling."""
    assert matrix.columns % GROUP_MULTIPLE == matrix.group % GROUP_MULTIPLE == 0
    assert matrix.codes.dtype == np.uint8 and matrix.codes.flags.c_contiguous
    assert matrix.scales.shape == (len(matrix.codes), -(-matrix.columns // matrix.group))
    assert matrix.zeros is None or (matrix.zeros.dtype, matrix.zeros.shape) == (np.uint8, matrix.scales.shape)
    assert matrix.order is None or (matrix.order.dtype == np.int32 and set(matrix.order) == set(range(matrix.inputs)))
    columns = np.arange(matrix.columns)
    codes = matrix.codes[:, columns * matrix.bits // 8] >> (columns * matrix.bits % 8) & (2**matrix.bits - 1)
    zeros = 2 ** (matrix.bits - 1) if matrix.zeros is None else matrix.zeros[:, columns // matrix.group]
    values = (codes - zeros).astype(np.float32) * matrix.scales.astype(np.float32)[:, columns // matrix.group]
    result = np.zeros((matrix.columns, len(values)), np.float32)
    np.add.at(result, columns if matrix.order is None else matrix.order, values.T)
    assert not result[matrix.inputs :].any()
    return result[: matrix.inputs].T


@pytest.mark.parametrize(
    "folder", sorted(file.parent for file in WRITTEN.glob("*/golden.json")), ids=lambda folder: folder.name
)
def test_matrices_equal_what_their_writer_dequantises(folder):
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    modules = json.loads((folder / "golden.json").read_text())["modules"]
    scheme = read_scheme(config)
    tensors = Tensors([folder / "model.safetensors"])
    assert scheme.name == config["quant_method"]
    stored = {name.rpartition(".")[0] for name in tensors.unclaimed}
    assert {module for module in stored if scheme.holds(tensors, module)} == set(modules)
    for module, golden in modules.items():
        matrix = scheme.claim(tensors, module, *golden["shape"])()
        values = np.asarray(jax.jit(dequantize)(matrix))
        np.testing.assert_allclose(values @ tiny.random_tensor("probe", (matrix.inputs,)), golden["product"], atol=1e-5)
        np.testing.assert_array_equal(values, dense(matrix))
    assert all(name.endswith(".weight") and name.removesuffix(".weight") not in modules for name in tensors.unclaimed)


def test_gptqmodel_wrote_a_version_1_zero_point_that_borrows():
    stored = load_file(WRITTEN / "gptq_4bit_asymmetric_qwen3_moe" / "model.safetensors")
    assert (stored["model.layers.0.self_attn.v_proj.qzeros"][:, 0] & 15 == 15).all()


def with_one_zero_point_of_0(bits, output):
    weights = Weights(bits)
    weights.zeros = weights.zeros.clip(2)
    weights.zeros[output, 1] = 0
    return weights


def as_autogptq_packs(weights):
    """It ORs each zero point less one into its word, as an unsigned 32-bit integer."""
    less_one = (weights.zeros.T - 1).astype(np.uint32).reshape(3, -1, 32 // weights.bits)
    packed = np.bitwise_or.reduce(less_one << np.arange(0, 32, weights.bits, dtype=np.uint32), axis=-1)
    return weights.gptq() | {"qzeros": packed.view(np.int32)}


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("output", [0, 2, 14])
def test_zero_points_that_autogptq_overwrote_are_refused(read, bits, output):
    with pytest.raises(ValueError, match=f"{MODULE}.qzeros has a zero point of 0"):
        read(GPTQ | {"bits": bits}, as_autogptq_packs(with_one_zero_point_of_0(bits, output)))


@pytest.mark.parametrize("bits", [4, 8])
def test_autogptqs_zero_point_of_0_at_the_end_of_a_word_is_read(read, bits):
    weights = with_one_zero_point_of_0(bits, output=7)
    np.testing.assert_array_equal(dense(read(GPTQ | {"bits": bits}, as_autogptq_packs(weights))), weights.dense())


def test_gptqmodels_borrow_is_read_even_where_it_looks_like_autogptqs_ones(read):
    weights = with_one_zero_point_of_0(4, output=6)
    weights.zeros[7, 1] = 1
    config = GPTQ | {"meta": {"quantizer": ["gptqmodel:4.2.5"]}}
    np.testing.assert_array_equal(dense(read(config, weights.gptq())), weights.dense())


def test_a_missing_width_and_group_size_are_transformers_defaults(read):
    weights = Weights(bits=4, group=128, inputs=256)
    np.testing.assert_array_equal(dense(read({"quant_method": "awq"}, weights.awq(), weights.shape)), weights.dense())


def test_settings_only_in_quantize_config_json_are_refused_by_name(tmp_path):
    config = json.loads((WRITTEN / "gptq_8bit" / "config.json").read_text())
    (tmp_path / "quantize_config.json").write_text(json.dumps(config.pop("quantization_config")))
    tiny.write_model(tmp_path, config, load_file(WRITTEN / "gptq_8bit" / "model.safetensors"))
    with pytest.raises(ValueError, match=r"quantize_config\.json .* is not read"):
        LLM(tmp_path)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("group", [16, 32, 48, 64, 128, 256, -1])
@pytest.mark.parametrize("inputs", [11, 288, 301, 512])
def test_every_group_size_and_width_is_read_exactly(read, bits, shuffled, group, inputs):
    weights = Weights(bits, group, inputs, outputs=13, shuffled=shuffled)
    gptq = GPTQ | {"bits": bits, "group_size": group, "desc_act": shuffled}
    strategy = "channel" if group == -1 else "group"
    arguments = group_of(num_bits=bits, group_size=group, strategy=strategy, actorder="group" if shuffled else None)
    for config, stored in [
        (gptq, weights.gptq()),
        (gptq | {"checkpoint_format": "gptq_v2"}, weights.gptq(version=2)),
        (compressed(arguments), weights.packed()),
        (compressed(arguments, format="naive-quantized"), weights.unpacked()),
    ]:
        np.testing.assert_array_equal(dense(read(config, stored, weights.shape)), weights.dense())


@pytest.mark.parametrize(("group", "inputs"), [(16, 48), (128, 256), (64, 101), (-1, 72)])
def test_awq_is_read_exactly(read, group, inputs):
    weights = Weights(4, group, inputs, outputs=24)
    matrix = read(AWQ | {"group_size": group, "version": "GEMM"}, weights.awq(), weights.shape)
    np.testing.assert_array_equal(dense(matrix), weights.dense())


@pytest.mark.parametrize(("group", "inputs", "columns"), [(32, 96, 96), (128, 160, 160), (64, 72, 96), (-1, 72, 96)])
def test_a_plain_matrix_has_no_order_no_zeros_and_little_padding(read, group, inputs, columns):
    weights = Weights(4, group, inputs, symmetric=True)
    matrix = read(GPTQ | {"group_size": group}, weights.gptq(), weights.shape)
    assert (matrix.order, matrix.zeros, matrix.columns) == (None, None, columns)
    np.testing.assert_array_equal(dense(matrix), weights.dense())


@pytest.mark.parametrize(
    ("stored", "kept"), [(jnp.bfloat16, jnp.bfloat16), (np.float16, np.float32), (np.float32, np.float32)]
)
def test_scales_lose_nothing(read, stored, kept):
    weights = Weights(dtype=stored)
    matrix = read(GPTQ, weights.gptq())
    assert matrix.scales.dtype == kept
    np.testing.assert_array_equal(dense(matrix), weights.dense())


PLAIN, SYMMETRIC, SHUFFLED = Weights(), Weights(symmetric=True), Weights(shuffled=True)
PER_CHANNEL = {"targets": ["Linear"], "weights": {"num_bits": 8, "group_size": -1, "symmetric": False}}
VARIANTS = {
    "gptq with no g_idx": (GPTQ, PLAIN, PLAIN.gptq() | {"g_idx": None}),
    "gptq whose config omits act-order": (GPTQ | {"desc_act": False}, SHUFFLED, SHUFFLED.gptq()),
    "gptq v2 named by format": (GPTQ | {"format": "gptq_v2"}, PLAIN, PLAIN.gptq(version=2)),
    "gptq's first override": (
        GPTQ | {"bits": 8, "dynamic": {"up_proj": {}, "+:.*up_proj": {"bits": 4}, ".*": {"group_size": 64}}},
        PLAIN,
        PLAIN.gptq(),
    ),
    "unpacked zero points": (
        compressed(),
        PLAIN,
        PLAIN.packed() | {"weight_zero_point": PLAIN.unpacked()["weight_zero_point"]},
    ),
    "one output": (compressed(), Weights(outputs=1), Weights(outputs=1).packed()),
    "symmetric with zero points": (compressed(group_of(symmetric=True)), SYMMETRIC, SYMMETRIC.packed()),
    "g_idx never filled": (compressed(), PLAIN, PLAIN.packed() | {"weight_g_idx": np.full(96, -1, np.int32)}),
    "ordered by weight": (compressed(group_of(actorder="weight")), PLAIN, PLAIN.packed() | {"weight_g_idx": None}),
    "implied strategy": (compressed(PER_CHANNEL), Weights(8, -1), Weights(8, -1).packed()),
    "sparse but stored dense": (compressed(sparsity_config={"format": "dense"}), PLAIN, PLAIN.packed()),
    "a group's own format": (
        compressed(group_of() | {"format": "int-quantized"}, format="mixed-precision"),
        PLAIN,
        PLAIN.unpacked(),
    ),
    "a name before a pattern": (
        compressed(group_of(["Linear", "re:.*"], num_bits=8), group_of([MODULE])),
        PLAIN,
        PLAIN.packed(),
    ),
    "a pattern before the class": (
        compressed(group_of(["Linear", "model.layers.0"], num_bits=8), group_of(["re:.*up_proj$"])),
        PLAIN,
        PLAIN.packed(),
    ),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_variants_of_a_layout_are_read_exactly(read, variant):
    config, weights, stored = VARIANTS[variant]
    np.testing.assert_array_equal(dense(read(config, stored, weights.shape)), weights.dense())


BAD_CONFIGS = [
    (None, "must be a JSON object"),
    ({}, "has no quant_method"),
    *(({"quant_method": method}, f"quant_method {method!r}") for method in ("quark", "bitsandbytes", "mxfp8", ["awq"])),
    *((GPTQ | {"bits": bits}, f"bits {bits}") for bits in (2, 3, 16)),
    *((GPTQ | {"group_size": size}, "group_size") for size in (0, -2, 8, "128", None)),
    *((GPTQ | {"checkpoint_format": layout}, repr(layout)) for layout in ("marlin", "bitblas", "gptq_p")),
    (GPTQ | {"checkpoint_format": "gptq", "format": "gptq_v2"}, "contradicts itself"),
    (GPTQ | {"is_marlin_format": True}, "is_marlin_format"),
    (GPTQ | {"pack_dtype": "int16"}, "pack_dtype 'int16'"),
    (GPTQ | {"rotation": "hadamard"}, "rotation 'hadamard'"),
    (GPTQ | {"activation": {"bits": 8}}, "activation"),
    (GPTQ | {"adapter": {"name": "lora"}}, "adapter"),
    (GPTQ | {"dynamic": {".*": {"bits": 3}}}, "bits 3 in quantization_config.dynamic"),
    (GPTQ | {"dynamic": {"(": {}}}, "no regular expression"),
    *((AWQ | {"version": layout}, f"version {layout!r}") for layout in ("gemv", "gemv_fast", "marlin")),
    (AWQ | {"backend": "llm-awq"}, "llm-awq"),
    (AWQ | {"bits": 8}, "bits 8"),
    *((compressed(format=layout), f"format {layout!r}") for layout in ("float-quantized", "marlin-24", "dense")),
    (compressed(transform_config={"config_groups": {"u": {"type": "hadamard"}}}), "transform_config"),
    (compressed(sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24-bitmask"),
    (compressed(moe_sparsity_config={"method": "prune"}), "moe_sparsity_config"),
    (compressed(config_groups={}), "has no targets"),
    (compressed(group_of() | {"output_activations": {"num_bits": 8}}), "output_activations"),
    (compressed(group_of() | {"targets": "Linear"}), "must be a list of strings"),
    (compressed(group_of(type="complex")), "type 'complex'"),
    (compressed(group_of(num_bits=2)), "num_bits 2"),
    (compressed(group_of(dynamic=True)), "dynamic True"),
    (compressed(group_of(actorder="random")), "actorder 'random'"),
    *((compressed(group_of(strategy=name)), f"strategy {name!r}") for name in ("tensor", "block", "tensor_group")),
]


@pytest.mark.parametrize(("config", "message"), BAD_CONFIGS, ids=[message for _, message in BAD_CONFIGS])
def test_what_would_change_the_answer_is_refused_by_name(config, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        read_scheme(config)


@pytest.mark.parametrize("name", ["gptq_v2_mixed", "awq", "compressed_mixed"])
def test_a_malformed_config_raises_only_value_errors(name):
    for config in with_one_value_changed(
        json.loads((WRITTEN / name / "config.json").read_text())["quantization_config"]
    ):
        with contextlib.suppress(ValueError):
            read_scheme(config)


def groups_with(first):
    return np.array([first, *PLAIN.groups[1:]], np.int32)


BAD_TENSORS = [
    (GPTQ | {"sym": True}, SYMMETRIC.gptq(version=2), "must be 8, but one reads as 9"),
    (GPTQ | {"sym": True, "format": "gptq_v2"}, SYMMETRIC.gptq(version=1), "must be 8, but one reads as 7"),
    (AWQ | {"zero_point": False}, PLAIN.awq(), "symmetric"),
    (compressed(group_of(symmetric=True)), PLAIN.packed(), "symmetric"),
    *((GPTQ, PLAIN.gptq() | {"g_idx": groups_with(first)}, "g_idx") for first in (-1, 1, 3, 2**31 - 1)),
    (compressed(), PLAIN.packed() | {"weight_g_idx": groups_with(-1)}, "g_idx"),
    (GPTQ | {"desc_act": True}, PLAIN.gptq() | {"g_idx": None}, f"lacks '{MODULE}.g_idx'"),
    (compressed(group_of(actorder=True)), PLAIN.packed() | {"weight_g_idx": None}, f"lacks '{MODULE}.weight_g_idx'"),
    (compressed(), PLAIN.packed() | {"weight_zero_point": None}, f"lacks '{MODULE}.weight_zero_point'"),
    (compressed(), PLAIN.packed() | {"weight_shape": np.array([16, 95])}, "weight_shape holds [16, 95]"),
    (compressed(format="int-quantized"), Weights(bits=8).unpacked(), "does not fit 4 bits"),
    (compressed(group_of(["re:.*q_proj"]), group_of(["lm_head"], num_bits=8)), PLAIN.packed(), "targets it"),
    (GPTQ | {"bits": 8}, PLAIN.gptq(), "qweight' has shape"),
    (GPTQ | {"group_size": 64}, PLAIN.gptq(), "qzeros' has shape"),
    (GPTQ, PLAIN.gptq() | {"qweight": PLAIN.gptq()["qweight"].astype(np.float32)}, "qweight' is F32"),
    (GPTQ, PLAIN.gptq() | {"scales": np.full((3, 16), np.inf, np.float16)}, "not finite"),
]


@pytest.mark.parametrize(("config", "stored", "message"), BAD_TENSORS, ids=[message for *_, message in BAD_TENSORS])
def test_tensors_that_contradict_the_config_are_refused(read, config, stored, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        read(config, stored)
