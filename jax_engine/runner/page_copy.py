"""Copies whole pages or state slots between a runner's pools and the host. Only their kernels know what they mean."""

import math
from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import Int, Shaped

from jax_engine.model.mixers.interface import CacheGroupName
from jax_engine.runner.programs import cache_group, group_size
from jax_engine.runner.runner import Runner
from jax_engine.runner.step import Pools
from jax_engine.weights.placement.mesh import AXIS

_COPY_BYTES = 4 * 2**20
_MAX_COPY_PAGES = 16

PageData = Shaped[Array, "pages words"]


def _arrays(pools: Pools, layers: Sequence[int]) -> list[Array]:
    return jax.tree.leaves([pools.layers[layer] for layer in layers])


def _words(array: Array, dtype: np.dtype) -> int:
    """The length of one of the array's pages, as words of this type."""
    return math.prod(array.shape[1:]) * array.dtype.itemsize // dtype.itemsize


def _gather(arrays: list[Array], pages: Int[Array, " pages"]) -> PageData:
    if not arrays:
        return jnp.zeros((len(pages), 1), jnp.int32)
    return lax.concatenate([array[pages].reshape(len(pages), -1).view(arrays[0].dtype) for array in arrays], 1)


def _scatter(
    pools: Pools,
    pages: Int[Array, " pages"],
    tokens: Int[Array, "pages page_size"],
    page_data: PageData,
    *,
    layers: Sequence[int],
    keeps_tokens: bool,
) -> Pools:
    sizes = [_words(array, page_data.dtype) for array in _arrays(pools, layers)]
    parts = iter(lax.split(page_data, sizes, 1) if sizes else ())

    def written(array: Array) -> Array:
        return array.at[pages].set(next(parts).view(array.dtype).reshape(-1, *array.shape[1:]))

    return Pools(
        [jax.tree.map(written, pool) if layer in layers else pool for layer, pool in enumerate(pools.layers)],
        pools.tokens.at[pages].set(tokens) if keeps_tokens else pools.tokens,
    )


class PageCopier:
    """Copies up to `pages_per_copy` of one cache group's pages at a time. Both directions are compiled here.

    Call `read` and `write` on the engine's thread. Neither waits: the devices run them in order with the steps.
    """

    def __init__(self, runner: Runner, group: CacheGroupName = "full") -> None:
        programs = runner.programs
        pools = runner.pools
        self._runner = runner
        self._size = group_size(programs.limits, group)
        self._layers = [
            index
            for index, layer in enumerate(programs.architecture.layers)
            if layer.mixer and cache_group(layer.mixer, programs.limits.window > 0) == group
        ]
        arrays = _arrays(pools, self._layers)
        # The full group may have no layer, and only the tokens. Its pages then have a word each, so none is empty.
        self._dtype = (arrays[0] if arrays else pools.tokens).dtype
        self._words = programs.mesh.size * max(sum(_words(array, self._dtype) for array in arrays), 1)
        self.page_bytes = self._words * self._dtype.itemsize
        self.pages_per_copy = min(max(_COPY_BYTES // self.page_bytes, 1), _MAX_COPY_PAGES)

        def shape(spec: P, *axes: int, dtype: np.dtype = pools.tokens.dtype) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(
                (self.pages_per_copy, *axes), dtype, sharding=NamedSharding(programs.mesh, spec)
            )

        split = P(None, AXIS)  # A page's row holds each device's shard in turn.
        pages = shape(P())
        tokens = shape(P(), programs.limits.block_size)
        gather = jax.jit(programs.on_each_device(_gather, (P(AXIS), P()), split))
        write = partial(_scatter, layers=self._layers, keeps_tokens=group == "full")
        scatter = jax.jit(programs.on_each_device(write, (P(AXIS), P(), P(), split), P(AXIS)), donate_argnums=0)
        self.gather = gather.lower(arrays, pages).compile()
        self.scatter = scatter.lower(pools, pages, tokens, shape(split, self._words, dtype=self._dtype)).compile()

    def read(self, pages: Sequence[int]) -> PageData:
        """Starts to copy what the pages hold now to the host. `to_bytes` waits for the copy, on any thread."""
        page_data = self.gather(_arrays(self._runner.pools, self._layers), self._ids(pages))
        page_data.copy_to_host_async()
        return page_data

    def to_bytes(self, page_data: PageData, pages: int) -> bytes:
        return np.asarray(page_data)[:pages].tobytes()

    def write(self, pages: Sequence[int], tokens: np.ndarray, data: bytes) -> None:
        """`tokens` has a row for each page, which the penalties read."""
        page_data = np.frombuffer(data, self._dtype).reshape(len(pages), self._words)
        ids = self._ids(pages)
        self._runner.pools = self.scatter(self._runner.pools, ids, self._padded(tokens), self._padded(page_data))

    def _ids(self, pages: Sequence[int]) -> np.ndarray:
        """Padding points at the null page."""
        if not all(0 < page <= self._size for page in pages):
            raise IndexError(f"the pool does not have all of the pages {list(pages)}")
        return self._padded(np.array(pages, np.int32))

    def _padded(self, rows: np.ndarray) -> np.ndarray:
        missing = self.pages_per_copy - len(rows)
        return np.concatenate([rows, np.zeros((missing, *rows.shape[1:]), rows.dtype)]) if missing else rows
