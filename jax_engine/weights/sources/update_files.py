"""A weight update that lies in safetensors files. Its tensors stay on the disk until each is needed."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from jax_engine.model.decoder import Decoder
from jax_engine.model.families import weight_names
from jax_engine.weights.lazy_tensor import LazyTensor, Region
from jax_engine.weights.modules import modules_of, parameters
from jax_engine.weights.sources.safetensors import Tensors
from jax_engine.weights.sources.safetensors_header import tensor_offsets
from jax_engine.weights.sources.update import WeightUpdate, read_update


def read_update_files(model: Decoder, files: Sequence[Path]) -> WeightUpdate:
    """Checks every name, type and shape, and then every value, with one tensor in memory at a time."""
    stamps = {file: _stamp(file) for file in files}
    tensors = Tensors(files)
    is_skipped = weight_names(model.architecture).is_skipped
    lazy = {
        name: _lazy(tensors, name, file, stamp)
        for file, stamp in stamps.items()
        for name in sorted(tensor_offsets(file))
        if not is_skipped(name)
    }
    update = read_update(model, lazy)
    modules = modules_of(model)
    for path, parts in update.parts.items():
        for part in parts:
            kept = parameters(modules[path])[part.destination.indices[0]].dtype
            _check_finite(part.name, np.asarray(part.tensor), kept)
    return update


def _stamp(file: Path) -> tuple[int, ...]:
    """What changes when a file is written again or replaced."""
    status = file.stat()
    return status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns


def _lazy(tensors: Tensors, name: str, file: Path, stamp: tuple[int, ...]) -> LazyTensor:
    """The file is not mapped, since its owner may cut it short, and touching the lost pages would end the process."""
    shape = tensors.shape(name)
    read_whole = tensors.claim(name, shape)

    def read(region: Region) -> np.ndarray:
        tensor = read_whole()
        if _stamp(file) != stamp:  # The update would mix two checkpoints, or take values that were never checked.
            raise ValueError(f"{file} changed during the update; leave it alone until the reply has come")
        return tensor[region]

    return LazyTensor(shape, tensors.claim_lazy(name, shape).dtype, read)


def _check_finite(name: str, tensor: np.ndarray, kept: Any) -> None:
    """A value that is too large for the type in which the engine keeps it would become infinite there."""
    with np.errstate(over="ignore", invalid="ignore"):
        is_finite = np.isfinite(tensor.astype(kept, copy=False)).all()
    if not is_finite:
        raise ValueError(f"the weight {name!r} holds a value that is not finite in {jnp.dtype(kept).name}")
