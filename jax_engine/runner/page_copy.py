"""Copies whole pages between a runner's pools and the host. Only a page's kernel knows what its bytes mean."""

import math
from collections.abc import Sequence

import jax
import numpy as np
from jax import Array, lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import Int, Shaped

from jax_engine.runner.runner import Runner
from jax_engine.runner.step import Pools
from jax_engine.weights.placement.mesh import AXIS

_COPY_BYTES = 4 * 2**20
_MAX_COPY_PAGES = 16

PageData = Shaped[Array, "pages words"]


def _gather(layers: list[Array], pages: Int[Array, " pages"]) -> PageData:
    return lax.concatenate([layer[pages].reshape(len(pages), -1) for layer in layers], 1)


def _scatter(
    pools: Pools, pages: Int[Array, " pages"], tokens: Int[Array, "pages page_size"], page_data: PageData
) -> Pools:
    parts = lax.split(page_data, [math.prod(layer.shape[1:]) for layer in pools.layers], 1)
    pairs = zip(pools.layers, parts, strict=True)
    layers = [layer.at[pages].set(part.reshape(-1, *layer.shape[1:])) for layer, part in pairs]
    return Pools(layers, pools.tokens.at[pages].set(tokens))


class PageCopier:
    """Copies up to `chunk_pages` pages at a time. Both directions are compiled here, for that one shape.

    Call `read` and `write` on the engine's thread. Neither waits: the devices run them in order with the steps.
    """

    def __init__(self, runner: Runner) -> None:
        programs = runner.programs
        pools = runner.pools
        self._runner = runner
        self._dtype = pools.layers[0].dtype
        self._words = programs.mesh.size * sum(math.prod(layer.shape[1:]) for layer in pools.layers)
        self.page_bytes = self._words * self._dtype.itemsize
        self.chunk_pages = min(max(_COPY_BYTES // self.page_bytes, 1), _MAX_COPY_PAGES)

        def shape(spec: P, *axes: int, dtype: np.dtype = pools.tokens.dtype) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((self.chunk_pages, *axes), dtype, sharding=NamedSharding(programs.mesh, spec))

        split = P(None, AXIS)  # A page's row holds each device's shard in turn.
        pages = shape(P())
        tokens = shape(P(), programs.limits.block_size)
        gather = jax.jit(programs.on_each_device(_gather, (P(AXIS), P()), split))
        scatter = jax.jit(programs.on_each_device(_scatter, (P(AXIS), P(), P(), split), P(AXIS)), donate_argnums=0)
        self.gather = gather.lower(pools.layers, pages).compile()
        self.scatter = scatter.lower(pools, pages, tokens, shape(split, self._words, dtype=self._dtype)).compile()

    def read(self, pages: Sequence[int]) -> PageData:
        """Starts to copy what the pages hold now to the host. `to_bytes` waits for the copy, on any thread."""
        page_data = self.gather(self._runner.pools.layers, self._ids(pages))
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
        if not all(0 < page <= self._runner.programs.limits.pages for page in pages):
            raise IndexError(f"the pool does not have all of the pages {list(pages)}")
        return self._padded(np.array(pages, np.int32))

    def _padded(self, rows: np.ndarray) -> np.ndarray:
        missing = self.chunk_pages - len(rows)
        return np.concatenate([rows, np.zeros((missing, *rows.shape[1:]), rows.dtype)]) if missing else rows
