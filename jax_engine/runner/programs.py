"""Compiles the step for each bucket from shapes alone, so it needs no weights, no pool and no real device."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike

from jax_engine.core.config import Limits
from jax_engine.kernels.interface import Backend
from jax_engine.model.architecture import Architecture
from jax_engine.model.decoder import Decoder
from jax_engine.model.placing import shapes_of
from jax_engine.model.sharding import AXIS, kv_heads_per_device
from jax_engine.runner import step
from jax_engine.runner.buckets import choose_buckets
from jax_engine.runner.inputs import no_edits
from jax_engine.runner.transfer import split_upload, upload_size


def pool_shapes(
    architecture: Architecture, dtype: DTypeLike, backend: Backend, devices: int, pages: int, page_size: int
) -> step.Pools:
    """What one device holds for this many pages."""
    heads = kv_heads_per_device(architecture, devices)
    layer: Any = backend.pool_shape(pages, heads, page_size, architecture.head_size, dtype)
    tokens: Any = jax.ShapeDtypeStruct((pages, page_size), jnp.int32)
    return step.Pools([layer] * len(architecture.layers), tokens)


class Programs:
    """Only executables compiled ahead of time are called, so an odd input is an error and never a compilation."""

    def __init__(
        self, model: Decoder, dtype: DTypeLike, backend: Backend, mesh: Mesh, limits: Limits, processed_logprobs: bool
    ) -> None:
        """`model` is a placed decoder, or its shapes and shardings."""
        self.architecture = spec = model.architecture
        self.backend, self.mesh, self.limits = backend, mesh, limits
        self.buckets = choose_buckets(limits, mesh.devices.flat[0].platform, backend.padding_is_free)
        self.dtype = dtype
        self.pool_shares = pool_shapes(spec, dtype, backend, mesh.size, limits.pages + 1, limits.block_size)
        self.executables: dict[tuple[str | int, ...], jax.stages.Compiled] = {}
        self._processed_logprobs = processed_logprobs
        # Walking a tree of modules on every step would cost more than a small model's arithmetic.
        weights, self._structure = jax.tree.flatten(model)
        self._weights, self._unembedding = shapes_of(weights), shapes_of(model.unembedding)
        self._pools = jax.tree.map(self._end_to_end, self.pool_shares)
        self._carry = self._everywhere((limits.max_num_seqs + 1,))

    def forward(self, bucket: int) -> jax.stages.Compiled:
        """Takes the flat weights, the RoPE tables, the pools, the carry and the upload."""
        if (key := ("forward", bucket)) not in self.executables:

            def forward(weights: list[jax.Array], tables: Any, pools: Any, carry: Any, upload: jax.Array) -> Any:
                model, inputs = jax.tree.unflatten(self._structure, weights), split_upload(upload, self.limits, bucket)
                tile = self.buckets.tile(bucket)
                return step.forward(
                    model, tables, pools, carry, inputs, backend=self.backend, dtype=self.dtype, tile=tile
                )

            shapes = [(self.limits.max_model_len, rope.table(1).size) for rope in self.architecture.ropes]
            tables = [self._everywhere(shape, jnp.float32) for shape in shapes]
            upload = self._everywhere((upload_size(self.limits, bucket),))
            arguments = (self._weights, tables, self._pools, self._carry, upload)
            self.executables[key] = self._compile(forward, arguments, (P(AXIS), P(), P()))
        return self.executables[key]

    def head(self, bucket: int) -> jax.stages.Compiled:
        """Takes the unembedding, the pool of tokens, the carry, a tile and the sequences, and the tile's edits."""
        rows = self.buckets.tile(bucket)
        if (key := ("head", rows, min(bucket, self.limits.max_num_seqs))) not in self.executables:
            head = partial(
                step.head,
                backend=self.backend,
                vocabulary=self.architecture.vocabulary,
                top_count=self.limits.top_count,
                processed_logprobs=self._processed_logprobs,
            )
            _, (tile, *_), sequences = self.forward(bucket).out_info
            given = (tile, sequences, no_edits(self.limits, rows))
            shapes = jax.tree.map(lambda array: self._everywhere(array.shape, array.dtype), given)
            arguments = (self._unembedding, self._pools.tokens, self._carry, *shapes)
            self.executables[key] = self._compile(head, arguments, P())
        return self.executables[key]

    def allocator(self, share: jax.ShapeDtypeStruct) -> jax.stages.Compiled:
        """Makes a pool with this share on each device."""
        return jax.jit(self.on_each_device(partial(self.backend.new_pool, share), (), P(AXIS))).lower().compile()

    def step_bytes(self) -> int:
        """What the largest step takes on each device, beside the weights and the pools."""
        bucket = self.buckets.sizes[-1]
        needs: list[Any] = [program(bucket).memory_analysis() for program in (self.forward, self.head)]
        own = sum(need.temp_size_in_bytes + need.output_size_in_bytes - need.alias_size_in_bytes for need in needs)
        tables = sum(rope.table(1).nbytes * self.limits.max_model_len for rope in self.architecture.ropes)
        return own + tables + 2 * 4 * upload_size(self.limits, bucket)  # Two steps may be on their way.

    def on_each_device(self, function: Callable[..., Any], in_specs: Any, out_specs: Any) -> Callable[..., Any]:
        return jax.shard_map(function, mesh=self.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)

    def _everywhere(self, shape: tuple[int, ...], dtype: DTypeLike = jnp.int32) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(self.mesh, P()))

    def _end_to_end(self, share: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        shape = (share.shape[0] * self.mesh.size, *share.shape[1:])
        return jax.ShapeDtypeStruct(shape, share.dtype, sharding=NamedSharding(self.mesh, P(AXIS)))

    def _compile(self, function: Callable[..., Any], arguments: Any, out_specs: Any) -> jax.stages.Compiled:
        """The third argument is donated: the pools for the forward, and the carry for the head."""
        mapped = self.on_each_device(function, jax.tree.map(lambda shape: shape.sharding.spec, arguments), out_specs)
        # The step is written for 32-bit defaults, whatever the program has chosen.
        with jax.enable_x64(False), jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh):
            return jax.jit(mapped, donate_argnums=2).lower(*arguments).compile()
