"""The range check itself, and that it sees the indices of every GPU kernel. A bad index is only ever interpreted."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton

from jax_engine.core.plan import ROW
from jax_engine.kernels import dispatch
from jax_engine.kernels.gpu import attention
from jax_engine.kernels.gpu.backend import GpuBackend
from jax_engine.kernels.gpu.launch import launch, load, store
from jax_engine.kernels.gpu.write import write
from jax_engine.kernels.interface import Batch, LogitEdits, SamplingOptions
from tests.kernels.matrices import pack, quantized
from tests.kernels.ranges import range_check

pytestmark = [
    pytest.mark.skipif(jax.default_backend() != "cpu", reason="the interpreter's tests need only a CPU"),
    pytest.mark.usefixtures("quick_compilation"),
]

INTERPRETED = GpuBackend(interpret=True)


def assert_only_planted_indices_are_caught(run, size):
    """`run(index)` puts the index where a kernel uses it on an axis of this size."""
    with range_check():
        jax.block_until_ready(run(0))
    for planted in (-1, size):
        with pytest.raises(IndexError, match=f"index {planted} is outside"), range_check():
            jax.block_until_ready(run(planted))


ACCESSES = {
    "scalar read": lambda ref, at: ref.__setitem__(0, ref[at]),
    "scalar write": lambda ref, at: ref.__setitem__(at, jnp.float32(1)),
    "slice": lambda ref, at: triton.store(ref.at[pl.ds(at, 4)], jnp.ones(4), mask=jnp.arange(4) < 1),
    "gather": lambda ref, at: ref.__setitem__(0, load(ref, (at - jnp.arange(4),), jnp.arange(4) < 1).sum()),
    "scatter": lambda ref, at: store(ref, (at - jnp.arange(4),), jnp.ones(4), jnp.arange(4) < 1),
    "atomic": lambda ref, at: triton.atomic_add(ref, (at,), jnp.float32(1)),
}


@pytest.mark.parametrize("access", ACCESSES)
def test_each_kind_of_gpu_access_is_checked_in_its_live_lanes_only(access):
    def kernel(index, output):
        ACCESSES[access](output, index[0])

    shape = jax.ShapeDtypeStruct((8,), jnp.float32)
    run = jax.jit(launch(kernel, name="probe", grid=(1,), out_shape=shape, warps=1, stages=1, interpret=True))
    assert_only_planted_indices_are_caught(lambda index: run(np.int32([index])), 8)


@pytest.mark.parametrize("kernel", ["write", "attend"])
def test_a_planted_page_is_caught_in_gpu_attention(kernel):
    pool, heads = np.zeros((5, 1, 2, 16, 16), np.uint16), np.ones((2, 1, 16), "f")

    @jax.jit
    def run(page):
        batch = Batch(jnp.array([16, 0]), jnp.array([0, 1]), jnp.array([[1, page]]))
        if kernel == "write":
            return write(heads, heads, pool, batch, True)
        return attention.attend(heads, pool, batch, 99, attention.Tiles(), True)

    assert_only_planted_indices_are_caught(run, len(pool))


def test_a_planted_expert_or_row_is_caught_in_the_gpu_grouped_matmul(monkeypatch):
    experts = pack(INTERPRETED, [quantized(np.random.default_rng(0), (3, 16, 32))[0]], stacked=True)
    pad_to_tiles = dispatch.pad_to_tiles

    @jax.jit
    def run(expert, row):
        def planted(*arguments):
            tiles = pad_to_tiles(*arguments)
            return tiles._replace(experts=tiles.experts.at[0].set(expert), rows=tiles.rows.at[0, 0].set(row))

        monkeypatch.setattr(dispatch, "pad_to_tiles", planted)
        routed = dispatch.Dispatch(jnp.arange(4), jnp.array([2, 0, 2]))
        return INTERPRETED.grouped_linear(jnp.ones((2, 32)), experts, routed)

    assert_only_planted_indices_are_caught(lambda expert: run(expert, 0), 3)
    assert_only_planted_indices_are_caught(lambda row: run(0, row), 4)


def test_a_planted_history_page_is_caught_in_the_gpu_sampler_and_a_planted_token_is_never_an_index():
    options = np.zeros(1, ROW)
    options["top_p"] = options["repetition_penalty"] = options["presence_penalty"] = 1
    options["bias_count"] = options["history_length"] = 1
    options = SamplingOptions(**{name: options[name].copy() for name in ROW.names})
    logits = np.zeros((1, 32), "f")
    logits[0, -1] = 0.5

    @jax.jit
    def run(page, biased, repeated):
        biases, history = (jnp.full((1, 1), biased), jnp.full((1, 1), 9, "f")), jnp.full((3, 16), repeated)
        edits = LogitEdits(np.full((1, 1), 2**32 - 1, np.uint32), *biases, history, jnp.full((1, 1), page))
        return INTERPRETED.sample(logits, options, edits, jnp.int32(1), 1, False).tokens[0]

    assert_only_planted_indices_are_caught(lambda page: run(page, 7, 7), 3)
    with range_check():
        assert run(0, 7, 31) == 7
        assert [run(0, planted, planted) for planted in (-1, 32)] == [31, 31]
