"""What tests/kernels/test_recurrent.py leaves open for the GPU: its tiles, its runs, its bits and its indices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import expit

from jax_engine.kernels.gpu.recurrent import convolution, recurrence, slots
from tests.kernels.cards import GPUS, INTERPRETED
from tests.kernels.states import SLOTS, ConvolutionCase, RecurrenceCase

GPU = [*GPUS.values()][-1]  # The kernels are the same on every card.
FAULT = jax.errors.JaxRuntimeError, ValueError  # JAX raises the second from a function that has run before.
TOLERANCE = {"atol": 2e-5, "rtol": 1e-5}
CASES = {
    "convolution": ConvolutionCase([56, 3], [1024, 128], 4, False, "none"),
    "widest convolution": ConvolutionCase([56, 3], [256], 8, True, "silu"),
    "delta": RecurrenceCase([20, 3], "delta", 2, 4, 96, 16),
    "mamba": RecurrenceCase([20, 3], "mamba", 1, 1, 256, 80),
}

pytestmark = pytest.mark.usefixtures("quick_compilation")
interpreted = pytest.mark.skipif(not INTERPRETED, reason="only the interpreter checks indices and races")


@pytest.mark.parametrize("name", CASES)
def test_a_token_matches_float64_with_the_same_bits_in_any_chunk(name):
    case = CASES[name]
    outputs = case.run(GPU, seed=0, chunk_sizes=[1, 2, 3])
    for sequence, got in enumerate(case.run(GPU, seed=1, chunk_sizes=[9, 37])):
        np.testing.assert_allclose(got, case.expected(sequence), **TOLERANCE)
        assert got.tobytes() == outputs[sequence].tobytes()


@pytest.mark.parametrize("name", ["convolution", "delta"])
def test_bfloat16_outputs_are_the_float32_ones_rounded_in_any_bucket(name):
    case = CASES[name]
    inputs, batch = case.batch([(0, range(5)), (1, range(2))], [0, 0], [0, 0, 0, 0, 1, 2, 3])
    narrow = [part.astype(jnp.bfloat16) for part in inputs]
    step = case.compiled(GPU)
    expected, expected_pool = step([part.astype("f") for part in narrow], case.new_pool(GPU), batch)
    got, pool = step([part[:8] for part in narrow], case.new_pool(GPU), batch._replace(writes=batch.writes[:8]))
    assert got[:7].tobytes() == expected[:7].astype(jnp.bfloat16).tobytes()
    assert np.isfinite(pool[1:4]).all() and pool.tobytes() == expected_pool.tobytes()


@pytest.mark.parametrize("overwriter", [0, 15, 16, 17, 39])
def test_a_token_of_any_run_may_overwrite_the_slot_that_its_sequence_reads(overwriter):
    """The interpreter would report a race if a later run's block made the write."""
    case = CASES["convolution"]
    step = case.compiled(GPU)
    pool = case.new_pool(GPU)
    # Each step has a first position, a length, the slot that it reads and the token that writes slot 1.
    for first, length, read, writer in (0, 3, 0, 2), (3, 40, 1, overwriter), (4 + overwriter, 4, 1, 0):
        positions = range(first, first + length)
        inputs, batch = case.batch([(1, range(2)), (0, positions)], [0, read], [0, 0, *(np.arange(length) == writer)])
        got, pool = step(inputs, pool, batch)
        np.testing.assert_allclose(got[2 : 2 + length], case.expected(0)[positions], **TOLERANCE)


@interpreted
@pytest.mark.parametrize("name", ["convolution", "delta"])
def test_a_planted_slot_would_be_caught_without_the_kernels_check(monkeypatch, request, name):
    for module in slots, convolution, recurrence:
        monkeypatch.setattr(module, "holds_state", lambda pool, slot: slot != 0)
    for kernel in convolution.convolve, recurrence.recur:
        kernel.clear_cache()
        request.addfinalizer(kernel.clear_cache)
    case = CASES[name]
    step = case.compiled(GPU)
    for planted in -1, SLOTS:
        for read, write in (planted, 0), (0, planted):
            inputs, batch = case.batch([(0, range(1))], [read], [write])
            with pytest.raises(FAULT, match=f"index {planted} is outside an axis of {SLOTS}"):
                jax.device_get(step(inputs, case.new_pool(GPU), batch))


def gated_norm(inputs, gates, weight, gate_first, live):
    return jax.device_get(GPU.gated_norm(inputs, gates, weight, 1e-5, gate_first, np.int32(live)))


@pytest.mark.parametrize(("groups", "size", "gate_first"), [(48, 128, False), (8, 960, True), (1, 8192, True)])
def test_the_gated_norm_is_float64s_rounded_once_in_any_place_and_bucket(groups, size, gate_first):
    random = np.random.default_rng(0)
    inputs, gates = random.normal(0, 3, (2, 16, groups, size)).astype(jnp.bfloat16)
    weight = random.normal(size=(groups, size)).astype("f")
    got = gated_norm(inputs, gates, weight, gate_first, live=16)

    factors = gates.astype("d") * expit(gates.astype("d"))
    values = inputs.astype("d") * (factors if gate_first else 1)
    expected = values / np.sqrt(np.mean(values**2, -1, keepdims=True) + 1e-5) * weight * (1 if gate_first else factors)
    np.testing.assert_allclose(got.astype("d"), expected, rtol=2**-8, atol=5e-6)
    alone = gated_norm(inputs[:-9:-1], gates[:-9:-1], weight, gate_first, live=1)
    assert alone[0].tobytes() == got[-1].tobytes()
