"""Holds the weights and the KV pool on the devices, compiles the step for each bucket, and runs it."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jax_engine.core.config import Limits
from jax_engine.core.plan import StepPlan, StepResult
from jax_engine.kernels.interface import Backend
from jax_engine.model.decoder import Decoder
from jax_engine.model.sharding import AXIS
from jax_engine.runner import paged, step
from jax_engine.runner.buckets import Buckets
from jax_engine.runner.inputs import Padder

_POOL_SPEC = P(AXIS)  # The devices' pools lie end to end.


class Runner:
    """Only executables compiled ahead of time are called, so an odd input is an error and never a compilation."""

    def __init__(
        self,
        model: Decoder,
        pool: jax.ShapeDtypeStruct,
        backend: Backend,
        mesh: Mesh,
        limits: Limits,
        processed_logprobs: bool,
    ) -> None:
        self.backend = backend
        self.architecture = model.architecture
        tile = 32 if mesh.devices.flat[0].platform == "cpu" else 128
        # Where the kernels skip padding, only a mixture's routing and combining pay for it.
        steps = (8, 2) if not backend.padding_is_free else (2, 4) if self.architecture.has_experts else (tile, 16)
        self.buckets = Buckets.up_to(limits.max_num_batched_tokens, *steps, tile)
        self.executables: dict[tuple[str, int], jax.stages.Compiled] = {}
        self._mesh = mesh
        self._top_count = min(limits.max_logprobs, limits.vocab_size)
        self._processed_logprobs = processed_logprobs
        upload = partial(jax.device_put, device=NamedSharding(mesh, P()))
        self._padder = Padder(limits, upload)
        # Walking a tree of modules on every step would cost more than a small model's arithmetic.
        self.weights, self._structure = jax.tree.flatten(model)
        self._unembedding = model.unembedding
        unembed = partial(paged.unembed, backend=backend, vocabulary=self.architecture.vocabulary)
        self._unembed = jax.jit(self._on_each_device(unembed, (P(AXIS), P(), P()), P()))
        self._page_size = limits.block_size
        self._rope_tables = [upload(rope.table(limits.max_model_len)) for rope in model.architecture.ropes]
        self._carry = upload(np.zeros(limits.max_num_seqs + 1, np.int32))
        allocate = jax.jit(self._on_each_device(lambda: backend.new_pool(pool), (), _POOL_SPEC))
        self.pools = [allocate() for _ in model.layers]

    def warm_up(self, step_sizes: Sequence[int] = ()) -> None:
        """Compiles and runs what `run` calls for steps of these many tokens, or else everything that it can call."""
        for bucket in sorted(set(map(self.buckets.holding, step_sizes or self.buckets.sizes))):
            tiles, _ = self._forward(StepPlan.empty(), bucket)
            jax.block_until_ready(self._head(StepPlan.empty(), 0, tiles[0]))

    def run(self, plan: StepPlan) -> StepResult:
        tiles, finite = self._forward(plan, self.buckets.holding(len(plan.tokens)))
        rows, tile = len(plan.rows.tokens), tiles[0].shape[0]
        samples = [self._head(plan, first, tiles[first // tile]) for first in range(0, rows, tile)]
        fields = [np.concatenate([np.asarray(part) for part in parts])[:rows] for parts in zip(*samples, strict=True)]
        return StepResult(np.asarray(finite)[: len(plan.tokens)], *fields)

    def logits(self, tokens: Sequence[int]) -> Iterator[np.ndarray]:
        """The logits after each token, a tile at a time. It overwrites pages, so use it only with no requests."""
        for start in range(0, len(tokens), self.buckets.sizes[-1]):
            chunk = tokens[start : start + self.buckets.sizes[-1]]
            tiles, _ = self._forward(StepPlan.scoring(chunk, start, self._page_size), self.buckets.holding(len(chunk)))
            for first, hidden in zip(range(0, len(chunk), len(tiles[0])), tiles, strict=False):
                live = min(len(hidden), len(chunk) - first)
                yield np.asarray(self._unembed(self._unembedding, hidden, np.int32(live)))[:live]

    def _forward(self, plan: StepPlan, bucket: int) -> tuple[list[jax.Array], jax.Array]:
        arguments = (
            self.weights,
            self._rope_tables,
            self.pools,
            self._carry,
            self._padder.forward_inputs(plan, bucket),
        )
        if ("forward", bucket) not in self.executables:

            def forward(weights: list[jax.Array], *others: Any) -> Any:
                model = jax.tree.unflatten(self._structure, weights)
                return step.forward(model, *others, backend=self.backend, tile=self.buckets.tile(bucket))

            in_specs = ([weight.sharding.spec for weight in self.weights], P(), _POOL_SPEC, P(), P())
            self.executables["forward", bucket] = self._compile(forward, arguments, in_specs, (_POOL_SPEC, P(), P()))
        self.pools, tiles, finite = self.executables["forward", bucket](*arguments)
        return tiles, finite

    def _head(self, plan: StepPlan, first: int, hidden: jax.Array) -> Any:
        tile = hidden.shape[0]
        arguments = (self._unembedding, hidden, self._carry, self._padder.head_inputs(plan, first, tile))
        if ("head", tile) not in self.executables:
            head = partial(
                step.head,
                backend=self.backend,
                vocabulary=self.architecture.vocabulary,
                top_count=self._top_count,
                processed_logprobs=self._processed_logprobs,
            )
            self.executables["head", tile] = self._compile(head, arguments, (P(AXIS), P(), P(), P()), P())
        samples, self._carry = self.executables["head", tile](*arguments)
        return samples

    def _compile(
        self, function: Callable[..., Any], arguments: Any, in_specs: Any, out_specs: Any
    ) -> jax.stages.Compiled:
        """The third argument is donated: the pools for the forward, and the carry for the head."""
        mapped = self._on_each_device(function, in_specs, out_specs)
        shardings = jax.tree.map(lambda spec: NamedSharding(self._mesh, spec), in_specs)
        with jax.enable_x64(False):  # The step is written for 32-bit defaults, whatever the program has chosen.
            return jax.jit(mapped, in_shardings=shardings, donate_argnums=2).lower(*arguments).compile()

    def _on_each_device(self, function: Callable[..., Any], in_specs: Any, out_specs: Any) -> Callable[..., Any]:
        return jax.shard_map(function, mesh=self._mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)
