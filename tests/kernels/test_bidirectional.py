from dataclasses import replace

import jax
import numpy as np
import pytest
from scipy.special import logsumexp, softmax

from jax_engine.kernels.cpu.backend import CpuBackend
from jax_engine.kernels.xla.backend import XlaBackend
from tests.kernels.instruction_sets import NATIVE

SCALE = 0.3
LENGTHS = [1, 17, 0, 64, 300, 5, 49, 0]


@pytest.fixture(params=["xla", *NATIVE])
def backend(request, quick_compilation):
    """The accelerators inherit XLA's form."""
    return XlaBackend() if request.param == "xla" else CpuBackend(request.param, threads=3)


def random_sequences(head_size, heads=2):
    """Each sequence's queries, keys and values."""
    random = np.random.default_rng(head_size)
    return [random.normal(size=(3, length, heads, head_size)).astype("f") for length in LENGTHS]


def attender(backend):
    """Returns a function from sequences to their outputs. It pads each step to one shape, with NaN."""
    attend = jax.jit(backend.attend_bidirectional, static_argnums=4)

    def run(sequences):
        lengths = [sequence.shape[1] for sequence in sequences]
        starts = np.cumsum([0, *lengths] + [0] * (len(LENGTHS) - len(lengths)), dtype=np.int32)
        padding = [(0, 0), (0, 448 - starts[-1]), (0, 0), (0, 0)]
        step = np.pad(np.concatenate(sequences, axis=1), padding, constant_values=np.nan)
        return np.split(np.asarray(attend(*step, starts, SCALE)), starts[1:])[: len(sequences)]

    return run


@pytest.mark.parametrize("head_size", [3, 32, 70])
def test_each_token_attends_to_its_whole_sequence(backend, head_size):
    sequences = random_sequences(head_size)
    sequences[5][0] *= 100  # Its scores would overflow without the running maximum.
    for (queries, keys, values), got in zip(sequences, attender(backend)(sequences), strict=True):
        if len(queries):
            weights = softmax(np.einsum("thd,chd->htc", queries.astype(np.float64), keys) * SCALE, axis=-1)
            np.testing.assert_allclose(got, np.einsum("htc,chd->thd", weights, values), atol=2e-5)


def test_a_sequence_has_the_same_bits_in_any_step_and_a_nan_stays_in_its_own(backend):
    sequences = random_sequences(32)
    sequences[1][1, 16, :, 0] = np.nan  # one key
    sequences[5][2, 0] = np.nan  # one value
    run = attender(backend)
    on_one_thread = attender(replace(backend, threads=1)) if backend.name == "cpu" else run
    for sequence, forwards, backwards in zip(sequences, run(sequences), run(sequences[::-1])[::-1], strict=True):
        assert (np.isnan(forwards) == np.isnan(sequence).any()).all()
        np.testing.assert_array_equal(forwards, backwards)
        np.testing.assert_array_equal(forwards, on_one_thread([sequence])[0])


def test_the_memory_of_xla_s_form_grows_no_faster_than_the_tokens():
    def temporary_bytes(tokens):
        heads = jax.ShapeDtypeStruct((tokens, 1, 16), np.float32)
        attend = jax.jit(XlaBackend().attend_bidirectional, static_argnums=4)
        lowered = attend.lower(heads, heads, heads, np.zeros(65, np.int32), SCALE)
        return lowered.compile().memory_analysis().temp_size_in_bytes

    assert temporary_bytes(32768) < 8 * temporary_bytes(4096)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-5), ("bfloat16", 4e-2)])
@pytest.mark.parametrize("head_size", [3, 72])
def test_a_block_of_queries_attends_to_the_live_keys_of_another(backend, head_size, dtype, tolerance):
    attend = jax.jit(backend.attend_block, static_argnums=(5, 6))
    for live, live_keys in [(600, 1), (17, 531), (49, 600)]:
        queries, keys, values = np.random.default_rng(live).normal(size=(3, 600, 2, head_size)).astype("f")
        scores = np.einsum("thd,chd->thc", queries[:live].astype(np.float64), keys[:live_keys]) * SCALE
        expected = np.einsum("thc,chd->thd", softmax(scores, axis=-1), values[:live_keys])
        queries[live:] = keys[live_keys:] = values[live_keys:] = np.nan
        outputs, log_totals = jax.device_get(attend(queries, keys, values, live, live_keys, SCALE, dtype))
        np.testing.assert_allclose(outputs[:live], expected, atol=tolerance)
        np.testing.assert_allclose(log_totals[:live], logsumexp(scores, axis=-1), atol=tolerance)
