from functools import partial

import jax
import numpy as np
import pytest
from scipy import stats
from scipy.special import log_softmax, softmax

from jax_engine.core.plan import ROW
from jax_engine.kernels.interface import SamplingOptions
from jax_engine.kernels.noise import gumbel, noise_bits, quick_gumbel
from tests.kernels import sampling
from tests.kernels.cards import GPUS, INTERPRETED
from tests.kernels.sampling import TOP, assert_matches_reference, make_options, reference_bits, reference_logits

# The tests share these sizes, since an interpreted sampler is slow to compile. The last id has a GPU block to itself.
ROWS, VOCAB, HISTORY, BIASES = 70, 8193, 96, 40
PINNED = [0xE1011BB0, 0x69D32B86, 0x56827C52]  # A change would alter every seeded answer.

sample = partial(sampling.sample, rows=ROWS, history_size=HISTORY, bias_size=BIASES)


@pytest.fixture
def backend(backend):
    if backend in [*GPUS.values()][1:]:
        pytest.skip("every card runs the same sampler")
    return backend


def test_the_noise_is_pinned():
    options = make_options(1, seed_low=0x89ABCDEF, seed_high=0x01234567, choice=3, position=77)
    bits = jax.jit(noise_bits, static_argnums=1)(SamplingOptions(*(options[name] for name in ROW.names)), 50_000)
    assert np.asarray(bits)[0, [0, 1, 49_999]].tolist() == PINNED
    assert [reference_bits(0x0123456789ABCDEF, 3, 77, token) for token in (0, 1, 49_999)] == PINNED


def test_the_noise_is_finite_at_both_ends():
    np.testing.assert_allclose(jax.jit(gumbel)(np.array([0, 2**32 - 1], np.uint32)), [-2.8115, 16.6355], atol=1e-3)


def test_the_quick_noise_is_close_from_the_highest_uniform_down():
    steps = 2**23 - np.geomspace(1, 2**23, 100_000).astype(np.uint32)
    exact = -np.log(-np.log((steps + 0.5) / 2**23))
    assert np.abs(jax.jit(quick_gumbel)(steps << 9) - exact).max() < 1e-5


@pytest.mark.parametrize("processed", [False, True])
def test_mixed_rows_match_a_sorting_sampler(backend, processed):
    random = np.random.default_rng(1)
    rows = ROWS - 2
    vocab = VOCAB
    pick = partial(random.choice, size=rows)
    logits = random.normal(size=(rows, vocab)).astype("f").astype(np.float64) * 2
    options = make_options(
        rows,
        temperature=pick([0, 0.3, 1, 2]),
        top_p=pick([1, 1, 0.9, 0.3, 1e-30]),
        top_k=pick([0, 0, 0, 1, 7, 200, 5000]),
        min_p=pick([0, 0, 0, 0.05, 1]),
        repetition_penalty=pick([1, 1.5, 0.7]),
        presence_penalty=pick([0, 1.5, -1]),
        frequency_penalty=pick([0, 0.4]),
        seed_low=pick(2**32),
        seed_high=pick(2**32),
        choice=pick(4),
        position=pick(999),
        prompt_length=pick(45),
        history_length=pick([0, 45, HISTORY]),
        bias_count=pick([0, 0, 3, BIASES]),
    )
    allowed = [random.permutation(vocab)[: random.choice([vocab, vocab, 40, 3])] for _ in range(rows)]
    likely = np.argsort(-logits)[:, :70].astype(np.int32)  # An edit to any other token would seldom show.
    history = np.take_along_axis(likely, random.integers(70, size=(rows, HISTORY)), 1)
    bias_ids = random.permuted(likely, axis=1)[:, :BIASES]
    bias_values = random.uniform(-9, 3, (rows, BIASES)).astype("f")
    got = sample(backend, logits, options, allowed, history, (bias_ids, bias_values), processed)
    assert_matches_reference(got, logits, options, allowed, history, (bias_ids, bias_values), processed)


