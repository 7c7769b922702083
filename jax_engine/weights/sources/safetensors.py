"""A checkpoint's tensors. Each is claimed by name, shape and type before any is read, and none may be left over."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import jax.numpy as jnp  # It also teaches NumPy the bfloat16 that safetensors asks for.
import numpy as np
from safetensors import SafetensorError, safe_open

from jax_engine.weights.lazy_tensor import LazyTensor, Region

_DTYPES = {"BF16": jnp.bfloat16, "F16": np.float16, "F32": np.float32, "F64": np.float64}
FLOATS = tuple(_DTYPES)


class Tensors:
    """The tensors of a checkpoint's safetensors files, by name."""

    def __init__(self, files: Sequence[Path]) -> None:
        self._open_files: dict[str, Any] = {}
        self._files: dict[str, Path] = {}
        for file in files:
            try:
                # The file is not mapped, since its pages would count as a second copy of the weights.
                opened = safe_open(file, "numpy", backend="pread")
            except SafetensorError as error:
                raise ValueError(f"{file} is damaged or incomplete: {error}") from error
            for name in opened.keys():  # noqa: SIM118 (it is no mapping)
                if self._open_files.setdefault(name, opened) is not opened:
                    raise ValueError(f"the tensor {name!r} is in {file.name} and in another shard")
                self._files[name] = file
        self.unclaimed = set(self._open_files)

    def __contains__(self, name: str) -> bool:
        return name in self._open_files

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._header(name).get_shape())

    def claim(self, name: str, shape: tuple[int, ...], types: Sequence[str] = FLOATS) -> Callable[[], np.ndarray]:
        """Checks the tensor's header, and returns a function that reads it. `types` are safetensors' names."""
        if self.shape(name) != shape:
            raise ValueError(f"the tensor {name!r} has shape {self.shape(name)}, but config.json gives {shape}")
        if (stored := self._header(name).get_dtype()) not in types:
            raise ValueError(f"the tensor {name!r} is {stored}; it must be one of {', '.join(types)}")
        self.unclaimed.discard(name)
        return partial(self._open_files[name].get_tensor, name)

    def claim_lazy(self, name: str, shape: tuple[int, ...]) -> LazyTensor:
        """Claims a tensor of floats of which only some shards will be read."""
        self.claim(name, shape)

        def read(region: Region) -> np.ndarray:
            # With pread, safetensors reads a whole tensor to give a slice. This mapping lasts only for the one read.
            with safe_open(self._files[name], "numpy", backend="mmap") as mapped:
                return mapped.get_slice(name)[region]

        return LazyTensor(shape, np.dtype(_DTYPES[self._header(name).get_dtype()]), read)

    def _header(self, name: str) -> Any:
        if name not in self._open_files:
            raise ValueError(f"the checkpoint lacks {name!r}, which config.json calls for")
        return self._open_files[name].get_slice(name)
