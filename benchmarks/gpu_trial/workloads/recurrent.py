"""Workloads of the operations that carry a state from step to step: the convolution and the recurrence.

Only a back end knows the layout of its pool, so each back end makes the states that are read by running an earlier
step. A wrong write therefore shows in the outputs.
"""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from benchmarks.gpu_trial.random_arrays import activations, noise
from benchmarks.gpu_trial.trial import Trial
from benchmarks.gpu_trial.workloads.workload import XLA, Arrays, Workload
from jax_engine.kernels.interface import Backend, Recurrence, RecurrenceWeights, StateBatch

_MOST_SEQUENCES = 128  # in a step, at the default settings
_TAPS = 4


@dataclass(frozen=True)
class Stateful(Workload):
    """Each sequence reads one slot and writes another, so that a second call gives the same result."""

    chunks: tuple[int, ...]  # each sequence's new tokens

    @classmethod
    def of(cls, chunks: Sequence[int], *sizes: Any, **options: Any) -> Self:
        return cls(sum(chunks), tuple(chunks), *sizes, **options)

    @property
    def _batch_name(self) -> str:
        is_even = len(set(self.chunks)) == 1
        return f"{len(self.chunks)} x {self.chunks[0]}" if is_even else f"{self.tokens} mixed tokens"

    @abstractmethod
    def _pool_shape(self, backend: Backend, slots: int) -> jax.ShapeDtypeStruct: ...

    @abstractmethod
    def _operands(self, step: str) -> Any:
        """The inputs of the step with this name, and the weights."""

    def _batch(self, reads: np.ndarray, last_writes: np.ndarray) -> StateBatch:
        padding = max(min(self.rows, _MOST_SEQUENCES) - len(self.chunks), 0)
        writes = np.zeros(self.rows)
        writes[np.cumsum(self.chunks) - 1] = last_writes
        parts = np.cumsum(np.pad(self.chunks, (1, padding))), np.pad(reads, (0, padding)), writes
        return StateBatch(*(jax.device_put(part.astype(np.int32)) for part in parts))

    def arrays(self, trial: Trial, backend: Backend) -> Arrays:
        count = len(self.chunks)
        slots = 1 + np.random.default_rng(0).permutation(count)
        shape = self._pool_shape(backend, 1 + 2 * count)
        pool = jnp.full(shape.shape, np.nan, shape.dtype)
        earlier = Arrays(self._batch(np.zeros(count), slots), self._operands("earlier"), pool)
        call = self.compile(backend, earlier)
        with trial.turn(may_hang=backend != XLA):
            _, pool = jax.block_until_ready(call(*earlier))
        return Arrays(self._batch(slots, count + slots), self._operands("step"), pool)


@dataclass(frozen=True)
class Convolve(Stateful):
    operation = "convolve"

    channels: tuple[int, ...]  # of each part
    has_biases: bool = False

    @property
    def name(self) -> str:
        return f"convolution, {sum(self.channels)} channels, {self._batch_name}"

    @property
    def bytes(self) -> float:
        return sum(self.channels) * (4 * self.tokens + 8 * (_TAPS - 1) * len(self.chunks) + 4 * _TAPS)

    def _pool_shape(self, backend: Backend, slots: int) -> jax.ShapeDtypeStruct:
        return backend.convolution_pool_shape(slots, sum(self.channels), _TAPS)

    def _operands(self, step: str) -> Any:
        parts = list(enumerate(self.channels))
        inputs = tuple(activations(f"{step} {part}", self.tokens, self.rows, width) for part, width in parts)
        weights = tuple(noise(f"taps {part}", width, _TAPS, dtype=jnp.float32) for part, width in parts)
        biases = tuple(noise(f"bias {part}", width, dtype=jnp.float32) for part, width in parts if self.has_biases)
        return inputs, weights, biases

    def call(self, backend: Backend, shared: StateBatch, layer: Any, state: Array) -> tuple[Any, Array]:
        return backend.convolve(*layer, "silu", state, shared)


@dataclass(frozen=True)
class Recur(Stateful):
    """Its arithmetic does not use the tensor cores, so `flops` is 0 and its time is set against the memory rate."""

    operation = "recur"

    rule: Literal["delta", "mamba"]
    key_heads: int
    heads: int
    key_size: int
    value_size: int

    @property
    def name(self) -> str:
        return f"{self.rule} recurrence, {self.heads} x {self.key_size} x {self.value_size}, {self._batch_name}"

    @property
    def bytes(self) -> float:
        states = 8 * len(self.chunks) * self.heads * self.key_size * self.value_size
        return states + 4 * self.tokens * (self.key_heads * self.key_size + self.heads * self.value_size)

    def _pool_shape(self, backend: Backend, slots: int) -> jax.ShapeDtypeStruct:
        return backend.recurrence_pool_shape(slots, self.heads, self.key_size, self.value_size)

    def _operands(self, step: str) -> Any:
        def inputs(name: str, *shape: int) -> Array:
            return activations(f"{step} {name}", self.tokens, self.rows, *shape)

        def for_each_head(name: str, mean: float = 0) -> Array:
            return noise(name, self.heads, dtype=jnp.float32, mean=mean)

        is_delta = self.rule == "delta"
        log_decay = for_each_head("decay", mean=-3)  # The decay is slow, so that the earlier state matters.
        return (
            inputs("queries", self.key_heads, self.key_size),
            inputs("keys", self.key_heads, self.key_size),
            inputs("values", self.heads, self.value_size),
            inputs("steps", self.heads),
            inputs("strengths", self.heads) if is_delta else None,
            RecurrenceWeights(log_decay, for_each_head("step bias"), None if is_delta else for_each_head("skip")),
        )

    def call(self, backend: Backend, shared: StateBatch, layer: Any, state: Array) -> tuple[Array, Array]:
        return backend.recur(*layer, Recurrence(self.rule), state, shared)
