from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import expit, softmax

from jax_engine.kernels.interface import SigmoidRouter
from jax_engine.kernels.xla.backend import XlaBackend


@pytest.fixture
def backends(native):
    """Adds the XLA back end, which needs to run only once, to the first instruction set."""
    return [native, XlaBackend()] if native.instruction_set == "portable" else [native]


def mixture(backend, top, renormalized, logits, outputs, live):
    choices, weights = backend.route(logits, top, renormalized, live)
    _, served = backend.sort_by_expert(choices, logits.shape[1], live)
    return choices, backend.combine(outputs, weights, served, live)


@pytest.mark.parametrize(("experts", "top", "renormalized"), [(60, 4, False), (37, 20, True), (2, 2, True)])
def test_a_token_takes_its_best_experts_by_their_softmax(backends, experts, top, renormalized):
    random = np.random.default_rng(0)
    logits = random.normal(size=(70, experts)).astype("f")
    outputs = random.normal(size=(70, top, 203)).astype("f")
    logits[0] = 0
    logits[1] *= 300
    logits[2, 1] = np.nan
    logits[3, 0] = np.inf
    logits[4, -1] = -np.inf
    finite = np.isfinite(logits).all(1)
    best = np.argsort(-logits[finite], kind="stable")[:, :top]
    weights = np.take_along_axis(softmax(logits[finite].astype("d"), 1), best, 1)
    weights /= weights.sum(1, keepdims=True) if renormalized else 1
    for backend in backends:
        run = jax.jit(partial(mixture, backend, top, renormalized))
        choices, sums = jax.device_get(run(logits, outputs, np.int32(70)))
        np.testing.assert_array_equal(choices[finite], best)
        np.testing.assert_allclose(sums[finite], np.einsum("tk,tkw->tw", weights, outputs[finite]), atol=2e-6)
        assert np.isnan(sums[~finite]).all() and np.isin(choices, range(experts)).all()
    alone = jax.jit(partial(mixture, replace(backends[0], threads=1), top, renormalized))
    together = jax.jit(partial(mixture, backends[0], top, renormalized))(logits, outputs, np.int32(70))[1]
    assert alone(logits[69:], outputs[69:], np.int32(1))[1].tobytes() == together[69:].tobytes()


def test_only_live_choices_of_real_experts_are_sorted_and_any_other_spoils_its_token(backends):
    choices = np.array([[2, 0], [3, 0], [-1, 2], [2**31 - 1, 1], [2, 1], [0, 1]], np.int32)

    def run(backend, choices, live):
        dispatch, served = backend.sort_by_expert(choices, 3, live)
        return dispatch, backend.combine(jnp.ones((6, 2, 1)), jnp.ones((6, 2)), served, live)

    for backend in backends:
        (rows, counts), sums = jax.jit(partial(run, backend))(choices, np.int32(5))
        assert (rows.tolist(), counts.tolist()) == ([1, 3, 7, 9, 0, 5, 8, 2, 4, 6, 10, 11], [2, 2, 3])
        np.testing.assert_array_equal(sums[:5, 0], [2, np.nan, np.nan, np.nan, 2])


@pytest.mark.parametrize(
    ("experts", "groups", "top_groups", "top", "renormalized"),
    [(256, 8, 4, 8, True), (21, 3, 1, 7, False), (37, 1, 1, 3, True)],
)
def test_the_sigmoid_router_chooses_with_its_bias_and_weighs_without(
    backend, experts, groups, top_groups, top, renormalized
):
    random = np.random.default_rng(0)
    logits = random.normal(size=(16, experts)).astype("f")
    logits[0, -1] = np.nan
    logits[1, 0] = -np.inf
    logits[2] = -500
    router = SigmoidRouter(random.normal(-1, 0.3, experts).astype("f"), groups, top_groups)
    route = jax.jit(lambda x, router: backend.route_and_sort(x, top, renormalized, 0, experts, jnp.int32(16), router))
    routing = jax.device_get(route(logits, router))
    assert np.isnan(routing.weights[:2]).all() and np.isin(routing.choices, range(experts)).all()
    np.testing.assert_array_equal(routing.dispatch.counts, np.bincount(routing.choices.ravel(), minlength=experts))
    for token in range(2, 16):
        scores = expit(logits[token].astype(np.float64))
        by_group = (scores + router.bias).reshape(groups, -1)
        by_group[np.argsort(np.sort(by_group)[:, -2:].sum(1))[:-top_groups]] = -np.inf
        best = np.argsort(-by_group.ravel())[:top]
        np.testing.assert_array_equal(routing.choices[token], best)
        total = scores[best].sum() + 1e-20 if renormalized else 1
        np.testing.assert_allclose(routing.weights[token], scores[best] / total, atol=1e-6)
