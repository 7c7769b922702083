"""Compiles attention for abstract cards, in the shapes and forms that the steps of compile_step.py do not have."""

import re

import jax
import jax.numpy as jnp
import pytest

from jax_engine.kernels.gpu.attention import latent
from jax_engine.kernels.gpu.attention.attend import attend, pool_shape
from jax_engine.kernels.gpu.backend import GpuBackend
from jax_engine.kernels.gpu.card import Card
from jax_engine.kernels.interface import Batch, HeadNorms, Normalization
from tests.devices import abstract

SEQUENCES = 8
POSITIONS = 32768


def array(*shape, dtype=jnp.bfloat16):
    return jax.ShapeDtypeStruct(shape, dtype)


def batch_of(tokens, page_size):
    table = array(SEQUENCES, POSITIONS // page_size, dtype=jnp.int32)
    return Batch(array(tokens, dtype=jnp.int32), array(SEQUENCES + 1, dtype=jnp.int32), table)


def card_of(name):
    return Card.of(abstract.devices(name)[0])


def compile_layers(
    name, layers, tokens, heads, kv_heads, size, page_size, window=POSITIONS, has_extras=False, dtype=jnp.bfloat16
):
    """Each layer cuts its heads from one array, as from a product. Its pool is too large for 32-bit offsets."""

    def run(card, products, pools, rotation, batch, gains, sinks):
        norms = HeadNorms(gains, gains, Normalization(1e-6)) if has_extras else None
        extras = {"soft_cap": 50.0, "sinks": sinks} if has_extras else {}
        results = []
        for product, pool in zip(products, pools, strict=True):
            parts = jnp.split(product, [heads * size, (heads + kv_heads) * size], axis=1)
            arrays = *(part.reshape(tokens, -1, size) for part in parts), rotation, pool, batch
            results.append(attend(card, False, norms, *arrays, 0.1, window, **extras))
        return results

    product = array(tokens, (heads + 2 * kv_heads) * size)
    pages = 5 * 2**30 // (2 * jnp.dtype(dtype).itemsize * kv_heads * page_size * size)
    pool = pool_shape(card_of(name), pages, kv_heads, page_size, size, dtype)
    batch = batch_of(tokens, page_size)
    shapes = [product] * layers, [pool] * layers, array(tokens, 2, size // 2, dtype=jnp.float32), batch
    executable, kernels = abstract.compile_for(name, run, *shapes, array(size), array(heads), donate_argnums=1)
    assert executable.memory_analysis().temp_size_in_bytes < 2**30, "the pool is copied"
    return executable.as_text(), {kernel.name: kernel for kernel in kernels if kernel.is_mosaic}


@pytest.mark.parametrize("name", abstract.GPUS)
def test_a_layer_adds_three_kernels_and_nothing_else(name):
    text, kernels = compile_layers(name, 2, 8, 32, 32, 80, 16)
    entry = text[text.index("\nENTRY") :]
    launches = re.findall(r"^ +(?:ROOT )?%\S+ = (.*?) (fusion|custom-call|copy|sort|while)\((.*)", entry, re.MULTILINE)
    ours = [rest for _, _, rest in launches if "mosaic_gpu" in rest]
    others = [result for result, _, rest in launches if "mosaic_gpu" not in rest]
    assert len(ours) == 6
    assert not [result for result in others if re.search(r"bf16|f32", result)], "XLA copies some heads"
    assert len(re.findall(r" sort\(", text)) == 1, "each layer lists its own tasks"
    assert " while(" not in text
    assert {kernel.spilled_bytes for kernel in kernels.values()} == {0}


# The tokens, the query heads, the KV heads, the head size, the page size, the window and whether there are extras.
SHAPES = {
    "64-with-norms-a-cap-sinks-and-a-window": (512, 15, 5, 64, 48, 4096, True),
    "256": (512, 14, 2, 256, 16),
    "512-in-one-split": (8, 8, 1, 512, 32, 1),
}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("name", abstract.GPUS)
def test_other_heads_compile_and_fit_their_registers(name, shape, capfd):
    _, kernels = compile_layers(name, 1, *SHAPES[shape])
    assert set(kernels) == {"write_kv", "attend"} | (set() if "one-split" in shape else {"merge_splits"})
    # With `mma`, half of the registers hold the queries of a head of 512. Not spilling would take twice the products.
    allowed = 128 if shape.startswith("512") and name != "H100" else 0
    assert max(kernel.spilled_bytes for kernel in kernels.values()) <= allowed
    assert "Performance Loss" not in capfd.readouterr().err
    if name == "H100" and SHAPES[shape][0] == 512:
        assert kernels["attend"].registers == 168, "a thread would wait for ever for registers that the block lacks"


@pytest.mark.parametrize("name", ["H100", "A100"])
def test_gemmas_attention_with_horizons_fits_its_registers(name, capfd):
    def run(card, pool, queries, keys, rotation, batch):
        return attend(card, False, None, queries, keys, keys, rotation, pool, batch, 0.1, 1024)

    pool = pool_shape(card_of(name), 2**16, 4, 16, 256, jnp.bfloat16)
    batch = batch_of(512, 16)._replace(horizons=array(512, dtype=jnp.int32))
    shapes = pool, array(512, 8, 256), array(512, 4, 256), array(512, 2, 128, dtype=jnp.float32), batch
    _, kernels = abstract.compile_for(name, run, *shapes, donate_argnums=0)
    # On an H100, a head of 256 under a window spills this much without horizons too.
    assert max(kernel.spilled_bytes for kernel in kernels) <= (40 if name == "H100" else 0)
    assert "Performance Loss" not in capfd.readouterr().err
    if name == "H100":
        (kernel,) = (kernel for kernel in kernels if kernel.name == "attend")
        assert kernel.registers == 168, "a thread would wait for ever for registers that the block lacks"


EIGHT_BIT_SHAPES = {"int8": (512, 8, 1, 96, 16), "float8_e4m3fn": (8, 32, 8, 128, 16)}


@pytest.mark.parametrize("dtype", EIGHT_BIT_SHAPES)
@pytest.mark.parametrize("name", ["H100", "A100"])
def test_an_8_bit_pool_is_updated_in_place_and_its_kernels_fit_their_registers(name, dtype, capfd):
    _, kernels = compile_layers(name, 1, *EIGHT_BIT_SHAPES[dtype], dtype=jnp.dtype(dtype))
    assert kernels["attend"].spilled_bytes == kernels["write_kv"].spilled_bytes == 0
    assert "Performance Loss" not in capfd.readouterr().err
    if name == "H100":  # A prompt's block has four threads, and a decoding step's has three.
        assert kernels["attend"].registers == (128 if dtype == "int8" else 168), "a thread would wait for registers"


@pytest.mark.parametrize("name", ["H100", "A100"])
def test_partial_rope_and_a_layer_that_only_reads_the_pool_copy_nothing_and_spill_nothing(name):
    def run(card, pool, queries, keys, rotation, batch, gains):
        norms = HeadNorms(gains, gains, Normalization(1e-6))
        first, pool = attend(card, False, norms, queries, keys, keys, rotation, pool, batch, 0.1, 512)
        return attend(
            card, False, HeadNorms(gains, None, norms.kind), first, None, None, rotation, pool, batch, 0.1, 512
        )

    pool = pool_shape(card_of(name), 2**17, 2, 16, 256, jnp.bfloat16)
    shapes = pool, array(8, 16, 256), array(8, 2, 256), array(8, 2, 32, dtype=jnp.float32), batch_of(8, 16), array(256)
    executable, kernels = abstract.compile_for(name, run, *shapes, donate_argnums=0)
    assert executable.memory_analysis().temp_size_in_bytes < 2**30, "the pool is copied"
    assert [kernel.name for kernel in kernels].count("write_kv") == 2
    assert {kernel.spilled_bytes for kernel in kernels} == {0}


@pytest.mark.parametrize("name", ["H100", "A100"])
def test_deepseeks_latent_attention_updates_its_pool_in_place(name, capfd):
    def run(card, pool, queries, keys, rotation, batch):
        return GpuBackend(card).attend_latent(queries, keys, rotation, pool, batch, 0.1)

    pool = latent.pool_shape(2**18, 16, 576, jnp.bfloat16)
    shapes = pool, array(32, 128, 576), array(32, 576), array(32, 2, 32, dtype=jnp.float32), batch_of(32, 16)
    executable, kernels = abstract.compile_for(name, run, *shapes, donate_argnums=0)
    assert executable.memory_analysis().temp_size_in_bytes < 2**30, "the pool is copied"
    assert " while(" not in executable.as_text()
    assert "Performance Loss" not in capfd.readouterr().err
    spilled = {kernel.name: kernel.spilled_bytes for kernel in kernels if kernel.is_mosaic}
    assert spilled["merge_splits"] == 0
    assert spilled["attend"] <= (0 if name == "H100" else 128)  # As with a head of 512, `mma` holds the queries.
