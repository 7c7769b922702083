from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import expit, softmax

from jax_engine.kernels.gpu.routing import top_k
from jax_engine.kernels.gpu.routing.route import RoutingKernels
from jax_engine.kernels.interface import SigmoidRouter
from tests.kernels import interpreter
from tests.kernels.cards import GPUS, INTERPRETED

GPU = [*GPUS.values()][-1]  # The kernels are the same on every card.
FAULT = jax.errors.JaxRuntimeError, ValueError  # JAX raises the second from a function that has run before.

pytestmark = pytest.mark.usefixtures("quick_compilation")
interpreted = pytest.mark.skipif(not INTERPRETED, reason="only the interpreter checks indices and marks unused memory")


def route(logits, top, renormalized, first, held, live, multiprocessors=4):
    gpu = replace(GPU, card=replace(GPU.card, multiprocessors=multiprocessors))
    return jax.device_get(gpu.route_and_sort(logits, top, renormalized, np.int32(first), held, np.int32(live)))


def tied_logits(tokens, experts):
    """Most tokens have a tie among their best experts, and some have zeros of both signs."""
    random = np.random.default_rng(experts)
    return (np.round(3 * random.normal(size=(tokens, experts)) - random.integers(9, size=(tokens, 1))) / 2).astype("f")


def check_sorted(routing, experts, first, held, live):
    choices, _, (rows, counts), served = routing
    assert np.isin(choices, range(experts)).all()
    mine = (choices >= first) & (choices < first + held) & (np.arange(len(choices)) < live)[:, None]
    np.testing.assert_array_equal(served, mine)
    np.testing.assert_array_equal(counts, np.bincount(choices[mine] - first, minlength=held))
    order = np.argsort(np.where(mine, choices, experts).ravel(), kind="stable")
    np.testing.assert_array_equal(rows[: mine.sum()], order[: mine.sum()])
    np.testing.assert_array_equal(np.sort(rows), np.arange(choices.size))


