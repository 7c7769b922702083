"""Top-k with a warp for each token. A choice is two integer maxima, which take a warp one instruction each."""

import math
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Int

from jax_engine.kernels.gpu.activations import sigmoid
from jax_engine.kernels.gpu.launch import LANES, Ref
from jax_engine.kernels.gpu.registers import WARP_LANES, WARPS, Layout, indices, load
from jax_engine.kernels.gpu.warps import broadcast_per_warp, row_layout
from jax_engine.kernels.interface import SigmoidRouter

_LOWEST = -(2**31)
_INFINITY_BITS = 0x7F800000


class TopK(NamedTuple):
    """Each token's chosen experts, in registers or shared memory. A row's first `top` slots are used, best first."""

    choices: Any
    weights: Any
    taken: Any  # for each expert, whether the token chose it

    @classmethod
    def scratch(cls, tokens: int, experts: int, top: int) -> "TopK":
        slots = tokens, _slots_for(experts, top)
        taken = plgpu.SMEM((tokens, padded_experts(experts)), jnp.int32)
        return cls(plgpu.SMEM(slots, jnp.int32), plgpu.SMEM(slots, jnp.float32), taken)


def padded_experts(experts: int) -> int:
    """The sort spreads the experts evenly over a thread's lanes. The counts for padding experts are never used."""
    return experts + -experts % LANES


def lanes_for(experts: int) -> int:
    """How many of a warp's lanes share a token's logits."""
    return math.gcd(experts, WARP_LANES)


def _slots_for(experts: int, top: int) -> int:
    """The number of slots for a token's choices, padded to fit the logits' layout."""
    return top + -top % lanes_for(experts)


def _reorder(bits: Int[Array, "*shape"]) -> Int[Array, "*shape"]:
    """Maps a float's bits to an integer that orders the same, and back. Both zeros give 0, and none gives _LOWEST."""
    return jnp.where(bits < 0, _LOWEST - bits, bits)


def _to_keys(values: Array) -> Int[Array, "*shape"]:
    return _reorder(lax.bitcast_convert_type(values, jnp.int32))


def _from_keys(keys: Int[Array, "*shape"]) -> Array:
    return lax.bitcast_convert_type(_reorder(keys), jnp.float32)


@dataclass(frozen=True)
class _Rows:
    """Arrays with a row for each warp's token, and a column for each expert or for each slot."""

    experts: int
    top: int

    @property
    def layout(self) -> Layout:
        return row_layout(self.experts)

    @property
    def slots(self) -> int:
        return _slots_for(self.experts, self.top)

    def columns(self, count: int) -> Int[Array, "warps count"]:
        return indices((WARPS, count), 1, self.layout)

    def to_experts(self, per_token: Array) -> Array:
        return broadcast_per_warp(per_token, self.experts, self.layout)

    def to_slots(self, per_token: Array) -> Array:
        return broadcast_per_warp(per_token, self.slots, self.layout)

    def take_best(self, keys: Int[Array, "warps experts"]) -> tuple[Array, Array, Array]:
        """Returns each row's highest key, the negated id of its expert, and the keys with _LOWEST in its place."""
        # Only a maximum is one instruction, so the lowest id of a tie is found as the highest negated id.
        negated_ids = -self.columns(self.experts)
        best = keys.max(1)
        winner = jnp.where(keys == self.to_experts(best), negated_ids, _LOWEST).max(1)
        # With the constant first, Mosaic would take the keys for unsigned from here on.
        return best, winner, jnp.where(negated_ids != self.to_experts(winner), keys, _LOWEST)

    def take_top(self, keys: Array, payloads: Array | None = None) -> tuple[Array, Array, Array]:
        """Returns the experts with the highest keys, their payloads or else their keys, and which experts were taken.

        Whatever the keys, a token's choices are different experts, since a taken one falls below all others.
        """
        slot = self.columns(self.slots)
        choices = found = plgpu.layout_cast(jnp.zeros((WARPS, self.slots), jnp.int32), self.layout)
        for place in range(self.top):
            best, winner, keys = self.take_best(keys)
            if payloads is not None:
                best = jnp.where(-self.columns(self.experts) == self.to_experts(winner), payloads, _LOWEST).max(1)
            choices = jnp.where(slot == place, self.to_slots(winner), choices)
            found = jnp.where(slot == place, self.to_slots(best), found)
        return -choices, found, keys == _LOWEST


def _keep_top_groups(rows: _Rows, keys: Int[Array, "warps experts"], router: SigmoidRouter) -> Array:
    """Lowers the keys outside a token's best groups below all others, but not as far as a taken expert's."""
    group_size = rows.experts // router.groups
    group_of = lax.div(rows.columns(rows.experts), group_size)
    scores = []
    own_score = keys
    for group in range(router.groups):
        best, _, others = rows.take_best(jnp.where(group_of == group, keys, _LOWEST))
        score = _to_keys(_from_keys(best) + _from_keys(others.max(1))) if group_size > 1 else best
        scores.append(rows.to_experts(score))
        own_score = jnp.where(group_of == group, scores[-1], own_score)
    # Of two groups with the same score, the first is the better.
    is_better = [(score > own_score) | ((score == own_score) & (group_of > at)) for at, score in enumerate(scores)]
    better_groups = reduce(jnp.add, [flags.astype(jnp.int32) for flags in is_better])
    return jnp.where(better_groups < router.top_groups, keys, _LOWEST + 1)


def choose(logits_ref: Ref, top: int, renormalized: bool, router: SigmoidRouter | None) -> TopK:
    """The weights come from a softmax if there is no `router`."""
    rows = _Rows(logits_ref.shape[1], top)
    logits = load(logits_ref, rows.layout).astype(jnp.float32)
    keys = _to_keys(logits)
    finite = jnp.abs(keys).max(1) < _INFINITY_BITS
    is_used = rows.columns(rows.slots) < top
    if router is None:
        peak = _from_keys(keys.max(1))
        choices, best, taken = rows.take_top(keys)
        weights = jnp.where(is_used, jnp.exp(_from_keys(best) - rows.to_slots(peak)), 0)
        total = (weights if renormalized else jnp.exp(logits - rows.to_experts(peak))).sum(1)
    else:
        bias = load(router.bias, rows.layout.reduce(0)).astype(jnp.float32)
        biases = plgpu.layout_cast(lax.broadcast_in_dim(bias, logits.shape, (1,)), rows.layout)
        sigmoids = sigmoid(logits)
        keys = _to_keys(sigmoids + biases)
        if router.top_groups < router.groups:
            keys = _keep_top_groups(rows, keys, router)
        choices, best, taken = rows.take_top(keys, _to_keys(sigmoids))
        weights = jnp.where(is_used, _from_keys(best), 0)
        total = weights.sum(1) + 1e-20 if renormalized else jnp.ones(WARPS)  # Every sigmoid may underflow.
    return TopK(choices, weights / rows.to_slots(jnp.where(finite, total, jnp.nan)), taken)
