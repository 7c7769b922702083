"""The two compiled functions, as each device sees them: the forward, and the head with the sampler."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike
from jaxtyping import Float, Int, UInt32

from jax_engine.core.plan import ROW
from jax_engine.kernels.interface import Backend, Batch, LogitEdits, SamplingOptions, StateBatch
from jax_engine.model.architecture import Architecture
from jax_engine.model.decoder import Decoder, ImageTokens, LayerState
from jax_engine.runner.download import pack_result
from jax_engine.runner.paged import PagedOperations, unembed
from jax_engine.runner.upload import RowColumns, StepInputs, UploadLayout
from jax_engine.weights.kv_scales import KvScales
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
    finite: Int[Array, " sequences"]  # whether all its tokens are finite after the layers that write the cache


class HeadEdits(NamedTuple):
    """One tile's `PlanEdits`, padded to static shapes."""

    allowed: UInt32[Array, "rows words"]
    bias_ids: Int[Array, "rows biases"]
    bias_values: Float[Array, "rows biases"]


def _rotation(
    table: Float[Array, "length head_size"], inputs: StepInputs, architecture: Architecture
) -> Float[Array, "tokens 2 half"]:
    """Looks up the cosines and sines. With positions on a grid, each frequency follows one of the three axes."""
    count = len(inputs.tokens)
    if not len(inputs.grid_positions):
        return table[inputs.positions].reshape(count, 2, -1)
    assert architecture.images
    time, row, column = (table[positions].reshape(count, 2, -1) for positions in inputs.grid_positions.T)
    axes = jnp.array(architecture.images.rope_axes)
    return jnp.select([axes == 1, axes == 2], [row, column], time)


def _last_layers(
    model: Decoder, state: LayerState, ops: PagedOperations, inputs: StepInputs
) -> tuple[Float[Array, "tokens width"], Int[Array, " logit_rows"]]:
    """Runs the layers after `caching_depth` on the tokens that need logits, which in a prompt are few.

    Returns the head's input, and each logit row's index in it. Every sequence keeps its last token, since the kernels
    expect only padding sequences to be empty.
    """
    count = len(inputs.tokens)
    is_last = (jnp.arange(count) + 1 == inputs.starts[1:, None]).any(0)
    is_kept = is_last.astype(jnp.int32).at[inputs.logit_tokens].max(RowColumns.of(inputs.rows).is_live)
    kept_before = jnp.cumulative_sum(is_kept, include_initial=True)
    (kept,) = jnp.nonzero(is_kept, size=count, fill_value=0)
    ops = ops.of_tokens(kept, kept_before[inputs.starts])
    layers = range(model.architecture.caching_depth, len(model.layers))
    state = model.run_layers(jax.tree.map(lambda array: array[kept], state), layers, ops)
    return model.head_input(state, ops), kept_before[inputs.logit_tokens]


def forward(
    model: Decoder,
    rope_tables: list[Float[Array, "length head_size"]],
    pools: Pools,
    carry: Int[Array, " slots"],
    uploads: list[Int[Array, " _length"]],
    features: Float[Array, "tokens width"] | None,
    *,
    layout: UploadLayout,
    backend: Backend,
    dtype: DTypeLike,
    kv_scales: Mapping[int, KvScales],
    tile: int,
) -> tuple[Pools, list[HeadRows], Sequences]:
    """Returns the pools, and what the head needs: the logit rows in tiles, and their sequences."""
    architecture = model.architecture
    inputs = layout.read(uploads)
    batch = Batch(inputs.positions, inputs.starts, layout.page_table(inputs))
    tokens = jnp.where(inputs.carry_slots > 0, carry[inputs.carry_slots], inputs.tokens)
    rotations = {
        rope: _rotation(table, inputs, architecture)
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
        kv_scales=kv_scales,
        adapter_slots=inputs.adapter_slots if layout.adapter_slots else None,
        slot_count=layout.adapter_slots,
        horizons=inputs.horizons if len(inputs.horizons) else None,
    )
    depth = architecture.caching_depth
    token_types = inputs.token_types if layout.has_token_types else None
    images = None if features is None else ImageTokens(inputs.is_image > 0, features)
    state = model.embed(tokens, batch.positions, ops, token_types, images)
    state = model.run_layers(state, range(depth), ops)
    if depth == len(architecture.layers):
        hidden = model.head_input(state, ops)
        logit_tokens = inputs.logit_tokens
        is_finite = jnp.isfinite(hidden).all(-1)
    else:  # The cache depends on no later layer, and a fault in one reaches the logits, which the sampler flags.
        hidden, logit_tokens = _last_layers(model, state, ops, inputs)
        is_finite = jnp.isfinite(state.hidden if state.update is None else state.hidden + state.update).all(-1)
    page_size = pools.tokens.shape[1]
    token_pool = pools.tokens.at[inputs.written_pages, batch.positions % page_size].set(tokens)
    indices = jnp.arange(len(tokens))
    in_sequence = (indices >= batch.starts[:-1, None]) & (indices < batch.starts[1:, None])  # [sequences, tokens]
    finite = (is_finite | ~in_sequence).all(-1).astype(jnp.int32)
    slices = [slice(first, first + tile) for first in range(0, layout.logit_rows, tile)]
    tiles = [HeadRows(hidden[logit_tokens[rows]], inputs.rows[rows]) for rows in slices]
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
