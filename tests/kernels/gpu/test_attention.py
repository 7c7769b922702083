from dataclasses import replace
from itertools import cycle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_engine.kernels.gpu.attention.attend import attend
from jax_engine.kernels.gpu.attention.layouts import PRODUCT
from jax_engine.kernels.gpu.attention.plan import HeadShape, choose_plan
from jax_engine.kernels.gpu.attention.results import AttentionResults
from jax_engine.kernels.gpu.attention.splits import Task, list_tasks
from jax_engine.kernels.gpu.card import Card
from jax_engine.kernels.interface import Batch, HeadNorms, Normalization
from tests.kernels.cards import GPUS, INTERPRETED
from tests.kernels.sequences import SCALE, Case, LatentCase, compiled

H100 = Card((9, 0), multiprocessors=132)


def with_small_tiles(gpu, threads=2, **fields):
    """Shrinks the tiles, so that 70 positions wrap around the splits and each block takes many tasks."""
    card = replace(gpu.card, multiprocessors=4)
    for use in ("attention_decode", "attention_prefill"):
        card = card.with_tiles(use, **{"threads": threads, "keys": 16, "span": 32, "blocks": 1} | fields)
    return replace(gpu, card=card)


def scaled(case):
    """Scales the queries as a model would, since rounding errors grow with the scores."""
    for queries, _, _ in case.data:
        queries /= SCALE * queries.shape[-1] ** 0.5
    return case


def assert_matches(case, outputs, **extras):
    for sequence, got in enumerate(outputs):
        np.testing.assert_allclose(got, case.expected(sequence, **extras), atol=0.03)


# The query heads, the KV heads, the head size, the page size and the window; and the tiles.
SHAPES = {
    "groups of 3 and a window": ((6, 2, 80, 48, 50), {}),
    "groups of 7 and three stages": ((7, 1, 64, 16), {"threads": 1, "stages": 3, "keys": 32}),
    "values in parts": ((2, 1, 512, 32, 33), {}),
    "more heads in a group than a tile has rows": ((66, 1, 12, 16, 2), {}),
}


@pytest.mark.parametrize("name", SHAPES)
def test_chunks_over_stale_pages_and_many_splits_match_dense_attention(gpu, name):
    shape, tiles = SHAPES[name]
    case = scaled(Case([75 if shape[0] < 64 else 5, 1, 3], *shape))
    gpu = with_small_tiles(gpu, **tiles)
    assert_matches(case, case.run(gpu, jnp.bfloat16, cycle([44, 1, 2, 1]).__next__, bucket=48))


@pytest.mark.usefixtures("quick_compilation")
@pytest.mark.parametrize(("dtype", "centred"), [("bfloat16", False), ("bfloat16", True), ("float32", True)])
def test_head_norms_soft_caps_and_sinks_match_dense_attention(dtype, centred):
    """A float32 pool falls back to XLA. The two bfloat16 cases run on different cards where there are several."""
    gpu = with_small_tiles([*GPUS.values()][centred % len(GPUS)])
    case = Case([70, 3], 6, 2, 40, 16)
    gains = np.random.default_rng(0).uniform(-0.7, 0, (2, 40)).astype("f")
    norms = HeadNorms(*gains, Normalization(0.1, centred, weight_offset=1))
    extras = {"soft_cap": 1.5, "sinks": np.linspace(-2, 5, 6, dtype="f")}

    def step(*arrays):
        return attend(gpu.card, False, norms, *arrays, SCALE, case.window, **extras)

    assert_matches(case, case.run(gpu, jnp.dtype(dtype), lambda: 45, jax.jit(step), 48), norms=norms, **extras)


@pytest.mark.usefixtures("quick_compilation")
@pytest.mark.parametrize(("size", "rotated", "dtype"), [(64, 48, "bfloat16"), (40, 0, "bfloat16"), (16, 4, "float32")])
def test_head_norms_and_partial_rope_serve_a_layer_that_only_reads_the_pool(size, rotated, dtype):
    gpu = with_small_tiles([*GPUS.values()][-1])
    case = Case([40, 3], 6, 2, size, 16, window=9, rotated=rotated)
    gains = np.random.default_rng(0).uniform(-0.7, 0, (2, size)).astype("f")
    norms = HeadNorms(*gains, Normalization(0.1, weight_offset=1))

    def step(queries, keys, values, rotation, pool, batch):
        _, pool = gpu.norm_and_attend(norms, -queries, keys, values, rotation, pool, batch, SCALE, case.window)
        query_norm = replace(norms, key=None)
        return gpu.norm_and_attend(query_norm, queries, None, None, rotation, pool, batch, SCALE, case.window)

    assert_matches(case, case.run(gpu, jnp.dtype(dtype), lambda: 27, jax.jit(step), 32, frees_pages=True), norms=norms)


