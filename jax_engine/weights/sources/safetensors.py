"""A checkpoint's tensors. Each is claimed by name, shape and type before any is read, and none may be left over."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from math import prod
from pathlib import Path
from typing import Any

import jax.numpy as jnp  # It also teaches NumPy the bfloat16 that safetensors asks for.
import numpy as np
from safetensors import SafetensorError, safe_open

from jax_engine.weights.lazy_tensor import LazyTensor, Region
from jax_engine.weights.sources.lfs import refuse_lfs_pointer
from jax_engine.weights.sources.safetensors_header import damaged_tensor, tensor_offsets

_DTYPES = {"BF16": jnp.bfloat16, "F16": np.float16, "F32": np.float32, "F64": np.float64}
FLOATS = tuple(_DTYPES)
_FLOAT8 = {"F8_E4M3": jnp.float8_e4m3fn, "F8_E8M0": jnp.float8_e8m0fnu}
_ALL_FLOATS = _DTYPES | _FLOAT8
_ALIGNMENT = 64  # XLA's CPU device copies an array that is less aligned.


class Tensors:
    """The tensors of a checkpoint's safetensors files, by name."""

    def __init__(self, files: Sequence[Path]) -> None:
        self._open_files: dict[str, Any] = {}
        self._files: dict[str, Path] = {}
        self._offsets = cache(tensor_offsets)
        for file in files:
            try:
                # The file is not mapped, since its pages would count as a second copy of the weights.
                opened = safe_open(file, "numpy", backend="pread")
            except SafetensorError as error:
                refuse_lfs_pointer(file)
                raise ValueError(f"{file} is damaged or incomplete: {damaged_tensor(file) or error}") from error
            for name in opened.keys():  # noqa: SIM118 (it is no mapping)
                if self._open_files.setdefault(name, opened) is not opened:
                    raise ValueError(f"the tensor {name!r} is in {file.name} and in another shard")
                self._files[name] = file
        self.unclaimed = set(self._open_files)

    def __contains__(self, name: str) -> bool:
        return name in self._open_files

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._header(name).get_shape())

    def type(self, name: str) -> str:
        return str(self._header(name).get_dtype())

    def error(self, name: str, fault: str) -> ValueError:
        place = f"in {self._files[name]}, " if name in self._files else ""
        return ValueError(f"{place}the tensor {name!r} {fault}")

    def claim(self, name: str, shape: tuple[int, ...], types: Sequence[str] = FLOATS) -> Callable[[], np.ndarray]:
        """Checks the tensor's header, and returns a function that reads it. `types` are safetensors' names."""
        if self.shape(name) != shape:
            raise self.error(name, f"has shape {self.shape(name)}, but config.json gives {shape}")
        if (stored := self.type(name)) not in types:
            raise self.error(name, f"is {stored}; it must be one of {', '.join(types)}")
        self.unclaimed.discard(name)
        return partial(self._read_floats if stored in _ALL_FLOATS else self._open_files[name].get_tensor, name)

    def _read_floats(self, name: str) -> np.ndarray:
        """The library cannot give NumPy 8-bit floats, and its memory takes far more page faults than NumPy's."""
        file = self._files[name]
        shape = self.shape(name)
        dtype = np.dtype(_ALL_FLOATS[self.type(name)])
        size = prod(shape) * dtype.itemsize
        memory = np.empty(size + _ALIGNMENT, np.uint8)
        values = memory[-memory.ctypes.data % _ALIGNMENT :][:size]
        with file.open("rb") as opened:
            opened.seek(self._offsets(file)[name])
            if opened.readinto(values.data) < size:
                raise self.error(name, "was cut short while it was loading")
        return values.view(dtype).reshape(shape)

    def claim_lazy(self, name: str, shape: tuple[int, ...]) -> LazyTensor:
        """Claims a tensor of floats of which only some shards will be read."""
        self.claim(name, shape)

        def read(region: Region) -> np.ndarray:
            # With pread, safetensors reads a whole tensor to give a slice. This mapping lasts only for the one read.
            with safe_open(self._files[name], "numpy", backend="mmap") as mapped:
                return mapped.get_slice(name)[region]

        return LazyTensor(shape, np.dtype(_DTYPES[self.type(name)]), read)

    def _header(self, name: str) -> Any:
        if name not in self._open_files:
            raise ValueError(f"the checkpoint lacks {name!r}, which config.json calls for")
        return self._open_files[name].get_slice(name)
