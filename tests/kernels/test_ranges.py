"""The range check itself, and that it sees the indices of every GPU kernel. A bad index is only ever interpreted."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton

from jax_engine.kernels.gpu.launch import launch, load, store
from tests.kernels.ranges import range_check


def assert_only_planted_indices_are_caught(run, size, sound=0):
    """`run(index)` puts the index where a kernel uses it on an axis of this size."""
    with range_check():
        jax.block_until_ready(run(sound))
    for planted in (-1, size):
        with pytest.raises(IndexError, match=f"index {planted} on axis"), range_check():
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
