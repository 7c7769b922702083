"""Chooses each token's experts, and sums their outputs.

Sums are spelt out as additions, because the order of XLA's own reductions changes with the number of rows.
"""

from functools import reduce

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from jax_engine.kernels.interface import SigmoidRouter


def _pairwise_sum(terms: Float[Array, "*tokens count"]) -> Float[Array, "*tokens 1"]:
    while terms.shape[-1] > 1:
        padded = jnp.pad(terms, [(0, 0)] * (terms.ndim - 1) + [(0, terms.shape[-1] % 2)])
        low, high = jnp.split(padded, 2, axis=-1)
        terms = low + high
    return terms


def _in_top_groups(scores: Float[Array, "*tokens experts"], router: SigmoidRouter) -> Float[Array, "*tokens experts"]:
    """The scores, with minus infinity for the experts outside a token's best groups."""
    if router.top_groups >= router.groups:
        return scores
    grouped = scores.reshape(*scores.shape[:-1], router.groups, -1)
    best_two, _ = lax.top_k(grouped, min(2, grouped.shape[-1]))
    _, top_groups = lax.top_k(_pairwise_sum(best_two)[..., 0], router.top_groups)
    chosen = (top_groups[..., None] == jnp.arange(router.groups)).any(-2)
    return jnp.where(chosen[..., None], grouped, -jnp.inf).reshape(scores.shape)


def route(
    logits: Float[Array, "*tokens experts"], top: int, renormalized: bool, sigmoid: SigmoidRouter | None = None
) -> tuple[Int[Array, "*tokens top"], Float[Array, "*tokens top"]]:
    if sigmoid is None:
        best, choices = lax.top_k(logits, top)
        weights = jnp.exp(best - best[..., :1])
        total = _pairwise_sum(weights if renormalized else jnp.exp(logits - best[..., :1]))
    else:
        scores = jax.nn.sigmoid(logits.astype(jnp.float32))
        _, choices = lax.top_k(_in_top_groups(scores + sigmoid.bias, sigmoid), top)
        weights = jnp.take_along_axis(scores, choices, axis=-1)
        total = _pairwise_sum(weights) + 1e-20 if renormalized else jnp.ones(())  # Every sigmoid may underflow.
    return choices, jnp.where(jnp.isfinite(logits).all(-1, keepdims=True), weights / total, jnp.nan)


def combine(
    outputs: Float[Array, "tokens top width"], weights: Float[Array, "tokens top"], served: Bool[Array, "tokens top"]
) -> Float[Array, "tokens width"]:
    flagged = jnp.where(served, weights, jnp.nan)
    return reduce(jnp.add, (outputs[:, choice] * flagged[:, choice, None] for choice in range(weights.shape[1])))
