"""Softmax top-k with a warp for each token. A choice is two integer maxima, which take a warp one instruction each."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Int

from jax_engine.kernels.gpu.launch import LANES, Ref
from jax_engine.kernels.gpu.registers import WARP_LANES, WARPS, indices, load
from jax_engine.kernels.gpu.warps import broadcast_per_warp, row_layout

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


def choose(logits_ref: Ref, top: int, renormalized: bool) -> TopK:
    """Whatever the logits' bits, a token's choices are different experts, since a taken one falls below all others."""
    _, experts = logits_ref.shape
    layout = row_layout(experts)
    slots = _slots_for(experts, top)
    logits = load(logits_ref, layout).astype(jnp.float32)
    keys = _reorder(lax.bitcast_convert_type(logits, jnp.int32))
    finite = jnp.abs(keys).max(1) < _INFINITY_BITS
    peak = lax.bitcast_convert_type(_reorder(keys.max(1)), jnp.float32)

    # Only a maximum is one instruction, so the lowest id of a tie is found as the highest negated id.
    negated_ids = -indices((WARPS, experts), 1, layout)
    slot = indices((WARPS, slots), 1, layout)
    choices = best_keys = plgpu.layout_cast(jnp.zeros((WARPS, slots), jnp.int32), layout)
    for place in range(top):
        best = keys.max(1)
        winner = jnp.where(keys == broadcast_per_warp(best, experts, layout), negated_ids, _LOWEST).max(1)
        # With the constant first, Mosaic would take the keys for unsigned from here on.
        keys = jnp.where(negated_ids != broadcast_per_warp(winner, experts, layout), keys, _LOWEST)
        choices = jnp.where(slot == place, broadcast_per_warp(winner, slots, layout), choices)
        best_keys = jnp.where(slot == place, broadcast_per_warp(best, slots, layout), best_keys)

    best_logits = lax.bitcast_convert_type(_reorder(best_keys), jnp.float32)
    weights = jnp.where(slot < top, jnp.exp(best_logits - broadcast_per_warp(peak, slots, layout)), 0)
    total = (weights if renormalized else jnp.exp(logits - broadcast_per_warp(peak, experts, layout))).sum(1)
    return TopK(
        -choices, weights / broadcast_per_warp(jnp.where(finite, total, jnp.nan), slots, layout), keys == _LOWEST
    )
