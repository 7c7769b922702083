"""Where weights come from: safetensors files, or a random generator."""

import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from safetensors import SafetensorError, safe_open

_FLOAT_TYPES = ("BF16", "F16", "F32", "F64")


class Checkpoint(Protocol):
    def check(self, shapes: dict[str, tuple[int, ...]], copies: dict[str, str]) -> None:
        """Refuses unless it holds exactly these tensors. It may also hold each copy, if that equals its original."""

    def read(self, name: str, shape: tuple[int, ...]) -> np.ndarray: ...


def _some(names: set[str]) -> str:
    first = sorted(names)[:3]
    return ", ".join(map(repr, first)) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


class SafetensorsCheckpoint:
    def __init__(self, files: Sequence[Path]) -> None:
        self._holders: dict[str, Any] = {}
        for file in files:
            try:
                # Pages of a mapped file would count as a second copy of the weights.
                opened = safe_open(file, "numpy", backend="pread")
            except SafetensorError as error:
                raise ValueError(f"{file} is damaged or incomplete: {error}") from error
            for name in opened.keys():  # noqa: SIM118 (it is no mapping)
                if self._holders.setdefault(name, opened) is not opened:
                    raise ValueError(f"the tensor {name!r} is in {file.name} and in another shard")

    def check(self, shapes: dict[str, tuple[int, ...]], copies: dict[str, str]) -> None:
        # Older checkpoints saved RoPE's frequencies, which config.json determines.
        stored = {name for name in self._holders if not name.endswith(".rotary_emb.inv_freq")}
        if missing := shapes.keys() - stored:
            raise ValueError(f"the checkpoint lacks {_some(missing)}, which config.json calls for")
        if unused := stored - shapes.keys() - copies.keys():
            raise ValueError(f"the checkpoint holds {_some(unused)}, which config.json has no place for")
        for name, shape in shapes.items():
            header = self._holders[name].get_slice(name)
            if tuple(header.get_shape()) != shape:
                raise ValueError(
                    f"the tensor {name!r} has shape {tuple(header.get_shape())}, but config.json gives {shape}"
                )
            if header.get_dtype() not in _FLOAT_TYPES:
                raise ValueError(f"the tensor {name!r} is {header.get_dtype()}; these can be loaded: {_FLOAT_TYPES}")
        for copy in copies.keys() & stored:
            original, shape = copies[copy], shapes[copies[copy]]
            if not np.array_equal(self.read(copy, shape), self.read(original, shape)):
                raise ValueError(f"{copy!r} differs from {original!r}, but config.json sets tie_word_embeddings")

    def read(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        return self._holders[name].get_tensor(name)


class RandomCheckpoint:
    """For `load_format="dummy"`. A tensor's values follow from its name, and keep activations near unit size."""

    def check(self, shapes: dict[str, tuple[int, ...]], copies: dict[str, str]) -> None:
        """It has every tensor."""

    def read(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        values = np.random.default_rng(zlib.crc32(name.encode())).random(shape, np.float32)
        values -= 0.5
        values *= (12 / shape[-1]) ** 0.5
        return values + 1 if len(shape) == 1 and name.endswith(".weight") else values
