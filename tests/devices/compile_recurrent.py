"""Compiles the kernels of the recurrent layers for abstract cards, at real models' shapes."""

import re

import jax
import jax.numpy as jnp
import pytest

from jax_engine.kernels.gpu.backend import GpuBackend
from jax_engine.kernels.gpu.card import Card
from jax_engine.kernels.interface import Recurrence, RecurrenceWeights, StateBatch
from tests.devices import abstract

TOKENS = 512
SEQUENCES = 8
TAPS = 4

# The rule, the key heads, the value heads, the key size, the value size and the norm's groups.
MODELS = {
    "Qwen3.5": ("delta", 16, 32, 128, 128, 32),
    "Nemotron-H-56B": ("mamba", 8, 256, 256, 64, 8),
}


def array(*shape, dtype=jnp.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("card", ["H100", "A100"])
def test_a_layer_is_three_kernels_that_spill_nothing_and_update_the_pools_in_place(card, model):
    rule, key_heads, heads, key_size, value_size, groups = MODELS[model]
    is_delta = rule == "delta"
    channels = key_heads * key_size, key_heads * key_size, heads * value_size

    def layer(card, pools, inputs, taps, biases, steps, per_head, gates, gains, batch):
        gpu = GpuBackend(card)
        (queries, keys, values), history = gpu.convolve(inputs, taps, biases, "silu", pools[0], batch)
        outputs, states = gpu.recur(
            queries.reshape(TOKENS, key_heads, key_size),
            keys.reshape(TOKENS, key_heads, key_size),
            values.reshape(TOKENS, heads, value_size),
            steps,
            steps if is_delta else None,
            RecurrenceWeights(per_head, per_head, None if is_delta else per_head),
            Recurrence(rule),
            pools[1],
            batch,
        )
        normed = gpu.gated_norm(outputs.reshape(gates.shape), gates, gains, 1e-6, not is_delta, batch.starts[-1])
        return (history, states), normed

    gpu = GpuBackend(Card.of(abstract.devices(card)[0]))
    slots = 5 * 2**30 // (4 * heads * key_size * value_size)  # The pool is too large for 32-bit offsets.
    pools = (
        gpu.convolution_pool_shape(slots, sum(channels), TAPS),
        gpu.recurrence_pool_shape(slots, heads, key_size, value_size),
    )
    program, kernels = abstract.compile_for(
        card,
        layer,
        pools,
        tuple(array(TOKENS, width, dtype=jnp.bfloat16) for width in channels),
        tuple(array(width, TAPS) for width in channels),
        () if is_delta else tuple(map(array, channels)),
        array(TOKENS, heads, dtype=jnp.bfloat16),
        array(heads),
        array(TOKENS, groups, heads * value_size // groups, dtype=jnp.bfloat16),
        array(groups, heads * value_size // groups),
        StateBatch(*(array(size, dtype=jnp.int32) for size in (SEQUENCES + 1, SEQUENCES, TOKENS))),
        disassemble=True,
        donate_argnums=0,
    )
    ours = {kernel.name: kernel for kernel in kernels if kernel.is_mosaic}
    assert {name: kernel.spilled_bytes for name, kernel in ours.items()} == {"convolve": 0, "recur": 0, "gated_norm": 0}
    assert program.memory_analysis().temp_size_in_bytes < 4 * pools[0].size, "a pool is copied"
    assert " while(" not in program.as_text()
    # The recurrence has no barrier, so none of its sums may go through shared memory.
    assert not re.search(r"\b(LDS|STS)", ours["recur"].code)