@pytest.mark.usefixtures("quick_compilation")
def test_latent_attention_with_two_groups_of_heads_has_the_same_bits_in_any_chunk():
    gpu = with_small_tiles([*GPUS.values()][-1])
    case = LatentCase([35, 2], 66, 128, 16, rotated=64)
    outputs = case.run(gpu, jnp.bfloat16, lambda: 35)
    assert_matches(case, outputs)
    assert case.run(gpu, jnp.bfloat16, lambda: 13)[0].tobytes() == outputs[0].tobytes()


@pytest.mark.parametrize("batch_invariant", [False, True])
@pytest.mark.parametrize("tokens", [8, 256, 8192])
def test_the_partial_results_of_deepseeks_wide_outputs_are_bounded(tokens, batch_invariant):
    plan = choose_plan(H100, batch_invariant, HeadShape(128, 1, 576, 64), tokens, 131072, 131072, None)
    partials = AttentionResults.shapes(plan, tokens).partials
    assert partials is None or 2 * partials.size <= (2**31 if batch_invariant else 2**28)


def test_every_key_in_the_window_counts_once_and_no_other_page_is_touched(gpu):
    """With equal scores and a value that names its key, a result shows each key's weight. Unseen pages are invalid."""
    gpu = with_small_tiles(gpu)
    positions = np.zeros(8, np.int32)
    positions[:3] = [126, 127, 128]
    table = np.full((2, 12), 2**20, np.int32)
    table[0, 1:9] = np.arange(1, 9)
    pool = np.full((10, 1, 2, 16, 160), np.nan, jnp.bfloat16)
    pool[1:8, 0, 0] = 0
    pool[1:8, 0, 1] = np.eye(160)[16:128].reshape(7, 16, 160)
    pool[1, 0, :, :11] = pool[7, 0, :, 14:] = np.nan  # before the window, and not yet written
    zeros = np.zeros((8, 1, 160), "f")
    values = np.eye(160, dtype="f")[positions, None]
    batch = Batch(positions, np.int32([0, 3, 3]), table)

    attended, written = compiled(gpu, 100)(zeros, zeros, values, np.ones((8, 2, 80), "f"), pool, batch)

    distances = positions[:3, None] - np.arange(160)
    np.testing.assert_allclose(attended[:3, 0], ((distances >= 0) & (distances < 100)) / 100, rtol=2**-7)
    for token, (page, place) in enumerate([(7, 14), (7, 15), (8, 0)]):
        pool[page, 0, :, place] = zeros[token, 0], values[token, 0]
    np.testing.assert_array_equal(np.asarray(written, "f"), pool.astype("f"))


def test_a_token_has_the_same_bits_in_any_chunk_and_beside_any_neighbour(gpu):
    gpu = with_small_tiles(gpu)
    case = scaled(Case([75, 1, 3], *SHAPES["groups of 3 and a window"][0]))
    expected, *_ = case.run(gpu, jnp.bfloat16, lambda: 44, bucket=48)
    for part in (*case.data[1], *case.data[2]):
        part[:] = np.nan
    got, *_ = case.run(gpu, jnp.bfloat16, cycle([13, 1, 1, 20, 2, 1]).__next__, bucket=48)
    assert got.tobytes() == expected.tobytes()


def test_int8_codes_over_many_splits_match_dense_attention_with_the_same_bits_in_any_chunk(gpu):
    """The rings of stages wrap around. With no RoPE, the kernel and the oracle round the very same keys."""
    gpu = with_small_tiles(gpu)
    case = scaled(Case([75, 3], *SHAPES["groups of 3 and a window"][0], rotated=0))
    outputs = case.run(gpu, jnp.int8, lambda: 44, bucket=48)
    assert_matches(case, outputs, cache_dtype=jnp.int8)
    assert case.run(gpu, jnp.int8, lambda: 29, bucket=48)[0].tobytes() == outputs[0].tobytes()