@pytest.mark.parametrize(
    ("tokens", "experts", "top", "renormalized", "held", "multiprocessors"),
    [
        (8, 2, 2, True, 1, 4),
        (8, 15, 3, False, 5, 4),
        (16, 60, 4, False, 15, 4),
        (24, 8, 1, False, 8, 4),
        (32, 128, 8, True, 32, 4),
        (32, 512, 10, True, 512, 4),
        (40, 40, 8, True, 10, 132),  # in runs of 8
        (56, 256, 6, False, 128, 4),  # in runs of 16, the last half full
        (104, 32, 2, True, 32, 4),  # in runs of 32
        (88, 384, 2, True, 96, 132),  # whose masks are read in two steps
    ],
)
def test_tokens_take_their_best_experts_and_are_sorted_by_them(
    tokens, experts, top, renormalized, held, multiprocessors
):
    logits = tied_logits(tokens, experts)
    logits[1] *= 300
    best = np.argsort(-logits, kind="stable")[:, :top]
    weights = np.take_along_axis(softmax(logits.astype("d"), 1), best, 1)
    weights /= weights.sum(1, keepdims=True) if renormalized else 1
    middle = experts // held // 2 * held
    for first, live in (middle, tokens), (0, tokens // 2 + 1), (experts - held, 1), (0, 0):
        padded = np.where(np.arange(tokens)[:, None] < live, logits, np.nan)
        routing = route(padded, top, renormalized, first, held, live, multiprocessors)
        np.testing.assert_array_equal(routing.choices[:live], best[:live])
        np.testing.assert_allclose(routing.weights[:live], weights[:live], rtol=1e-6, atol=1e-30)
        check_sorted(routing, experts, first, held, live)


@pytest.mark.parametrize(
    ("tokens", "experts", "groups", "top_groups", "top"),
    [(40, 256, 8, 4, 8), (8, 384, 1, 1, 8), (8, 60, 5, 2, 4), (8, 8, 8, 3, 3)],
)
def test_the_sigmoid_router_breaks_ties_between_groups_and_experts_by_id(tokens, experts, groups, top_groups, top):
    """The sigmoids are 0 and 1, and the biases are multiples of 1/4, so every sum is exact."""
    random = np.random.default_rng(0)
    logits = random.choice(np.float32([-200, 200]), (tokens, experts), p=[0.8, 0.2])
    router = SigmoidRouter(random.integers(-6, -2, experts).astype("f") / 4, groups, top_groups)
    routing = jax.device_get(GPU.route_and_sort(logits, top, False, 0, experts, np.int32(tokens), router))

    by_group = (expit(logits) + router.bias).reshape(tokens, groups, -1)
    group_order = np.argsort(-np.sort(by_group)[..., -2:].sum(2), kind="stable")
    by_group[np.arange(tokens)[:, None], group_order[:, top_groups:]] = -np.inf
    best = np.argsort(-by_group.reshape(tokens, experts), kind="stable")[:, :top]
    np.testing.assert_array_equal(routing.choices, best)
    np.testing.assert_allclose(routing.weights, np.take_along_axis(expit(logits), best, 1), atol=1e-6)
    check_sorted(routing, experts, 0, experts, tokens)


def test_every_token_may_choose_the_same_experts():
    routing = route(np.zeros((104, 32), "f"), 2, True, 0, 32, 104)
    assert routing.dispatch.rows.tolist() == [*range(0, 208, 2), *range(1, 208, 2)]
    assert routing.dispatch.counts.tolist() == [104, 104] + [0] * 30


def test_a_logit_that_is_not_finite_spoils_only_its_tokens_weights():
    logits = tied_logits(32, 128)
    lowest_nan = np.uint32(0xFFFFFFFF).view("f")
    for place, value in enumerate([np.nan, lowest_nan, np.inf, -np.inf]):
        logits[place, 37 * place] = logits[4 + place] = value
    logits[8, :2] = np.finfo("f").max, np.finfo("f").min
    routing = route(logits, 8, True, 0, 32, 32)
    assert np.isnan(routing.weights[:8]).all() and np.isfinite(routing.weights[8:]).all()
    assert all(len(set(choices)) == 8 for choices in routing.choices.tolist())
    check_sorted(routing, 128, 0, 32, 32)


def test_a_tokens_choices_and_weights_have_the_same_bits_in_any_place_and_bucket():
    logits = np.random.default_rng(0).normal(size=(56, 256)).astype("f")
    together = route(logits, 6, False, 0, 128, 56)
    alone = route(logits[:-9:-1], 6, False, 0, 128, 1)
    assert [part[0].tobytes() for part in alone[:2]] == [part[-1].tobytes() for part in together[:2]]


@pytest.mark.parametrize(("tokens", "experts"), [(6, 8), (8, 37)])
def test_a_shape_that_the_kernels_cannot_take_is_still_routed(tokens, experts):
    logits = np.random.default_rng(0).normal(size=(tokens, experts)).astype("f")
    routing = route(logits, 2, True, 0, experts, 5)
    np.testing.assert_array_equal(routing.choices, np.argsort(-logits)[:, :2])
    check_sorted(routing, experts, 0, experts, 5)


@interpreted
@pytest.mark.parametrize("first", [-1, 31, 40])
def test_held_experts_that_do_not_exist_are_caught(first):
    with pytest.raises(FAULT, match="outside an axis of 40"):
        route(tied_logits(40, 40), 8, True, first, 10, 40, multiprocessors=132)


@interpreted
@pytest.mark.parametrize("live", [-1, 57])
def test_no_live_count_gives_a_bad_index(live):
    check_sorted(route(tied_logits(56, 256), 6, False, 128, 128, live), 256, 128, 128, live)


@interpreted
@pytest.mark.parametrize(("tokens", "planted"), [(8, -1), (8, 8), (40, -1), (40, 8)])
def test_a_choice_of_no_expert_would_be_caught(monkeypatch, tokens, planted):
    def choose(*arguments, choose=top_k.choose):
        best = choose(*arguments)
        return best._replace(choices=jnp.full_like(best.choices, planted))

    monkeypatch.setattr(top_k, "choose", choose)
    router = jax.jit(RoutingKernels(GPU.card, tokens, experts=8, top=1, renormalized=True, held=8).__call__)
    with pytest.raises(FAULT, match=f"index {planted} is outside an axis of 8"):
        jax.device_get(router(tied_logits(tokens, 8), np.int32([0]), np.int32([tokens])))


def terms(tokens, top, width, dtype):
    random = np.random.default_rng(width)
    outputs = random.normal(size=(tokens, top, width)).astype(dtype)
    return outputs, random.random((tokens, top), "f"), np.ones((tokens, top), bool)


def combine(outputs, weights, served, live):
    return jax.device_get(GPU.combine(outputs, weights, served, np.int32(live)))


@pytest.mark.parametrize(("top", "width"), [(1, 36), (2, 203), (8, 768), (10, 2048), (4, 2880), (8, 7168)])
def test_a_tokens_outputs_add_up_by_their_weights_unless_one_was_not_served(top, width, dtype):
    outputs, weights, served = terms(8, top, width, dtype)
    served[2, -1] = False
    outputs[4:] = np.nan
    sums = combine(outputs, weights, served, live=4)
    expected = np.einsum("tk,tkw->tw", np.where(served, weights, np.nan).astype("d"), outputs.astype("d"))
    assert sums.dtype == dtype
    np.testing.assert_allclose(sums[:4].astype("d"), expected[:4], rtol=float(jnp.finfo(dtype).eps) / 2, atol=2e-6)


def test_a_tokens_sum_has_the_same_bits_in_any_place_and_bucket():
    arrays = terms(24, 4, 2880, "f")
    alone = combine(*(array[:-9:-1] for array in arrays), live=1)
    assert alone[0].tobytes() == combine(*arrays, live=24)[-1].tobytes()


@interpreted
@pytest.mark.parametrize("live", [-1, 5, 9])
def test_only_live_tokens_are_added_up_and_no_live_count_is_an_index(live):
    np.testing.assert_array_equal(np.isfinite(combine(*terms(8, 1, 36, "f"), live)).all(1), np.arange(8) < live)


@interpreted
@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="JAX's interpreter raises on a race only from 0.12")
def test_jaxs_interpreter_agrees_on_the_sum():
    """It cannot run the other kernels, whose barrier is inline code."""
    outputs, weights, served = terms(2, 2, 36, "f")
    with interpreter.jax_interpreter():
        sums = combine(outputs, weights, served, live=2)
    np.testing.assert_allclose(sums, np.einsum("tk,tkw->tw", weights.astype("d"), outputs), atol=2e-6)
