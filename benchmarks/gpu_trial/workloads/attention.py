"""Workloads of attention, with its norms, RoPE and KV write.

Only a back end knows the layout of its pool, so each back end fills the pool with the context by attending to it.
"""

import math
from dataclasses import astuple, dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from benchmarks.gpu_trial.random_arrays import SCORE_SPREAD, activations, noise
from benchmarks.gpu_trial.trial import Trial
from benchmarks.gpu_trial.workloads.workload import XLA, Arrays, Workload
from jax_engine.kernels.interface import Backend, Batch, HeadNorms, Normalization

PAGE = 16
_MOST_SEQUENCES = 128  # in a step, at the default settings
_CHUNK = 4096  # tokens of context that are written at once


class Heads(NamedTuple):
    """The numbers of query heads and KV heads, and their size."""

    queries: int
    keys: int
    size: int
    are_normed: bool = False


@dataclass(frozen=True)
class Attention(Workload):
    """One layer's attention for a batch of sequences."""

    operation = "attend"
    layers_share_work = True  # The list of tasks is made once in a step.

    heads: Heads
    sequences: tuple[tuple[int, int], ...]  # each one's new tokens, and its length with them
    window: int = 2**17
    max_length: int = 2**17  # that the page table has room for
    pool_offset: int = 0  # bytes of a kernel's pool that come before the pages in use

    @classmethod
    def of(cls, heads: Heads, sequences: list[tuple[int, int]], **options: int) -> "Attention":
        return cls(sum(new for new, _ in sequences), heads, tuple(sequences), **options)

    @property
    def name(self) -> str:
        new, length = self.sequences[0]
        heads = self.heads
        is_even = len(set(self.sequences)) == 1
        batch = f"{len(self.sequences)} x {new} at {length}" if is_even else f"{self.tokens} mixed tokens"
        window = f", window {self.window}" if self.window < max(length for _, length in self.sequences) else ""
        return f"attention, {heads.queries}/{heads.keys} x {heads.size}, {batch}{window}"

    @property
    def bytes(self) -> float:
        keys = sum(min(length, self.window + new) for new, length in self.sequences)
        return 4 * self.heads.size * (keys * self.heads.keys + self.tokens * self.heads.queries)

    @property
    def flops(self) -> float:
        return 4 * self.heads.queries * self.heads.size * int(np.minimum(self._positions() + 1, self.window).sum())

    def _positions(self) -> np.ndarray:
        return np.concatenate([np.arange(length - new, length) for new, length in self.sequences])

    def _inputs(self, name: str, live: int, rows: int) -> tuple[Array, Array]:
        """The queries, keys and values side by side, as their product gives them, and the rotation."""
        heads = self.heads
        spread = np.repeat([SCORE_SPREAD, 1], [heads.queries * heads.size, 2 * heads.keys * heads.size])
        rotation = noise(f"{name} rotation", rows, 2, heads.size // 2, dtype=jnp.float32, spread=math.sqrt(0.5))
        return activations(name, live, rows, len(spread), spread=spread), rotation

    def _attend(self, backend: Backend, window: int, shared: Any, layer: Any, pool: Array) -> tuple[Array, Array]:
        rotation, batch = shared
        norms, projected = layer
        heads = self.heads
        parts = jnp.split(projected, [heads.queries * heads.size, (heads.queries + heads.keys) * heads.size], axis=1)
        inputs = (part.reshape(len(part), -1, heads.size) for part in parts)
        return backend.norm_and_attend(norms, *inputs, rotation, pool, batch, heads.size**-0.5, window)

    def _page_table(self, first_page: int) -> np.ndarray:
        counts = np.zeros(max(min(self.rows, _MOST_SEQUENCES), len(self.sequences)), int)
        counts[: len(self.sequences)] = [-(-length // PAGE) for _, length in self.sequences]
        owned = np.arange(self.max_length // PAGE) < counts[:, None]
        table = np.zeros(owned.shape, np.int32)
        table[owned] = first_page + np.random.default_rng(0).permutation(owned.sum())
        return table

    def _pool_shape(self, backend: Backend, pages: int) -> jax.ShapeDtypeStruct:
        return backend.pool_shape(pages, self.heads.keys, PAGE, self.heads.size, jnp.bfloat16)

    def _pool(self, trial: Trial, backend: Backend, table: np.ndarray) -> Array:
        shape = self._pool_shape(backend, int(table.max()) + 1)
        not_a_number = np.nan if jnp.issubdtype(shape.dtype, jnp.floating) else np.iinfo(shape.dtype).max
        pool = jnp.full(shape.shape, np.array(not_a_number, shape.dtype))
        contexts = [length - new for new, length in self.sequences]
        rows = min(_CHUNK, max(self.rows, 1 << max(contexts).bit_length()))
        write = None
        for sequence, context in enumerate(contexts):
            for start in range(0, context, rows):
                live = min(rows, context - start)
                projected, rotation = self._inputs(f"{sequence} {start}", live, rows)
                batch = _batch(start + np.arange(live), rows, [live], table[sequence : sequence + 1])
                arrays = Arrays((rotation, batch), (None, projected), pool)
                if write is None:  # Only the KV write matters here, so a short window saves XLA most of the work.
                    write = jax.jit(partial(self._attend, backend, PAGE), donate_argnums=2).lower(*arrays).compile()
                with trial.turn(may_hang=backend != XLA):
                    _, pool = jax.block_until_ready(write(*arrays))
        return pool

    def arrays(self, trial: Trial, backend: Backend) -> Arrays:
        page_bytes = 4 * self.heads.keys * PAGE * self.heads.size
        table = self._page_table(1 if backend == XLA else 1 + self.pool_offset // page_bytes)
        batch = _batch(self._positions(), self.rows, [new for new, _ in self.sequences], table)
        projected, rotation = self._inputs("step", self.tokens, self.rows)
        norms = None
        if self.heads.are_normed:
            query, key = (noise(f"gain {mean}", self.heads.size, mean=mean, spread=0.1) for mean in (SCORE_SPREAD, 1))
            norms = HeadNorms(query, key, Normalization(1e-6))
        return Arrays((rotation, batch), (norms, projected), self._pool(trial, backend, table))

    def call(self, backend: Backend, shared: Any, layer: Any, state: Array) -> tuple[Array, Array]:
        return self._attend(backend, self.window, shared, layer, state)

    def compared(self, result: Array) -> dict[str, Array]:
        return {"attended": result[: self.tokens].reshape(-1, self.heads.size)}

    def baselines(self) -> dict[str, Workload]:
        (new, length), *others = set(self.sequences)
        suits_cudnn = not others and new in (1, length) and length <= self.window
        return {"XLA": self} | ({"cuDNN": UnpagedAttention(*astuple(self))} if suits_cudnn else {})


class UnpagedAttention(Attention):
    """cuDNN's attention, which has no pages to follow, no RoPE and no write."""

    def arrays(self, trial: Trial, backend: Backend) -> Arrays:
        new, length = self.sequences[0]
        count = len(self.sequences)
        heads = self.heads
        keys, values = (noise(part, count, length, heads.keys, heads.size) for part in "kv")
        return Arrays(None, (noise("queries", count, new, heads.queries, heads.size), keys, values))

    def call(self, backend: Backend, shared: None, layer: Any, state: None) -> tuple[Array, None]:
        library = "cudnn" if jax.default_backend() == "gpu" else "xla"
        return jax.nn.dot_product_attention(*layer, is_causal=self.sequences[0][0] > 1, implementation=library), None


@dataclass(frozen=True)
class LatentAttention(Attention):
    """DeepSeek's attention. `heads.size` is that of the one key: its rotary features, and then the latent."""

    operation = "attend_latent"

    rotary: int = 64

    @property
    def name(self) -> str:
        return f"latent {super().name}"

    @property
    def _latent_size(self) -> int:
        return self.heads.size - self.rotary

    @property
    def bytes(self) -> float:
        keys = sum(length for _, length in self.sequences)
        return 2 * (keys * self.heads.size + self.tokens * self.heads.queries * (self.heads.size + self._latent_size))

    @property
    def flops(self) -> float:
        return 2 * self.heads.queries * (self.heads.size + self._latent_size) * int((self._positions() + 1).sum())

    def _inputs(self, name: str, live: int, rows: int) -> tuple[Any, Array]:
        queries = activations(f"{name} queries", live, rows, self.heads.queries, self.heads.size, spread=SCORE_SPREAD)
        keys = activations(f"{name} keys", live, rows, self.heads.size)
        rotation = noise(f"{name} rotation", rows, 2, self.rotary // 2, dtype=jnp.float32, spread=math.sqrt(0.5))
        return (queries, keys), rotation

    def _attend(self, backend: Backend, window: int, shared: Any, layer: Any, pool: Array) -> tuple[Array, Array]:
        rotation, batch = shared
        _, (queries, keys) = layer
        return backend.attend_latent(queries, keys, rotation, pool, batch, self.heads.size**-0.5)

    def _pool_shape(self, backend: Backend, pages: int) -> jax.ShapeDtypeStruct:
        return backend.latent_pool_shape(pages, PAGE, self.heads.size, jnp.bfloat16)

    def compared(self, result: Array) -> dict[str, Array]:
        return {"attended": result[: self.tokens].reshape(-1, self._latent_size)}

    def baselines(self) -> dict[str, Workload]:
        return {"XLA": self}


def _batch(positions: np.ndarray, rows: int, counts: list[int], table: np.ndarray) -> Batch:
    starts = np.cumsum(np.pad(counts, (1, len(table) - len(counts))))
    parts = np.pad(positions, (0, rows - len(positions))), starts, table
    return Batch(*(jax.device_put(part.astype(np.int32)) for part in parts))
