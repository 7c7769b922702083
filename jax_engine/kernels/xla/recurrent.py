"""The recurrence of gated DeltaNet and Mamba-2, a token at a time in float32.

`recur_token` and `recur_sequence` are differentiable, so the dense model uses them too. The pool is
[slots, heads, key_size, value_size].
"""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from jax_engine.kernels.indices import checked_index
from jax_engine.kernels.interface import Recurrence, RecurrenceWeights, StateBatch

_CHECKPOINT_TOKENS = 32  # A gradient keeps one state for this many tokens, and computes the others again.


def read_states(pool: Array, slots: Int[Array, "*sequences"]) -> Array:
    """The states in `slots`. The null slot gives zeros, and a slot that is out of range gives NaN."""
    safe, in_range = checked_index(slots, len(pool))
    state_axes = (..., *[None] * (pool.ndim - 1))
    substitute = jnp.where(in_range, 0.0, jnp.nan)
    return jnp.where((safe > 0)[state_axes], pool[safe], substitute[state_axes])


def _unit(heads: Float[Array, "*heads size"]) -> Float[Array, "*heads size"]:
    return heads * lax.rsqrt(jnp.sum(heads * heads, -1, keepdims=True) + 1e-6)


def recur_token(
    state: Float[Array, "*batch heads key_size value_size"],
    query: Float[Array, "*batch key_heads key_size"],
    key: Float[Array, "*batch key_heads key_size"],
    value: Float[Array, "*batch heads value_size"],
    step: Float[Array, "*batch heads"],
    strength: Float[Array, "*batch heads"] | None,
    weights: RecurrenceWeights,
    kind: Recurrence,
) -> tuple[Float[Array, "*batch heads key_size value_size"], Float[Array, "*batch heads value_size"]]:
    """Returns the state after one token, and the token's output. `Backend.recur` gives the formulas."""
    kind.check(strength, weights)
    query, key, value, step = (part.astype(jnp.float32) for part in (query, key, value, step))
    if kind.rule == "delta":
        query = _unit(query) * query.shape[-1] ** -0.5
        key = _unit(key)
    group = value.shape[-2] // key.shape[-2]
    query, key = (jnp.repeat(part, group, axis=-2)[..., None] for part in (query, key))
    interval = jax.nn.softplus(step + weights.step_bias)
    state = state * jnp.exp(-jnp.exp(weights.log_decay) * interval)[..., None, None]
    # These are sums and not matmuls, since an accelerator's matmul would round the state.
    if strength is None:
        update = interval[..., None] * value
    else:
        update = jax.nn.sigmoid(strength.astype(jnp.float32))[..., None] * (value - (state * key).sum(-2))
    state = state + key * update[..., None, :]
    output = (state * query).sum(-2)
    return state, output if weights.skip is None else output + weights.skip[:, None] * value


def recur_sequence(
    queries: Float[Array, "*batch tokens key_heads key_size"],
    keys: Float[Array, "*batch tokens key_heads key_size"],
    values: Float[Array, "*batch tokens heads value_size"],
    steps: Float[Array, "*batch tokens heads"],
    strengths: Float[Array, "*batch tokens heads"] | None,
    weights: RecurrenceWeights,
    kind: Recurrence,
) -> Float[Array, "*batch tokens heads value_size"]:
    """The outputs of whole sequences, which start from a state of zeros."""
    *batch, tokens, heads, value_size = values.shape
    length = min(tokens, _CHECKPOINT_TOKENS)

    def in_segments(array: Array) -> Array:
        by_token = jnp.moveaxis(array, len(batch), 0)
        padded = jnp.pad(by_token, [(0, -tokens % length)] + [(0, 0)] * (array.ndim - 1))
        return padded.reshape(-1, length, *padded.shape[1:])

    def add_token(state: Array, token: tuple[Array, Array, Array, Array, Array | None]) -> tuple[Array, Array]:
        return recur_token(state, *token, weights, kind)

    add_segment = jax.checkpoint(lambda state, segment: lax.scan(add_token, state, segment))
    zeros = jnp.zeros_like(values, jnp.float32, shape=(*batch, heads, keys.shape[-1], value_size))
    _, outputs = lax.scan(add_segment, zeros, jax.tree.map(in_segments, (queries, keys, values, steps, strengths)))
    return jnp.moveaxis(outputs.reshape(-1, *outputs.shape[2:])[:tokens], 0, len(batch)).astype(values.dtype)


def recur(
    queries: Float[Array, "tokens key_heads key_size"],
    keys: Float[Array, "tokens key_heads key_size"],
    values: Float[Array, "tokens heads value_size"],
    steps: Float[Array, "tokens heads"],
    strengths: Float[Array, "tokens heads"] | None,
    weights: RecurrenceWeights,
    kind: Recurrence,
    pool: Float[Array, "slots heads key_size value_size"],
    batch: StateBatch,
) -> tuple[Float[Array, "tokens heads value_size"], Float[Array, "slots heads key_size value_size"]]:
    """`Backend.recur`, as loops with dynamic bounds, so that its cost follows the live tokens."""
    inputs = (queries, keys, values, steps, strengths)
    writes, writes_in_range = checked_index(batch.writes, len(pool))

    def add_token(token: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        state, outputs, pool = carry
        query, key, value, step, strength = jax.tree.map(lambda array: array[token], inputs)
        state, output = recur_token(state, query, key, value, step, strength, weights, kind)
        outputs = outputs.at[token].set(jnp.where(writes_in_range[token], output, jnp.nan).astype(outputs.dtype))
        # This loop runs once or not at all. XLA would copy the pool for a conditional.
        slot = writes[token]
        pool = lax.fori_loop(0, jnp.minimum(slot, 1), lambda _, pool: pool.at[slot].set(state), pool)
        return state, outputs, pool

    def add_sequence(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        first, outputs, pool = carry
        sequence = jnp.argmax(batch.starts[1:] > first)
        end = batch.starts[1:][sequence]
        state = read_states(pool, batch.reads[sequence])
        _, outputs, pool = lax.fori_loop(first, end, add_token, (state, outputs, pool))
        return end, outputs, pool

    start = (jnp.int32(0), jnp.zeros_like(values), pool)
    _, outputs, pool = lax.while_loop(lambda carry: carry[0] < batch.starts[-1], add_sequence, start)
    return outputs, pool
