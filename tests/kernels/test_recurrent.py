from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import expit

from jax_engine.kernels.interface import Recurrence
from jax_engine.kernels.xla.backend import XlaBackend
from jax_engine.kernels.xla.convolution import convolve_sequence
from jax_engine.kernels.xla.recurrent import recur_sequence
from tests.kernels.states import SLOTS, ConvolutionCase, RecurrenceCase

LENGTHS = [40, 1, 13]
CASES = {
    "convolution": ConvolutionCase(LENGTHS, [256, 384, 128], 4, True, "silu"),
    "odd convolution": ConvolutionCase(LENGTHS, [5, 263], 3, False, "none"),
    "delta": RecurrenceCase(LENGTHS, "delta", 1, 2, 128, 128),
    "odd delta": RecurrenceCase(LENGTHS, "delta", 3, 18, 7, 37),
    "mamba": RecurrenceCase(LENGTHS, "mamba", 2, 4, 128, 64),
    "odd mamba": RecurrenceCase(LENGTHS, "mamba", 1, 3, 21, 5),
}
EACH_RULE = ["convolution", "delta", "mamba"]
TOLERANCE = {"atol": 2e-5, "rtol": 1e-5}


@pytest.mark.parametrize("name", CASES)
def test_chunks_and_snapshots_over_stale_slots_match_float64(backend, name):
    case = CASES[name]
    for sequence, got in enumerate(case.run(backend, seed=0)):
        np.testing.assert_allclose(got, case.expected(sequence), **TOLERANCE)


@pytest.mark.parametrize("name", CASES)
def test_a_token_has_the_same_bits_in_any_chunk_and_on_any_threads(native, name):
    case = CASES[name]
    expected = case.run(replace(native, threads=1), seed=0, chunk_sizes=[1])
    got = case.run(replace(native, threads=5), seed=1)
    assert [part.tobytes() for part in got] == [part.tobytes() for part in expected]


@pytest.mark.parametrize("name", EACH_RULE)
def test_sequences_share_a_snapshot_and_a_slot_out_of_range_spoils_only_its_own(backend, name):
    case = CASES[name]
    step = case.compiled(backend)
    inputs, batch = case.batch([(0, range(5))], [0], [0, 0, 0, 0, SLOTS - 1])
    _, pool = jax.device_get(step(inputs, case.new_pool(backend), batch))
    chunks = [(0, range(5, 7))] * 4
    for bad in (-1, SLOTS, 2**31 - 1):
        inputs, batch = case.batch(chunks, [SLOTS - 1, bad, SLOTS - 1, SLOTS - 1], [0, 0, 0, 0, 0, bad, 0, 0])
        got, updated = jax.device_get(step(inputs, pool, batch))
        np.testing.assert_allclose(got[[0, 1, 4, 6, 7]], case.expected(0)[[5, 6, 5, 5, 6]], **TOLERANCE)
        assert np.isnan(got[[2, 5]]).all()
        np.testing.assert_array_equal(updated[1:], pool[1:])


@pytest.mark.parametrize("name", ["convolution", "delta"])
def test_xla_updates_the_pool_in_place_and_lowers_for_a_tpu(name):
    case = CASES[name]
    inputs, batch = case.batch([(0, range(5))], [0], [1])
    pool = jax.ShapeDtypeStruct((4096, *case.pool_shape(XlaBackend()).shape[1:]), jnp.float32)
    traced = case.compiled(XlaBackend(), donate_argnums=1).trace(inputs, pool, batch)
    assert traced.lower().compile().memory_analysis().temp_size_in_bytes < pool.size
    assert "custom_call" not in traced.lower(lowering_platforms=("tpu",)).as_text()


def test_the_dense_convolution_matches_float64():
    case = CASES["convolution"]
    inputs, weight, bias = np.hstack(case.data[0]), np.concatenate(case.weights), np.concatenate(case.biases)
    got = jax.jit(partial(convolve_sequence, activation="silu"))(inputs[None], weight, bias)
    np.testing.assert_allclose(got[0], case.expected(0), **TOLERANCE)


@pytest.mark.parametrize("rule", ["delta", "mamba"])
@pytest.mark.usefixtures("quick_compilation")
def test_the_dense_recurrence_and_its_gradient_match_float64(rule):
    case = RecurrenceCase([40], rule, 1, 2, 6, 5)
    inputs = [part[None] for part in case.data[0]]

    def loss(inputs):
        outputs = recur_sequence(*case.operands(inputs))
        return jnp.sum(outputs**2), outputs

    gradients, outputs = jax.jit(jax.grad(loss, has_aux=True))(inputs)
    np.testing.assert_allclose(outputs[0], case.expected(0), **TOLERANCE)

    directions = [np.random.default_rng(0).normal(size=part.shape[1:]) * part[0] for part in inputs]
    losses = []
    for distance in (-1e-6, 1e-6):
        case.data[0] = [part[0] + distance * direction for part, direction in zip(inputs, directions, strict=True)]
        losses.append(np.sum(case.expected(0) ** 2))
    slope = sum(np.sum(gradient * direction) for gradient, direction in zip(gradients, directions, strict=True))
    np.testing.assert_allclose(slope, np.diff(losses) / 2e-6, rtol=1e-4)


def test_a_rule_refuses_the_other_rules_operands(backend):
    case = CASES["delta"]
    inputs, batch = case.batch([(0, range(5))], [0], [1])
    operands = case.operands(inputs)[:-1]
    recur = jax.jit(lambda operands, *rest: backend.recur(*operands, Recurrence("mamba"), *rest))
    with pytest.raises(ValueError, match="the Mamba rule a skip and no strengths"):
        recur(operands, case.new_pool(backend), batch)


@pytest.mark.parametrize(("shape", "gate_first"), [((16, 128), False), ((3, 21), False), ((2, 768), True)])
def test_gated_norm_matches_float64(backend, shape, gate_first):
    random = np.random.default_rng(0)
    inputs, gates = random.normal(0, 3, (2, 16, *shape)).astype("f")
    inputs[13:] = np.nan
    weight = random.normal(size=shape).astype("f")
    got = jax.jit(lambda *arrays: backend.gated_norm(*arrays, 0.1, gate_first, jnp.int32(13)))(inputs, gates, weight)
    factors = gates * expit(gates.astype(np.float64))
    values = inputs * (factors if gate_first else np.float64(1))
    expected = values / np.sqrt(np.mean(values**2, -1, keepdims=True) + 0.1) * weight * (1 if gate_first else factors)
    np.testing.assert_allclose(got[:13], expected[:13], **TOLERANCE)


@pytest.mark.parametrize("name", EACH_RULE)
def test_the_native_kernels_refuse_a_pool_of_another_shape(native, name):
    case = CASES[name]
    inputs, batch = case.batch([(0, range(5))], [0], [1])
    with pytest.raises(ValueError, match="the pool has shape"):
        case.compiled(native)(inputs, case.new_pool(native)[:, 1:], batch)