def test_images_over_many_splits_match_dense_attention_with_the_same_bits_in_any_chunk(gpu):
    """Each image crosses the end of a split's span, and the first is longer than the window and than a block's tile."""
    gpu = with_small_tiles(gpu)
    dtype = jnp.dtype("int8" if gpu.card.capability == (10, 0) else "bfloat16")
    images = [[range(5, 52), range(60, 67)], []]
    case = scaled(Case([70, 2], 6, 2, 32, 16, window=20, rotated=0, images=images))
    sinks = np.linspace(-2, 5, 6, dtype="f")
    step = jax.jit(lambda *arrays: gpu.attend(*arrays, SCALE, case.window, sinks))
    outputs = case.run(gpu, dtype, lambda: 53, step, bucket=56, frees_pages=True)
    assert_matches(case, outputs, sinks=sinks, cache_dtype=dtype if dtype == jnp.int8 else None)
    assert case.run(gpu, dtype, cycle([3, 1, 20, 1]).__next__, step, bucket=56)[0].tobytes() == outputs[0].tobytes()


def test_a_token_that_sees_no_later_one_has_the_same_bits_as_without_horizons(one_gpu):
    gpu = with_small_tiles(one_gpu)
    causal, with_image = (
        Case([40], 2, 1, 32, 16, images=images).run(gpu, jnp.bfloat16, lambda: 40, bucket=40)[0]
        for images in (None, [[range(9, 36)]])
    )
    text = np.r_[:9, 35:40]
    assert with_image[text].tobytes() == causal[text].tobytes()


def test_a_batch_invariant_token_has_the_same_bits_in_any_bucket(gpu):
    """The table's tiles for the two buckets differ in everything."""
    card = gpu.card.with_tiles("attention_decode", keys=16, span=16).with_tiles("attention_prefill", keys=32, span=32)
    gpu = replace(gpu, card=card, batch_invariant=True)
    case = scaled(Case([48], 2, 1, 32, 16))
    (small,), (large,) = (case.run(gpu, jnp.bfloat16, lambda size=size: size, bucket=size) for size in (24, 256))
    assert small.tobytes() == large.tobytes()
    assert_matches(case, [small])


@pytest.mark.skipif(not INTERPRETED, reason="a bad address would ruin the process's CUDA context")
@pytest.mark.parametrize("entry", [0, 1], ids=["read", "written"])
def test_a_planted_page_is_caught(gpu, entry):
    ones = np.ones((1, 1, 32), "f")
    pool = np.zeros((5, 1, 2, 16, 32), jnp.bfloat16)

    def run(page):
        table = np.int32([[1, 2]])
        table[0, entry] = page
        batch = Batch(np.int32([20]), np.int32([0, 1]), table)
        return jax.block_until_ready(compiled(gpu, 99)(ones, ones, ones, np.ones((1, 2, 16), "f"), pool, batch))

    run(4)
    for planted in (-1, 5):
        with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=f"index {planted} is outside an axis of 5"):
            run(planted)


@pytest.mark.usefixtures("quick_compilation")
@pytest.mark.parametrize(("tokens", "kv_heads", "fewest"), [(8, 8, 128), (128, 1, 128), (4096, 8, 32)])
def test_one_long_request_spreads_over_the_card_with_little_scratch(tokens, kv_heads, fewest):
    """Beside a whole prompt, a few blocks are enough to finish it first."""
    plan = choose_plan(H100, False, HeadShape(4 * kv_heads, kv_heads, 128), tokens, 131072, 131072, None)
    batch = Batch(np.full(tokens, 131_000, np.int32), np.int32([0] + [1] * 8), np.ones((8, 8192), np.int32))
    tasks = Task(*np.asarray(jax.jit(list_tasks, static_argnums=(1, 2))(batch, 16, plan.splits)).T)
    assert fewest <= np.count_nonzero(tasks.length) * plan.subtasks <= H100.multiprocessors
    assert 2 * AttentionResults.shapes(plan, tokens).partials.size <= 128 * 2**20


def test_a_product_is_laid_out_in_registers_as_a_left_operand_is():
    """The `mma` kernel relabels one as the other, which the interpreter cannot check."""

    def owners(layout):
        """The elements in the order of warp, lane, register and place in the register."""
        places = np.array([layout.tiling.tile_indices(index) for index in np.ndindex(64, 32)])
        spread_over = [axis % places.shape[1] for axis in layout.partitioned_warp_dims + layout.partitioned_lane_dims]
        axes = [*spread_over, *(axis for axis in range(places.shape[1]) if axis not in spread_over)]
        return np.lexsort(places.T[axes[::-1]])

    np.testing.assert_array_equal(owners(PRODUCT.to_mgpu()), owners(plgpu.Layout.MMA_LHS(jnp.bfloat16).to_mgpu()))
