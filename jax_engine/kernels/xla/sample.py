"""The sampler: mask, bias, penalties, temperature, min-p, top-k, top-p, then an argmax over noisy logits."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from jax_engine.kernels.interface import LogitEdits, Samples, SamplingOptions
from jax_engine.kernels.noise import gumbel, noise_bits

Logits = Float[Array, "rows vocabulary"]


def _scatter_sum(ids: Int[Array, "rows width"], values: Array, keep: Bool[Array, "rows width"], like: Logits) -> Logits:
    return jnp.zeros_like(like).at[jnp.arange(len(like))[:, None], ids].add(jnp.where(keep, values, 0))


def _penalise(logits: Logits, options: SamplingOptions, edits: LogitEdits) -> Logits:
    history = edits.history[edits.history_pages].reshape(len(logits), -1)
    places = jnp.arange(history.shape[1])
    known = places < options.history_length[:, None]
    history = jnp.where(known, history, 0)
    seen = _scatter_sum(history, jnp.ones(()), known, logits) > 0
    counts = _scatter_sum(history, jnp.ones(()), known & (places >= options.prompt_length[:, None]), logits)
    repetition = options.repetition_penalty[:, None]
    logits = jnp.where(seen, jnp.where(logits > 0, logits / repetition, logits * repetition), logits)
    return logits - options.frequency_penalty[:, None] * counts - options.presence_penalty[:, None] * (counts > 0)


def _edit(logits: Logits, options: SamplingOptions, edits: LogitEdits) -> Logits:
    bits = (edits.allowed[:, :, None] >> jnp.arange(32, dtype=jnp.uint32)) & 1
    logits = jnp.where(bits.reshape(len(logits), -1)[:, : logits.shape[1]], logits, -jnp.inf)
    biased = jnp.arange(edits.bias_ids.shape[1]) < options.bias_count[:, None]
    logits += _scatter_sum(edits.bias_ids, edits.bias_values, biased, logits)
    return lax.cond(options.history_length.any(), lambda: _penalise(logits, options, edits), lambda: logits)


def _keep_top(logits: Logits, weights: Array, target: Float[Array, " rows"], wanted: Bool[Array, " rows"]) -> Logits:
    """Keeps the fewest best tokens whose weights add up to `target`, and any that tie with the last of them.

    With weights of 1 that is top-k, and with probabilities it is top-p. The logits are at most zero, so the threshold
    is found by bisecting the bits of their magnitude, which needs no sort.
    """

    def halve(_: Array, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bounds
        middle = low + (high - low) // 2
        floor = -lax.bitcast_convert_type(middle, jnp.float32)
        enough = jnp.where(logits >= floor[:, None], weights, 0).sum(-1) >= target
        return jnp.where(enough, low, jnp.minimum(middle + 1, high)), jnp.where(enough, middle, high)

    infinity = lax.bitcast_convert_type(jnp.full(len(logits), jnp.inf), jnp.int32)
    _, high = lax.fori_loop(0, jnp.where(wanted.any(), 31, 0), halve, (jnp.zeros_like(infinity), infinity))
    floor = jnp.where(wanted, -lax.bitcast_convert_type(high, jnp.float32), -jnp.inf)
    return jnp.where(logits >= floor[:, None], logits, -jnp.inf)


def _draw(logits: Logits, options: SamplingOptions) -> tuple[Int[Array, " rows"], Logits]:
    """Returns the tokens, and the logits after the temperature and the filters."""
    greedy = options.temperature[:, None] == 0
    scaled = (logits - logits.max(-1, keepdims=True)) / jnp.where(greedy, 1, options.temperature[:, None])
    scaled = jnp.where(scaled >= jnp.log(options.min_p)[:, None], scaled, -jnp.inf)
    scaled = _keep_top(scaled, jnp.ones(()), options.top_k.astype(jnp.float32), options.top_k > 0)
    weights = jnp.exp(scaled)
    scaled = _keep_top(scaled, weights, options.top_p * weights.sum(-1), options.top_p < 1)
    noisy = jnp.where(greedy, logits, scaled + gumbel(noise_bits(options, logits.shape[1])))
    return noisy.argmax(-1), jnp.where(greedy, logits, scaled)


def _logprobs(logits: Logits, tokens: Int[Array, " rows"], top_count: int) -> tuple[Array, Array, Array, Array]:
    """Returns the chosen tokens' logprobs and ranks, and the top ids with their logprobs."""
    logprobs = jax.nn.log_softmax(logits)
    chosen = jnp.take_along_axis(logits, tokens[:, None], axis=1)
    ahead = jnp.where(jnp.arange(logits.shape[1]) < tokens[:, None], logits >= chosen, logits > chosen)
    top_ids = lax.top_k(logits, top_count)[1]
    chosen_logprobs = jnp.take_along_axis(logprobs, tokens[:, None], axis=1)[:, 0]
    return chosen_logprobs, 1 + ahead.sum(-1, dtype=jnp.int32), top_ids, jnp.take_along_axis(logprobs, top_ids, axis=1)


def sample(
    raw: Logits, options: SamplingOptions, edits: LogitEdits, top_count: int, processed_logprobs: bool
) -> Samples:
    is_given = options.is_given > 0
    edited = _edit(raw, options, edits)
    valid = jnp.isfinite(raw).all(-1) & (is_given | jnp.isfinite(edited.max(-1)))
    # The conditions only skip work that no row needs. Each row's result is the same on either branch.
    tokens, processed = lax.cond(
        options.temperature.any(), lambda: _draw(edited, options), lambda: (edited.argmax(-1), edited)
    )
    tokens = jnp.where(is_given, options.given_token, tokens)
    reported = jnp.where(is_given[:, None], raw, processed) if processed_logprobs else raw

    def report() -> tuple[Array, Array, Array, Array]:
        return _logprobs(reported, tokens, top_count)

    def skip() -> tuple[Array, Array, Array, Array]:
        return jax.tree.map(jnp.zeros_like, jax.eval_shape(report))

    return Samples(tokens, valid, *lax.cond(options.wants_logprobs.any(), report, skip))
