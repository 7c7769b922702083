"""What only the GPU's sampler can get wrong. tests/kernels/test_sample.py tests the contract of every back end."""

from dataclasses import replace
from functools import partial

import jax
import numpy as np
import pytest

from jax_engine.core.plan import ROW
from jax_engine.kernels.interface import LogitEdits, SamplingOptions
from tests.kernels import sampling
from tests.kernels.cards import GPUS, INTERPRETED
from tests.kernels.sampling import TOP, assert_matches_reference, make_options

# The history and the biases each fill more than one of the kernel's vectors.
ROWS, VOCAB, HISTORY, BIASES = 24, 2502, 2400, 200
GPU = next(iter(GPUS.values()))
SMALL_SPLITS = replace(GPU, card=GPU.card.with_tiles("sampler", split=512))

pytestmark = pytest.mark.usefixtures("quick_compilation")
sample = partial(sampling.sample, rows=ROWS, history_size=HISTORY, bias_size=BIASES)


def edited_rows(random, rows, vocab, spread=2):
    """Logits, masks, histories and biases. Edits fall on likely tokens, and many a token has two biases."""
    logits = (random.normal(size=(rows, vocab)) * spread).astype("f").astype(np.float64)
    logits[:, [0, -1]] = logits.max(1, keepdims=True) - [0.25, 0.5]
    likely = np.argsort(-logits)[:, :300].astype(np.int32)
    history, bias_ids = (
        np.take_along_axis(likely, random.integers(likely.shape[1], size=(rows, size)), 1) for size in (HISTORY, BIASES)
    )
    allowed = [np.flatnonzero(random.random(vocab) < (0.5 if row % 3 == 2 else 1)) for row in range(rows)]
    return logits, allowed, history, (bias_ids, random.uniform(-1, 1, bias_ids.shape).astype("f"))


def mixed_options(rows):
    kinds = [
        {"temperature": 0},
        {},
        {"top_p": 0.9},
        {"top_k": 40, "top_p": 0.8, "temperature": 2},
        {"min_p": 0.02},
        {"top_p": 0.95, "min_p": 1e-3, "temperature": 1.5},
    ]
    options = np.concatenate([make_options(1, seed_low=row, **kinds[row % len(kinds)]) for row in range(rows)])
    options["repetition_penalty"][::4] = 1.2
    options["frequency_penalty"] = 0.1
    options["presence_penalty"] = 0.3
    options["prompt_length"] = 1100
    options["history_length"][:-1] = np.resize([HISTORY, 1101, 0, 7, 0], rows - 1)
    options["bias_count"][::2] = BIASES
    return options


@pytest.mark.parametrize(
    ("backend", "vocab", "rows"),
    [(GPU, 50, 12), (GPU, 49_155, 6), (SMALL_SPLITS, 66_000, 3)],
    ids=["less than a split", "odd", "more splits than lanes"],
)
def test_every_vocabulary_matches_a_sorting_sampler(backend, vocab, rows):
    logits, *edits = edited_rows(np.random.default_rng(vocab), rows, vocab)
    options = mixed_options(rows)
    got = sample(backend, logits, options, *edits, processed=True, rows=rows + 1)
    assert_matches_reference(got, logits, options, *edits, processed=True)


def test_a_filter_may_cut_in_any_bin():
    """Depths run from the first bin to beyond the last, and a band from no token to more than one vector."""
    cases = [
        (1e-4, {"top_p": 0.6}),
        (1e-4, {"top_k": 2000, "top_p": 0.99}),
        (300, {"top_k": 1500, "temperature": 100}),
        (300, {"top_p": 0.999, "temperature": 100}),
        (2, {"top_k": 3, "temperature": 0.01}),
        (2, {"top_k": 2000, "min_p": 0.01}),
        (2, {"top_k": 2400}),
        (2, {"top_p": 1e-30, "temperature": 2}),
        (2, {"min_p": 1}),
    ]
    random = np.random.default_rng(0)
    _, allowed, history, biases = edited_rows(random, len(cases), VOCAB)
    logits = np.stack([random.normal(size=VOCAB).astype("f") * spread for spread, _ in cases]).astype(np.float64)
    options = np.concatenate([make_options(1, seed_low=row, **fields) for row, (_, fields) in enumerate(cases)])
    got = sample(SMALL_SPLITS, logits, options, allowed, history, biases, processed=True)
    assert_matches_reference(got, logits, options, allowed, history, biases, processed=True)


def test_equal_logits_are_all_kept_and_masked_tokens_are_listed_once():
    allowed = [range(VOCAB), range(VOCAB), [3, VOCAB - 1]]
    options = make_options(3, top_k=[1, 0, 0], top_p=[1, 0.1, 1])
    got = sample(SMALL_SPLITS, np.ones((3, VOCAB)), options, allowed, processed=True)
    np.testing.assert_allclose(got.logprobs, -np.log([VOCAB, VOCAB, 2]), atol=1e-5)
    np.testing.assert_array_equal(got.ranks[:2], got.tokens[:2] + 1)
    assert got.top_ids.tolist() == [[*range(TOP)]] * 2 + [[3, VOCAB - 1, 0, 1, 2]]
    assert (got.top_logprobs[2, 2:] == -np.inf).all()


def test_a_rows_bits_depend_on_neither_its_neighbours_nor_the_tile():
    """The filters' kernels give a row one block in the large tile, and five in the small."""
    logits, allowed, history, biases = edited_rows(np.random.default_rng(0), 12, VOCAB)
    options = mixed_options(12)
    together = sample(SMALL_SPLITS, logits, options, allowed, history, biases, processed=True)
    for row in range(1, 7):
        own = slice(row, row + 1)
        edits = allowed[own], history[own], [part[own] for part in biases]
        alone = sample(SMALL_SPLITS, logits[own], options[own], *edits, processed=True, rows=1)
        assert [part.tobytes() for part in alone] == [part[own].tobytes() for part in together]


def greedy_token(page=0, biased=7, repeated=7, given=None):
    """Token 31 is the best unless it is penalised or another is biased. No alternatives are asked for."""
    options = make_options(1, temperature=0, presence_penalty=1, bias_count=1, history_length=1)
    options["is_given"] = given is not None
    options["given_token"] = given or 0
    logits = np.zeros((1, 32), "f")
    logits[0, -1] = 0.5
    edits = LogitEdits(
        allowed=np.full((1, 1), 2**32 - 1, np.uint32),
        bias_ids=np.full((1, 1), biased, np.int32),
        bias_values=np.full((1, 1), 9, "f"),
        history=np.full((3, 16), repeated, np.int32),
        history_pages=np.full((1, 1), page, np.int32),
    )
    fields = SamplingOptions(**{name: options[name].copy() for name in ROW.names})
    got = jax.device_get(sampling.compiled(GPU, 0, False)(logits, fields, edits, np.int32(1)))
    return got.tokens.item(), got.valid.item()


@pytest.mark.skipif(not INTERPRETED, reason="a bad address would ruin the CUDA context")
@pytest.mark.parametrize("page", [-1, 3])
def test_a_planted_history_page_is_caught(page):
    assert greedy_token(page=2) == (7, True)
    # JAX raises a ValueError from a function that has run before.
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=f"index {page} is outside an axis of 3"):
        greedy_token(page=page)


@pytest.mark.parametrize("token", [-1, 32, 512, -(2**31), 2**31 - 1])
def test_a_planted_token_is_never_an_index(token):
    assert greedy_token(biased=token, repeated=31) == (0, True)
    assert greedy_token(biased=token, repeated=token) == (31, True)
    assert greedy_token(given=token) == (0, False)
