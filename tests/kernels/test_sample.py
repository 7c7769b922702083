from functools import cache, partial

import jax
import numpy as np
import pytest
from scipy import stats
from scipy.special import log_softmax, softmax

from jax_engine.core.plan import ROW, pack_bits
from jax_engine.kernels.interface import LogitEdits, SamplingOptions
from jax_engine.kernels.noise import gumbel, noise_bits

TOP, PAGE = 5, 12
# The tests share these sizes, since an interpreted sampler is slow to compile. The last id has a GPU block to itself.
ROWS, VOCAB, HISTORY, BIASES = 70, 8193, 96, 40
PINNED = [0xE1011BB0, 0x69D32B86, 0x56827C52]  # A change would alter every seeded answer.


def reference_bits(seed, choice, position, token):
    """The noise in Python's own integers, or for an array of uint64 tokens."""

    def mix(bits):
        bits = bits & 0xFFFFFFFF
        for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
            bits = (bits ^ bits >> shift) * factor & 0xFFFFFFFF
        return bits

    first, second = 0x9E3779B9, 0x7F4A7C15
    for part in (seed, seed >> 32, choice, position):
        first, second = mix(first + part), mix(second + part)
    return mix(mix(token + first) ^ second)


def make_options(rows, **fields):
    options = np.zeros(rows, ROW)
    for name, values in ({"temperature": 1, "top_p": 1, "repetition_penalty": 1, "wants_logprobs": 1} | fields).items():
        options[name] = values
    return options


@cache
def compiled(backend, processed):
    return jax.jit(partial(backend.sample, top_count=TOP, processed_logprobs=processed))


