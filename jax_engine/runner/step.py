"""The two compiled functions, as each device sees them: the forward, and the head with the sampler."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from jax_engine.core.plan import ROW
from jax_engine.kernels.interface import Backend, Batch, LogitEdits, Samples, SamplingOptions
from jax_engine.model.decoder import Decoder
from jax_engine.model.sharding import PlacedLinear
from jax_engine.runner.paged import PagedOperations, unembed


class ForwardInputs(NamedTuple):
    tokens: Int[Array, " tokens"]
    carry_slots: Int[Array, " tokens"]
    logit_tokens: Int[Array, " tokens"]
    batch: Batch


class HeadInputs(NamedTuple):
    options: Int[Array, "rows fields"]  # the bits of plan.ROW
    carry_slots: Int[Array, " rows"]
    edits: LogitEdits
    live: Int[Array, ""]


def forward(
    model: Decoder,
    rope_tables: list[Float[Array, "length 2 half"]],
    pools: list[Array],
    carry: Int[Array, " slots"],
    inputs: ForwardInputs,
    *,
    backend: Backend,
    tile: int,
) -> tuple[list[Array], list[Float[Array, "tile width"]], Bool[Array, " tokens"]]:
    """Returns the pools, the hidden states that need logits in tiles, and whether each token's state is finite."""
    spec, batch = model.architecture, inputs.batch
    tokens = jnp.where(inputs.carry_slots > 0, carry[inputs.carry_slots], inputs.tokens)
    rotations = {rope: table[batch.positions] for rope, table in zip(spec.ropes, rope_tables, strict=True)}
    ops = PagedOperations(backend, spec, batch, batch.starts[-1], rotations, list(pools))
    hidden = model.hidden_states(tokens, batch.positions, ops)
    return ops.pools, [hidden[rows] for rows in inputs.logit_tokens.reshape(-1, tile)], jnp.isfinite(hidden).all(-1)


def head(
    unembedding: PlacedLinear,
    hidden: Float[Array, "tile width"],
    carry: Int[Array, " slots"],
    inputs: HeadInputs,
    *,
    backend: Backend,
    vocabulary: int,
    top_count: int,
    processed_logprobs: bool,
) -> tuple[Samples, Int[Array, " slots"]]:
    """Returns the samples, and the carry with each token in its slot for the next step to read."""
    logits = unembed(unembedding, hidden, inputs.live, backend=backend, vocabulary=vocabulary)
    columns = zip(ROW.names or (), inputs.options.T, strict=True)
    options = SamplingOptions(**{name: lax.bitcast_convert_type(column, ROW[name]) for name, column in columns})
    samples = backend.sample(logits, options, inputs.edits, inputs.live, top_count, processed_logprobs)
    return samples, carry.at[inputs.carry_slots].set(samples.tokens)
