"""What quantising on load does with its bits: the search for scales, and the share that each module gets."""

import gguf
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_engine.kernels.cpu.backend import CpuBackend
from jax_engine.kernels.interface import Normalization
from jax_engine.kernels.quantized import dequantize
from jax_engine.kernels.xla.backend import XlaBackend
from jax_engine.model.decoder import Decoder
from jax_engine.model.families import read_architecture
from jax_engine.model.layers import Norm
from jax_engine.weights.modules import with_values
from jax_engine.weights.placement.mesh import AXIS
from jax_engine.weights.quantization import quantize as quantize_module
from jax_engine.weights.quantization.quantize import Quantizer, quantize
from jax_engine.weights.quantization.recipe import Recipe, quantized_bytes
from tests import tiny
from tests.kernels.instruction_sets import NATIVE

pytestmark = pytest.mark.usefixtures("quick_compilation")


def squared_errors(matrix, weight):
    return (np.asarray(jax.jit(dequantize)(matrix)) - weight.astype("f")) ** 2


@pytest.mark.parametrize(("bits", "dtype"), [(4, jnp.bfloat16), (5, np.float32), (6, np.float16), (8, jnp.bfloat16)])
def test_every_back_end_chooses_the_same_codes_whatever_the_tiles(monkeypatch, bits, dtype):
    random = np.random.default_rng(bits)
    weight = random.standard_t(6, (37, 75)).astype(dtype)
    importance = random.lognormal(size=75).astype("f")
    expected = quantize(weight, bits, XlaBackend(), importance=importance)
    assert squared_errors(expected, weight).mean() < 4 * 4.0**-bits * weight.astype("f").var()
    monkeypatch.setattr(quantize_module, "_WEIGHTS_AT_ONCE", 1400)
    for name in NATIVE:
        matrix = quantize(weight, bits, CpuBackend(name, threads=2), importance=importance)
        np.testing.assert_array_equal(matrix.scales, expected.scales)
        np.testing.assert_array_equal(matrix.codes, expected.codes)


@pytest.mark.parametrize(("bits", "rival"), [(4, "Q4_0"), (5, "Q5_0")])
def test_the_inputs_that_a_norm_makes_large_get_less_error_than_gguf_gives_them(bits, rival):
    random = np.random.default_rng(0)
    weight = random.normal(size=(64, 128)).astype("f")
    gains = np.where(np.arange(128) % 16, 1, -6).astype("f")
    norm = with_values(Norm(128, Normalization(1e-6, weight_offset=1)), [gains - 1])
    quantizer = Quantizer(4, XlaBackend(), jax.sharding.Mesh(jax.devices()[:1], (AXIS,)))
    errors = squared_errors(quantizer.converter(Recipe(bits, "norm"), norm)(weight), weight)
    kind = gguf.GGMLQuantizationType[rival]
    rival_errors = (gguf.dequantize(gguf.quantize(weight, kind), kind) - weight) ** 2
    assert (errors * gains**2).sum() < 0.65 * (rival_errors * gains**2).sum()


def llama(width, mlp_width, layers, heads, kv_heads, vocabulary):
    sizes = {"hidden_size": width, "intermediate_size": mlp_width, "num_hidden_layers": layers}
    attention = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": width // heads}
    return tiny.LLAMA | sizes | attention | {"vocab_size": vocabulary, "tie_word_embeddings": True}


GRANITE = {"model_type": "granitemoe", "architectures": None, "num_local_experts": 32, "num_experts_per_tok": 8}


# The sizes are those of the files that llama.cpp's quantiser writes.
@pytest.mark.parametrize(
    ("config", "q4_k_m_bytes"),
    [
        (llama(576, 1536, 30, 9, 3, 49152), 105_454_112),
        (llama(960, 2560, 32, 15, 5, 49152), 270_590_496),
        (llama(1024, 512, 24, 16, 8, 49155) | GRANITE, 821_847_008),
    ],
    ids=["SmolLM2-135M", "SmolLM2-360M", "Granite 1B-A400M"],
)
def test_an_int4_model_is_a_little_smaller_than_its_q4_k_m_file(config, q4_k_m_bytes):
    assert 0.9 < quantized_bytes(Decoder(read_architecture(config), jnp.bfloat16), 4) / q4_k_m_bytes < 0.99