def sample(backend, logits, options, allowed=None, history=None, biases=None, processed=False):
    """Adds padding rows of NaN up to ROWS, and checks that they too get a token in range."""
    live, vocab = logits.shape

    def padded(array):
        return np.pad(array, [(0, max(ROWS - live, 0))] + [(0, 0)] * (array.ndim - 1), "edge")

    masks = np.stack([pack_bits(ids, vocab) for ids in allowed or [range(vocab)]])
    masks, nothing = np.broadcast_to(masks, (live, masks.shape[1])), np.zeros((live, BIASES), np.int32)
    history = np.zeros((live, HISTORY), np.int32) if history is None else history
    known = padded(np.where(np.arange(HISTORY) < options["history_length"][:, None], history, np.int32(2**31 - 1)))
    pages = np.arange(known.size // PAGE, dtype=np.int32)[::-1].reshape(len(known), -1)
    biases = map(padded, biases or (nothing, nothing.astype("f")))
    edits = LogitEdits(padded(masks), *biases, known.reshape(-1, PAGE)[::-1], pages)
    fields = SamplingOptions(**{name: padded(options[name]) for name in ROW.names})
    logits = padded(logits.astype("f"))
    logits[live:] = np.nan
    got = jax.device_get(compiled(backend, processed)(logits, fields, edits, np.int32(live)))
    assert ((got.tokens >= 0) & (got.tokens < vocab)).all()
    return jax.tree.map(lambda part: part[:live], got)


def reference_logits(logits, option, allowed, history, bias_ids, bias_values):
    """One row's processed logits, by sorting, in float64."""
    logits = np.where(np.isin(np.arange(len(logits)), allowed), logits, -np.inf)
    logits[bias_ids[: option["bias_count"]]] += bias_values[: option["bias_count"]]
    known = history[: option["history_length"]].tolist()
    for token in set(known):
        logits[token] *= option["repetition_penalty"] ** (-1 if logits[token] > 0 else 1)
        if count := known[option["prompt_length"] :].count(token):
            logits[token] -= option["frequency_penalty"] * count + option["presence_penalty"]
    if option["temperature"] == 0:
        return logits
    logits /= option["temperature"]
    logits[softmax(logits) < option["min_p"] * softmax(logits).max()] = -np.inf
    order = np.argsort(-logits)
    logits[order[option["top_k"] or len(order) :]] = -np.inf
    if option["top_p"] < 1:
        sorted_probabilities = softmax(logits)[order]
        logits[order[sorted_probabilities.cumsum() - sorted_probabilities >= option["top_p"]]] = -np.inf
    return logits


def test_the_noise_is_pinned():
    options = make_options(1, seed_low=0x89ABCDEF, seed_high=0x01234567, choice=3, position=77)
    bits = jax.jit(noise_bits, static_argnums=1)(SamplingOptions(*(options[name] for name in ROW.names)), 50_000)
    assert np.asarray(bits)[0, [0, 1, 49_999]].tolist() == PINNED
    assert [reference_bits(0x0123456789ABCDEF, 3, 77, token) for token in (0, 1, 49_999)] == PINNED


def test_the_noise_is_finite_at_both_ends():
    np.testing.assert_allclose(jax.jit(gumbel)(np.array([0, 2**32 - 1], np.uint32)), [-2.8115, 16.6355], atol=1e-3)


@pytest.mark.parametrize("processed", [False, True])
def test_mixed_rows_match_a_sorting_sampler(backend, processed):
    random, rows, vocab = np.random.default_rng(1), ROWS - 2, VOCAB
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
    assert got.valid.all()
    for row, option in enumerate(options):
        final = reference_logits(logits[row], option, allowed[row], history[row], bias_ids[row], bias_values[row])
        key = int(option["seed_high"]) << 32 | int(option["seed_low"]), int(option["choice"]), int(option["position"])
        uniform = ((reference_bits(*key, np.arange(vocab, dtype=np.uint64)) >> 9) + 0.5) / 2**23
        token = np.argmax(final - (option["temperature"] > 0) * np.log(-np.log(uniform)))
        logprobs = log_softmax(final if processed else logits[row])
        order = np.argsort(-logprobs, kind="stable").tolist()
        assert (got.tokens[row], got.ranks[row]) == (token, order.index(token) + 1)
        np.testing.assert_allclose(got.logprobs[row], logprobs[token], atol=1e-4)
        np.testing.assert_allclose(got.top_logprobs[row], logprobs[order[:TOP]], atol=1e-4)
        possible = np.isfinite(logprobs[order[:TOP]])
        np.testing.assert_array_equal(got.top_ids[row][possible], np.array(order[:TOP])[possible])


@pytest.mark.parametrize("varied", ["seed_low", "seed_high", "choice", "position"])
def test_samples_follow_the_softmax(backend, varied):
    if getattr(backend, "interpret", False):
        pytest.skip("too slow to interpret; the mixed rows show that it draws the same tokens as the others")
    rows, logits = 20_000, np.linspace(0, 3, 21)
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


def test_a_row_without_a_sound_logit_is_flagged_and_harms_no_other(backend):
    logits = np.random.default_rng(0).normal(size=(40, VOCAB))
    options = make_options(40, seed_low=5, top_p=0.9, top_k=20)
    healthy = sample(backend, logits, options)
    logits[0], logits[1, -1], logits[2, 3] = np.nan, np.nan, np.inf
    got = sample(backend, logits, options, [np.arange(VOCAB)] * 3 + [[]] + [np.arange(VOCAB)] * 36)
    assert got.valid.tolist() == [False] * 4 + [True] * 36
    assert [part[4:].tobytes() for part in got] == [part[4:].tobytes() for part in healthy]


def test_a_given_token_is_scored_on_the_raw_logits_even_if_masked(backend):
    logits = np.random.default_rng(0).normal(size=(2, VOCAB))
    got = sample(backend, logits, make_options(2, is_given=1, given_token=[8192, 4]), [[1], [1]], processed=True)
    assert (got.tokens.tolist(), got.valid.all()) == ([8192, 4], True)
    np.testing.assert_allclose(got.logprobs, log_softmax(logits, -1)[[0, 1], [8192, 4]], atol=1e-5)
