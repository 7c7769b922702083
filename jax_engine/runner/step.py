"""The two compiled functions, as each device sees them: the forward, and the head with the sampler."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike
from jaxtyping import Float, Int, UInt32

from jax_engine.core.plan import ROW
from jax_engine.kernels.interface import Backend, Batch, LogitEdits, SamplingOptions, StateBatch
from jax_engine.model.decoder import Decoder
from jax_engine.runner.download import pack_result
from jax_engine.runner.paged import PagedOperations, unembed
from jax_engine.runner.upload import RowColumns, UploadLayout
from jax_engine.weights.placement.mesh import PlacedLinear


class Pools(NamedTuple):
    """The arrays that hold something for each page or state slot."""

    layers: list[Any]  # for each layer, the pytree of its mixer's `pool_shapes`, or None
    tokens: Int[Array, "pages page_size"]  # the token ids, which the penalties read


class HeadRows(NamedTuple):
    """One tile of logit rows, which the forward passes to the head."""

    hidden: Float[Array, "rows width"]
    rows: Int[Array, "rows fields"]  # as in `RowColumns`


class Sequences(NamedTuple):
    """What the forward tells the head about each sequence."""

    page_table: Int[Array, "sequences pages"]
    finite: Int[Array, " sequences"]  # whether the final hidden states of all its tokens are finite


class HeadEdits(NamedTuple):
    """One tile's `PlanEdits`, padded to static shapes."""

    allowed: UInt32[Array, "rows words"]
    bias_ids: Int[Array, "rows biases"]
    bias_values: Float[Array, "rows biases"]


def forward(
    model: Decoder,
    rope_tables: list[Float[Array, "length head_size"]],
    pools: Pools,
    carry: Int[Array, " slots"],
    uploads: list[Int[Array, " _length"]],
    *,
    layout: UploadLayout,
    backend: Backend,
    dtype: DTypeLike,
    tile: int,
) -> tuple[Pools, list[HeadRows], Sequences]:
    """Returns the pools, and what the head needs: the logit rows in tiles, and their sequences."""
    architecture = model.architecture
    inputs = layout.read(uploads)
    batch = Batch(inputs.positions, inputs.starts, layout.page_table(inputs))
    tokens = jnp.where(inputs.carry_slots > 0, carry[inputs.carry_slots], inputs.tokens)
    rotations = {
        rope: table[batch.positions].reshape(len(tokens), 2, -1)
        for rope, table in zip(architecture.ropes, rope_tables, strict=True)
    }
    ops = PagedOperations(
        backend,
        architecture,
        batch,
        batch.starts[-1],
        rotations,
        list(pools.layers),
        backend.activation_dtype(dtype),
        window_batch=batch._replace(page_table=layout.window_table(inputs)) if layout.has_window else None,
        states=StateBatch(inputs.starts, inputs.state_reads, inputs.state_writes) if layout.has_states else None,
    )
    hidden = model.hidden_states(tokens, batch.positions, ops)
    page_size = pools.tokens.shape[1]
    token_pool = pools.tokens.at[inputs.written_pages, batch.positions % page_size].set(tokens)
    indices = jnp.arange(len(tokens))
    in_sequence = (indices >= batch.starts[:-1, None]) & (indices < batch.starts[1:, None])  # [sequences, tokens]
    finite = (jnp.isfinite(hidden).all(-1) | ~in_sequence).all(-1).astype(jnp.int32)
    slices = [slice(first, first + tile) for first in range(0, layout.logit_rows, tile)]
    tiles = [HeadRows(hidden[inputs.logit_tokens[rows]], inputs.rows[rows]) for rows in slices]
    return Pools(ops.pools, token_pool), tiles, Sequences(batch.page_table, finite)


def head(
    unembedding: PlacedLinear,
    history: Int[Array, "pages page_size"],
    carry: Int[Array, " slots"],
    tile: HeadRows,
    sequences: Sequences,
    edits: HeadEdits,
    *,
    backend: Backend,
    vocabulary: int,
    top_count: int,
    processed_logprobs: bool,
) -> tuple[Int[Array, " download"], Int[Array, " slots"]]:
    """Returns the packed result, and the carry with each token in its slot for the next step to read."""
    rows = RowColumns.of(tile.rows)
    live = rows.is_live.sum()
    columns = zip(ROW.names or (), rows.options.T, strict=True)
    options = SamplingOptions(**{name: lax.bitcast_convert_type(column, ROW[name]) for name, column in columns})
    logits = unembed(unembedding, tile.hidden, live, backend=backend, vocabulary=vocabulary)
    all_edits = LogitEdits(**edits._asdict(), history=history, history_pages=sequences.page_table[rows.sequence])
    samples = backend.sample(logits, options, all_edits, live, top_count, processed_logprobs)
    return pack_result(samples, sequences.finite, top_count), carry.at[rows.carry_slot].set(samples.tokens)
