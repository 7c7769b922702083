"""The decoder's operations as one device of the mesh runs them: kernels, the pools and collectives."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike
from jaxtyping import Bool, Float, Int

from jax_engine.kernels.indices import checked_index
from jax_engine.kernels.interface import (
    Addends,
    Backend,
    Batch,
    ConvolutionActivation,
    Dispatch,
    HeadNorms,
    Normalization,
    Recurrence,
    RecurrenceWeights,
    StateBatch,
)
from jax_engine.kernels.xla.layers import fuse
from jax_engine.model.architecture import Architecture
from jax_engine.model.layers import Norm, Parameters
from jax_engine.model.operations import Heads, Hidden, Router, in_groups
from jax_engine.model.rope import Rope
from jax_engine.runner.cache_format import scaled, with_scaled_keys
from jax_engine.weights.kv_scales import KvScales
from jax_engine.weights.placement.mesh import AXIS, PlacedLinear

_FEW_ROWS = 64  # Up to here, a collective's latency costs more than its bytes.


def sum_over_devices(partial_sum: Float[Array, "rows width"]) -> Float[Array, "rows width"]:
    """Adds the devices' partial sums in the order of the devices, in float32.

    An all-reduce would not do, since its order of addition depends on a row's place in the step.
    """

    def add(partial_sums: Array) -> Array:
        return reduce(jnp.add, partial_sums.astype(jnp.float32)).astype(partial_sum.dtype)

    devices = lax.axis_size(AXIS)
    rows, width = partial_sum.shape
    if devices <= 2:  # Two numbers have the same sum in either order.
        return lax.psum(partial_sum, AXIS) if devices == 2 else partial_sum
    if rows <= _FEW_ROWS or rows % devices:
        return add(lax.all_gather(partial_sum, AXIS))
    # Each device sums its own part of the rows, which moves as many bytes as an all-reduce would.
    local_rows = lax.all_to_all(partial_sum.reshape(devices, -1, width), AXIS, 0, 0)
    return lax.all_gather(add(local_rows), AXIS, tiled=True)


class _AdaptedRows(NamedTuple):
    """The matrix of the slots' stack that each of a product's rows takes, as in `Addends`."""

    choices: Int[Array, " rows"]
    dispatch: Dispatch


def _dispatch_by_head(tokens: int, heads: int, live: Int[Array, ""]) -> Dispatch:
    """What `sort_by_expert` would give if every token chose each head in turn. That order is known without sorting."""
    places = jnp.arange(tokens * heads)
    head, token = jnp.divmod(places, jnp.maximum(live, 1))
    rows = jnp.where(places < live * heads, token * heads + head, places)
    return Dispatch(rows, jnp.full(heads, live))


@dataclass
class PagedOperations:
    """The decoder's operations on one back end's kernels. It lives for one trace, and collects the written pools."""

    backend: Backend
    architecture: Architecture
    batch: Batch
    live: Int[Array, ""]  # how many of the rows are not padding
    rotations: dict[Rope, Float[Array, "tokens 2 half"]]
    pools: list[Any]  # as in `Pools.layers`
    dtype: DTypeLike = jnp.float32  # of the hidden states
    window_batch: Batch | None = None  # with the window group's page table, if there is such a group
    states: StateBatch | None = None  # if there is a recurrent group
    kv_scales: Mapping[int, KvScales] = field(default_factory=dict)  # as in `CacheFormat`
    adapter_slots: Int[Array, " tokens"] | None = None  # each token's, from 1, or 0 if it has no adapter
    slot_count: int = 0
    horizons: Int[Array, " tokens"] | None = None  # for the layers in which a crop's tokens see each other

    def of_tokens(self, tokens: Int[Array, " tokens"], starts: Int[Array, " sequences+1"]) -> "PagedOperations":
        """For layers that write no pool, to run on only these tokens, which are the last few of each sequence."""
        narrowed = {"positions": self.batch.positions[tokens], "starts": starts}
        return replace(
            self,
            batch=self.batch._replace(**narrowed),
            window_batch=self.window_batch and self.window_batch._replace(**narrowed),
            live=starts[-1],
            rotations={rope: rotation[tokens] for rope, rotation in self.rotations.items()},
            adapter_slots=None if self.adapter_slots is None else self.adapter_slots[tokens],
            horizons=None if self.horizons is None else self.horizons[tokens],
        )

    def positions(self, length: int) -> Int[Array, " tokens"]:
        return self.batch.positions

    def embed(self, ids: Int[Array, " tokens"], module: PlacedLinear) -> Hidden:
        (table,) = module.packs
        if module.split == "none":
            return self.backend.embed(ids, table).astype(self.dtype)
        (shard_rows,) = table.outputs
        local, is_local = checked_index(ids - lax.axis_index(AXIS) * shard_rows, shard_rows)
        rows = jnp.where(is_local[:, None], self.backend.embed(local, table), 0).astype(self.dtype)
        # Only one device has each row and the others add zeros, so the order of this sum does not matter.
        return lax.psum(rows, AXIS) if lax.axis_size(AXIS) > 1 else rows

    def linear(self, inputs: Hidden, module: PlacedLinear) -> tuple[Hidden, ...]:
        outputs = self._apply(module, inputs, self.live, self._adapted_tokens if module.slots else None)
        return tuple(map(sum_over_devices, outputs)) if module.split == "inputs" else outputs

    def linear_by_head(self, inputs: Heads, module: PlacedLinear) -> Heads:
        tokens, heads, size = inputs.shape
        dispatch = _dispatch_by_head(tokens, heads, self.live)
        outputs = self.backend.grouped_linear(inputs.reshape(-1, size), module.packs[0], dispatch)
        return outputs.reshape(tokens, heads, -1)

    def experts(self, inputs: Hidden, logits: Hidden, router: Router, up: PlacedLinear, down: PlacedLinear) -> Hidden:
        local_count = up.experts // lax.axis_size(AXIS) if up.split == "experts" else up.experts
        first = lax.axis_index(AXIS) * local_count if local_count < up.experts else 0
        choices, weights, dispatch, served = self.backend.route_and_sort(
            logits, router.per_token, router.renormalized, first, local_count, self.live, router.sigmoid
        )
        weights = router.scaled(weights, choices)
        adapted = self._adapted_rows(choices - first, served, local_count) if up.slots else None
        (inner,) = self._apply(up, inputs, dispatch, adapted)
        outputs = self._apply(down, inner, dispatch, adapted)[0].reshape(*choices.shape, -1)
        if local_count < up.experts:
            # Another device's expert adds zero here. An id that no device has stays unserved, which fails its token.
            _, exists = checked_index(choices, up.experts)
            _, is_local = checked_index(choices - first, local_count)
            elsewhere = exists & ~is_local
            outputs = jnp.where(elsewhere[..., None], 0, outputs)
            served = served | elsewhere
        return sum_over_devices(self.backend.combine(outputs, weights, served, self.live))

    def norm(self, hidden: Hidden, update: Hidden | None, module: Norm) -> tuple[Hidden, Hidden]:
        return self.backend.norm(hidden, update, *module.operands(), self.live)

    def weightless_norm(self, inputs: Hidden, epsilon: float) -> Hidden:
        gains = jnp.ones(inputs.shape[-1], jnp.float32)
        return self.backend.norm(inputs, None, gains, None, Normalization(epsilon), self.live)[0]

    def norm_and_linear(
        self, hidden: Hidden, update: Hidden | None, norm: Norm, module: PlacedLinear
    ) -> tuple[tuple[Hidden, ...], Hidden]:
        """The module is never split by its inputs, since every device has the whole norm."""
        if len(module.packs) == 1 and not module.slots:
            return self.backend.norm_and_linear(hidden, update, *norm.operands(), module.packs[0], self.live)
        normed, total = self.norm(hidden, update, norm)
        return self.linear(normed, module), total

    def gated_norm(
        self, inputs: Hidden, gates: Hidden, gains: Float[Array, " _width"], size: int, epsilon: float, gate_first: bool
    ) -> Hidden:
        width = inputs.shape[1]
        cuts_groups = width % size > 0
        if cuts_groups:  # Every device then norms all the features, and keeps its own.
            inputs, gates = (lax.all_gather(part, AXIS, axis=1, tiled=True) for part in (inputs, gates))
            gains = lax.all_gather(gains, AXIS, tiled=True) if len(gains) == width else gains
        normed = self.backend.gated_norm(*in_groups(inputs, gates, gains, size), epsilon, gate_first, self.live)
        normed = normed.reshape(inputs.shape)
        return lax.dynamic_slice_in_dim(normed, lax.axis_index(AXIS) * width, width, axis=1) if cuts_groups else normed

    def attend(
        self,
        queries: Heads,
        keys: Heads | None,
        values: Heads | None,
        norms: HeadNorms | None,
        *,
        sinks: Float[Array, " heads"] | None,
        rope: Rope,
        scale: float,
        window: int | None,
        layer: int,
    ) -> Heads:
        batch = self.window_batch if window and self.window_batch else self.batch
        if (images := self.architecture.images) and (window or images.two_way_layers == "all"):
            batch = batch._replace(horizons=self.horizons)
        window = window or self.architecture.max_length
        kv_scales = self.kv_scales.get(layer, KvScales())
        norms, queries, keys = with_scaled_keys(norms, queries, keys, kv_scales.keys)
        values = None if values is None else scaled(values, 1 / kv_scales.values)
        attended, self.pools[layer] = self.backend.norm_and_attend(
            norms, queries, keys, values, self._rotation(rope), self.pools[layer], batch, scale, window, sinks
        )
        return scaled(attended, kv_scales.values)

    def attend_bidirectional(self, queries: Heads, keys: Heads, values: Heads, *, scale: float) -> Heads:
        return self.backend.attend_bidirectional(queries, keys, values, self.batch.starts, scale)

    def attend_latent(self, queries: Heads, keys: Hidden, *, rope: Rope, scale: float, layer: int) -> Heads:
        key_scale = self.kv_scales.get(layer, KvScales()).keys  # The values are a part of the keys.
        queries = scaled(queries, key_scale)
        keys = scaled(keys, 1 / key_scale)
        attended, self.pools[layer] = self.backend.attend_latent(
            queries, keys, self._rotation(rope), self.pools[layer], self.batch, scale
        )
        return scaled(attended, key_scale)

    def convolve(
        self, inputs: tuple[Hidden, ...], module: Parameters, activation: ConvolutionActivation, layer: int
    ) -> tuple[Hidden, ...]:
        assert self.states
        pools = self.pools[layer]
        biases = module.matrices().biases
        outputs, pool = self.backend.convolve(
            inputs, module.arrays(), biases, activation, pools.convolution, self.states
        )
        self.pools[layer] = pools._replace(convolution=pool)
        return outputs

    def recur(
        self,
        queries: Heads,
        keys: Heads,
        values: Heads,
        steps: Hidden,
        strengths: Hidden | None,
        weights: RecurrenceWeights,
        kind: Recurrence,
        layer: int,
    ) -> Heads:
        assert self.states
        pools = self.pools[layer]
        outputs, pool = self.backend.recur(
            queries, keys, values, steps, strengths, weights, kind, pools.recurrence, self.states
        )
        self.pools[layer] = pools._replace(recurrence=pool)
        return outputs

    def _apply(
        self, module: PlacedLinear, inputs: Hidden, rows: Dispatch | Int[Array, ""], adapted: _AdaptedRows | None
    ) -> tuple[Array, ...]:
        """Multiplies by each of the module's packs, and fuses. `rows` sorts them by expert, or counts the live ones."""
        whole = inputs
        # A quantised matrix whose columns were reordered needs the other devices' inputs too.
        if module.packs[0].inputs > inputs.shape[1]:
            whole = lax.all_gather(inputs, AXIS, axis=1, tiled=True)
            whole = jnp.pad(whole, [(0, 0), (0, module.packs[0].inputs - whole.shape[1])])
        products: tuple[Array, ...] = ()
        if module.slots and adapted:
            narrow = self.backend.grouped_linear(inputs, module.slots.a, adapted.dispatch)
            firsts = accumulate((len(packed.outputs) for packed in module.packs), initial=0)
            for packed, (first, end) in zip(module.packs, pairwise(firsts), strict=True):
                addends = Addends(narrow, first, module.slots.b[first:end], *adapted)
                products += self.backend.adapted_linear(whole, packed, rows, addends)
        elif isinstance(rows, Dispatch):
            products = tuple(self.backend.grouped_linear(whole, packed, rows) for packed in module.packs)
        else:
            products = tuple(part for packed in module.packs for part in self.backend.linear(whole, packed, rows))
        if len(module.packs) == 1:
            return products
        fused = fuse([product.astype(jnp.float32) for product in products], module.fusion)
        return tuple(output.astype(inputs.dtype) for output in fused)

    @cached_property
    def _adapted_tokens(self) -> _AdaptedRows:
        """For the modules that have no experts, which all share one sorting."""
        shape = (len(self.batch.positions), 1)
        return self._adapted_rows(jnp.zeros(shape, jnp.int32), jnp.ones(shape, bool), 1)

    def _adapted_rows(
        self, experts: Int[Array, "tokens top"], served: Bool[Array, "tokens top"], expert_count: int
    ) -> _AdaptedRows:
        """A row that has no adapter, or whose expert is not here, takes the index after the stack, and is left out."""
        assert self.adapter_slots is not None
        slots = self.adapter_slots[:, None]
        stacked = expert_count * self.slot_count
        matrices = jnp.where(served & (slots > 0), experts * self.slot_count + slots - 1, stacked)
        dispatch, _ = self.backend.sort_by_expert(matrices, stacked, self.live)
        return _AdaptedRows(matrices.ravel(), dispatch)

    def _rotation(self, rope: Rope) -> Float[Array, "tokens 2 half"]:
        return self.rotations[rope] if rope.size else jnp.zeros((len(self.batch.positions), 2, 0), jnp.float32)


def unembed(
    table: PlacedLinear, hidden: Float[Array, "tile width"], live: Int[Array, ""], *, backend: Backend, vocabulary: int
) -> Float[Array, "tile vocabulary"]:
    (logits,) = backend.linear(hidden, table.packs[0], live)
    return lax.all_gather(logits, AXIS, axis=1, tiled=True)[:, :vocabulary] if lax.axis_size(AXIS) > 1 else logits