@pytest.mark.parametrize("varied", ["seed_low", "seed_high", "choice", "position"])
def test_samples_follow_the_softmax(backend, varied):
    if INTERPRETED and backend in GPUS.values():
        pytest.skip("too slow to interpret; the mixed rows show that it draws the same tokens as the others")
    rows = 20_000
    logits = np.linspace(0, 3, 21)
    got = sample(backend, np.tile(logits, (rows, 1)), make_options(rows, temperature=0.8, **{varied: np.arange(rows)}))
    assert stats.chisquare(np.bincount(got.tokens, minlength=21), rows * softmax(logits / 0.8)).pvalue > 1e-3


def test_a_mask_that_leaves_only_the_first_or_last_id_gives_that_id(backend):
    logits = np.random.default_rng(0).normal(size=(64, VOCAB)) * 20
    options = make_options(64, seed_low=np.arange(64), temperature=[0, 1e-5, 1, 2] * 16, top_p=0.5, top_k=3)
    got = sample(backend, logits, options, [[0]] * 32 + [[8192]] * 32)
    assert got.valid.all()
    assert got.tokens.tolist() == [0] * 32 + [8192] * 32


def test_ties_go_to_the_lowest_id_and_top_k_keeps_them_all(backend):
    logits = np.zeros((40, VOCAB))
    logits[:, [8192, 18, 35, 4100]] = 1
    got = sample(backend, logits, make_options(40, temperature=[0] + [1] * 39, top_k=1, seed_low=range(40)))
    assert (got.tokens[0], got.top_ids[0].tolist()) == (18, [18, 35, 4100, 8192, 0])
    assert set(zip(got.tokens.tolist(), got.ranks.tolist(), strict=True)) == {(18, 1), (35, 2), (4100, 3), (8192, 4)}


@pytest.mark.parametrize("top_k", [0, 6000])
def test_top_p_keeps_exactly_the_nucleus_of_nearly_flat_logits(backend, top_k):
    logits = np.random.default_rng(0).uniform(-0.2, 0, (1, VOCAB)).astype("f").astype(np.float64)
    options = make_options(1, top_p=0.7, top_k=top_k)
    final = reference_logits(logits[0], options[0], np.arange(VOCAB), *np.zeros((3, 0), int))
    got = sample(backend, logits, options, processed=True)
    # One token more or fewer would move these by 2e-4.
    np.testing.assert_allclose(got.top_logprobs[0], np.sort(log_softmax(final))[::-1][:TOP], rtol=0, atol=2e-5)


def test_a_row_with_a_nan_or_no_allowed_token_is_flagged_and_harms_no_other(backend):
    logits = np.random.default_rng(0).normal(size=(40, VOCAB))
    options = make_options(40, seed_low=5, top_p=0.9, top_k=20)
    healthy = sample(backend, logits, options)
    logits[0] = np.nan
    logits[1, -1] = np.nan
    logits[2, 3] = np.inf
    got = sample(backend, logits, options, [np.arange(VOCAB)] * 3 + [[]] + [np.arange(VOCAB)] * 36)
    assert got.valid.tolist() == [False] * 4 + [True] * 36
    assert [part[4:].tobytes() for part in got] == [part[4:].tobytes() for part in healthy]


def test_a_prompt_token_gets_its_logprob_from_the_raw_logits_even_if_masked(backend):
    logits = np.random.default_rng(0).normal(size=(2, VOCAB))
    got = sample(backend, logits, make_options(2, is_given=1, given_token=[8192, 4]), [[1], [1]], processed=True)
    assert (got.tokens.tolist(), got.valid.all()) == ([8192, 4], True)
    np.testing.assert_allclose(got.logprobs, log_softmax(logits, -1)[[0, 1], [8192, 4]], atol=1e-5)


def test_a_lone_row_that_threads_share_has_the_same_bits_as_in_a_batch(native):
    """The logits are whole numbers, so that the best of several parts tie."""
    logits = np.random.default_rng(0).normal(size=(4, VOCAB)).round()
    options = make_options(4, temperature=[0, 0.7, 1, 2], top_p=[1, 0.9, 1, 0.5], top_k=[0, 0, 0, 5000])
    together = sample(native, logits, options, processed=True)
    for row in range(4):
        alone = sample(native, logits[row : row + 1], options[row : row + 1], processed=True)
        assert [part.tobytes() for part in alone] == [part[row].tobytes() for part in together]
