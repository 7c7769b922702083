"""Keeps the modules that an update replaces in a file, so that the update can be undone with no copy in memory."""

from typing import IO, Any

import jax
import numpy as np

from jax_engine.weights.placement.mesh import upload
from jax_engine.weights.placement.place import shapes_of


class WeightBackup:
    """Placed modules, bit for bit as the devices held them."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._saved: dict[str, tuple[int, Any]] = {}  # by a module's path: where it starts in the file, and its shapes

    def __contains__(self, path: str) -> bool:
        return path in self._saved

    def save(self, path: str, placed: Any) -> None:
        start = self._file.tell()
        for array in jax.tree.leaves(placed):
            np.save(self._file, np.asarray(array).reshape(-1).view(np.uint8))
        self._saved[path] = (start, shapes_of(placed))

    def restored(self, path: str) -> Any:
        start, shapes = self._saved[path]

        def read(shape: jax.ShapeDtypeStruct) -> jax.Array:
            return upload(np.load(self._file).view(shape.dtype).reshape(shape.shape), shape.sharding)

        self._file.seek(start)
        return jax.block_until_ready(jax.tree.map(read, shapes))
