"""The interpreter itself: it passes each of these small kernels, and catches the fault that is then planted in it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.errors import JaxRuntimeError
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_engine.kernels.gpu.card import Card
from jax_engine.kernels.gpu.launch import launch, start_copy, swizzled, wait_for_copies
from tests.kernels.cards import INTERPRETED

pytestmark = pytest.mark.skipif(not INTERPRETED, reason="these faults would hang a GPU or ruin its context")

A100, H100 = Card((8, 0), 1), Card((9, 0), 1)
TILES = np.random.default_rng(0).integers(-2, 3, (3, 64, 64)).astype(np.float32)


def run(kernel, index=0, blocks=1, threads=1):
    """The kernel takes an index, three tiles, as many for its output, a tile of shared memory and two barriers."""
    scratch = [swizzled((64, 64), jnp.float32), plgpu.Barrier(num_barriers=2)]
    call = launch(
        kernel, H100, name="probe", grid={"block": blocks}, outputs=jax.typeof(TILES), scratch=scratch, threads=threads
    )
    return np.asarray(jax.jit(call)(np.int32([index]), TILES))


def read(at, tiles, output, shared, barriers):
    output[0] = tiles[at[0]]


def write(at, tiles, output, shared, barriers):
    output[at[0]] = tiles[0]


def read_slice(at, tiles, output, shared, barriers):
    output[:1] = tiles[pl.ds(at[0], 1)]


def copy_in(card):
    def kernel(at, tiles, output, shared, barriers):
        start_copy(card, tiles.at[at[0]], shared, barriers.at[0])
        wait_for_copies(card, barriers.at[0], 0)
        output[0] = shared[...]

    return kernel


def copy_out(at, tiles, output, shared, barriers):
    shared[...] = tiles[0]
    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(shared, output.at[at[0]])
    plgpu.wait_smem_to_gmem(0)


@pytest.mark.parametrize("kernel", [read, write, read_slice, copy_in(A100), copy_in(H100), copy_out])
def test_each_kind_of_access_is_range_checked(kernel):
    output = run(kernel)
    np.testing.assert_array_equal(output[0], TILES[0])
    assert np.isnan(output[1:]).all()
    for planted in (-1, len(TILES)):
        with pytest.raises(JaxRuntimeError, match=f"index {planted} is outside an axis of 3.*test_interpreter.py"):
            run(kernel, planted)


def pipeline(card, left_out):
    """Two copies into one tile, a product of the second, and a copy of it out. Any one wait may be left out."""

    def kernel(at, tiles, output, shared, barriers):
        def unless_left_out(name, wait, *arguments):
            if name != left_out:
                wait(*arguments)

        def multiply(total):
            plgpu.wgmma(total, first, shared)
            return plgpu.wgmma_accumulator_load(total, wait_n=None if left_out == "wgmma" else 0)

        start_copy(card, tiles.at[0], shared, barriers.at[0])
        unless_left_out("load", wait_for_copies, card, barriers.at[0], 0)
        first = shared[...]
        unless_left_out("commit after reading", plgpu.commit_smem)
        start_copy(H100, tiles.at[1], shared, barriers.at[1])
        plgpu.barrier_wait(barriers.at[1])
        shared[...] = pl.run_scoped(multiply, plgpu.ACC((64, 64)))
        unless_left_out("commit after writing", plgpu.commit_smem)
        plgpu.copy_smem_to_gmem(shared, output.at[0])
        unless_left_out("store", plgpu.wait_smem_to_gmem, 0)

    return kernel


@pytest.mark.parametrize("card", [A100, H100], ids=["cp.async", "TMA"])
def test_each_missing_wait_is_caught(card):
    np.testing.assert_array_equal(run(pipeline(card, None))[0], TILES[0] @ TILES[1])
    faults = {
        "load": "race in shared memory: the access .* may overlap the (TMA load|cp.async)",
        "commit after reading": "no commit_smem lies between .* and the TMA load",
        "wgmma": "race in accumulator memory",
        "commit after writing": "no commit_smem lies between .* and the TMA store",
        "store": "exits without waiting for the TMA store",
    }
    for left_out, message in faults.items():
        with pytest.raises(JaxRuntimeError, match=message):
            run(pipeline(card, left_out))


def hand_over(arrivals, waits):
    def kernel(at, tiles, output, shared, barriers):
        @pl.when(lax.axis_index("thread") == at[0])
        def give():
            shared[...] = tiles[0]
            for _ in range(arrivals):
                plgpu.barrier_arrive(barriers.at[0])

        @pl.when(lax.axis_index("thread") != at[0])
        def take():
            for _ in range(waits):
                plgpu.barrier_wait(barriers.at[0])
            output[0] = shared[...]

    return kernel


@pytest.mark.parametrize("giver", [0, 1])
def test_threads_are_ordered_only_by_barriers(giver):
    np.testing.assert_array_equal(run(hand_over(1, 1), giver, threads=2)[0], TILES[0])
    for arrivals, waits, message in [(1, 0, "race in shared memory"), (0, 1, "hangs"), (2, 2, "a later phase")]:
        with pytest.raises(JaxRuntimeError, match=message):
            run(hand_over(arrivals, waits), giver, threads=2)


@pytest.mark.parametrize("block_that_writes", [0, 1, 2])
def test_no_block_may_touch_what_another_writes(block_that_writes):
    def kernel(at, tiles, output, shared, barriers):
        block = lax.axis_index("block")
        shared[...] = output[block * at[0]]
        pl.when(block == block_that_writes)(lambda: output.__setitem__(block * at[0], tiles[0]))

    np.testing.assert_array_equal(run(kernel, 1, blocks=3)[block_that_writes], TILES[0])
    with pytest.raises(JaxRuntimeError, match="race in global memory"):
        run(kernel, 0, blocks=3)


def test_a_kernel_that_overflows_its_own_cards_shared_memory_is_refused():
    settings = {"name": "large", "grid": {}, "outputs": (), "scratch": [plgpu.SMEM((100, 1024), jnp.uint8)]}
    launch(read, A100, **settings)
    with pytest.raises(ValueError, match="more bytes of shared memory than sm_89 has"):
        launch(read, Card((8, 9), 1), **settings)
