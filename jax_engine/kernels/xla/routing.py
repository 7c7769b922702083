"""Chooses each token's experts, and sums their outputs.

Sums are spelt out as additions, because the order of XLA's own reductions changes with the number of rows.
"""

from functools import reduce

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int


def _pairwise_sum(terms: Float[Array, "*tokens count"]) -> Float[Array, "*tokens 1"]:
    while terms.shape[-1] > 1:
        padded = jnp.pad(terms, [(0, 0)] * (terms.ndim - 1) + [(0, terms.shape[-1] % 2)])
        low, high = jnp.split(padded, 2, axis=-1)
        terms = low + high
    return terms


def route(
    logits: Float[Array, "*tokens experts"], top: int, renormalized: bool
) -> tuple[Int[Array, "*tokens top"], Float[Array, "*tokens top"]]:
    best, choices = lax.top_k(logits, top)
    weights = jnp.exp(best - best[..., :1])
    total = _pairwise_sum(weights if renormalized else jnp.exp(logits - best[..., :1]))
    return choices, jnp.where(jnp.isfinite(logits).all(-1, keepdims=True), weights / total, jnp.nan)


def combine(
    outputs: Float[Array, "tokens top width"], weights: Float[Array, "tokens top"], served: Bool[Array, "tokens top"]
) -> Float[Array, "tokens width"]:
    flagged = jnp.where(served, weights, jnp.nan)
    return reduce(jnp.add, (outputs[:, choice] * flagged[:, choice, None] for choice in range(weights.shape[1])))
