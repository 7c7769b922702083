"""Runs a back end's sampler on NumPy rows, and compares it with a reference that sorts in float64."""

from functools import cache, partial

import jax
import numpy as np
from scipy.special import log_softmax, softmax

from jax_engine.core.plan import PLAIN_ROW, ROW, pack_bits
from jax_engine.kernels.interface import LogitEdits, SamplingOptions

TOP = 5
PAGE = 12


def reference_bits(seed, choice, position, token):
    """The noise's bits in Python integers, so `token` is an int or an array of uint64."""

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
    options = PLAIN_ROW.repeat(rows)
    for name, values in ({"temperature": 1, "wants_logprobs": 1} | fields).items():
        options[name] = values
    return options


@cache
def compiled(backend, top_count, processed):
    return jax.jit(partial(backend.sample, top_count=top_count, processed_logprobs=processed))


def sample(
    backend, logits, options, allowed=None, history=None, biases=None, processed=False, *, rows, history_size, bias_size
):
    """Adds padding rows of NaN up to `rows`, and checks that they too get a token in range."""
    live, vocab = logits.shape

    def padded(array):
        return np.pad(array, [(0, max(rows - live, 0))] + [(0, 0)] * (array.ndim - 1), "edge")

    masks = np.stack([pack_bits(ids, vocab) for ids in allowed or [range(vocab)]])
    masks = np.broadcast_to(masks, (live, masks.shape[1]))
    nothing = np.zeros((live, bias_size), np.int32)
    history = np.zeros((live, history_size), np.int32) if history is None else history
    known = padded(np.where(np.arange(history_size) < options["history_length"][:, None], history, np.int32(2**31 - 1)))
    pages = np.arange(known.size // PAGE, dtype=np.int32)[::-1].reshape(len(known), -1)
    biases = map(padded, biases or (nothing, nothing.astype("f")))
    edits = LogitEdits(padded(masks), *biases, known.reshape(-1, PAGE)[::-1], pages)
    fields = SamplingOptions(**{name: padded(options[name]) for name in ROW.names})
    logits = padded(logits.astype("f"))
    logits[live:] = np.nan
    got = jax.device_get(compiled(backend, TOP, processed)(logits, fields, edits, np.int32(live)))
    assert ((got.tokens >= 0) & (got.tokens < vocab)).all()
    return jax.tree.map(lambda part: part[:live], got)


def reference_logits(logits, option, allowed, history, bias_ids, bias_values):
    """One row's processed logits, by sorting, in float64."""
    logits = np.where(np.isin(np.arange(len(logits)), allowed), logits, -np.inf)
    np.add.at(logits, bias_ids[: option["bias_count"]], bias_values[: option["bias_count"]])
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


def assert_matches_reference(got, logits, options, allowed, history, biases, processed):
    vocab = logits.shape[1]
    bias_ids, bias_values = biases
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
