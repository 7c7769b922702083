"""The two compiled functions, as each device sees them: the forward, and the head with the sampler."""

from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from jax_engine.core.plan import ROW
from jax_engine.kernels.indices import checked_index
from jax_engine.kernels.interface import Backend, Batch, LogitEdits, Samples, SamplingOptions
from jax_engine.model.decoder import Decoder
from jax_engine.model.layers import Norm
from jax_engine.model.operations import Heads, Hidden
from jax_engine.model.sharding import AXIS, PlacedLinear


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


def _sum_over_devices(partial: Array) -> Array:
    return lax.psum(partial, AXIS) if lax.axis_size(AXIS) > 1 else partial


@dataclass
class PagedOperations:
    """The decoder's operations on one back end's kernels. It lives for one trace, and collects the written pools."""

    backend: Backend
    batch: Batch
    live: Int[Array, ""]
    rotation: Float[Array, "tokens 2 half"]
    scale: float
    pools: list[Array]

    def embed(self, tokens: Int[Array, " tokens"], module: PlacedLinear) -> Hidden:
        (share,) = module.packed.outputs
        local, mine = checked_index(tokens - lax.axis_index(AXIS) * share, share)
        return _sum_over_devices(jnp.where(mine[:, None], self.backend.embed(local, module.packed), 0))

    def linear(self, inputs: Hidden, module: PlacedLinear) -> tuple[Hidden, ...]:
        outputs = self.backend.linear(inputs, module.packed, self.live)
        return tuple(map(_sum_over_devices, outputs)) if module.split == "inputs" else outputs

    def norm(self, hidden: Hidden, update: Hidden | None, module: Norm) -> tuple[Hidden, Hidden]:
        return self.backend.norm(hidden, update, module.weight, module.epsilon, self.live)

    def attend(self, queries: Heads, keys: Heads, values: Heads, layer: int) -> Heads:
        pool = self.pools[layer]
        attended, self.pools[layer] = self.backend.attend(
            queries, keys, values, self.rotation, pool, self.batch, self.scale
        )
        return attended


def forward(
    model: Decoder,
    rotations: Float[Array, "length 2 half"],
    pools: list[Array],
    carry: Int[Array, " slots"],
    inputs: ForwardInputs,
    *,
    backend: Backend,
    tile: int,
) -> tuple[list[Array], list[Float[Array, "tile width"]], Bool[Array, " tokens"]]:
    """Returns the pools, the hidden states that need logits in tiles, and whether each token's state is finite."""
    batch = inputs.batch
    tokens = jnp.where(inputs.carry_slots > 0, carry[inputs.carry_slots], inputs.tokens)
    scale = model.architecture.attention_scale
    ops = PagedOperations(backend, batch, batch.starts[-1], rotations[batch.positions], scale, list(pools))
    hidden = model.hidden_states(tokens, ops)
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
    (logits,) = backend.linear(hidden, unembedding.packed, inputs.live)
    if lax.axis_size(AXIS) > 1:
        logits = lax.all_gather(logits, AXIS, axis=1, tiled=True)[:, :vocabulary]
    columns = zip(ROW.names or (), inputs.options.T, strict=True)
    options = SamplingOptions(**{name: lax.bitcast_convert_type(column, ROW[name]) for name, column in columns})
    samples = backend.sample(logits, options, inputs.edits, inputs.live, top_count, processed_logprobs)
    return samples, carry.at[inputs.carry_slots].set(samples.tokens)
