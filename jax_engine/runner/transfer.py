"""The layouts of a step's one upload and one download, each a flat int32 array."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Int

from jax_engine.core.config import Limits
from jax_engine.core.plan import ROW, StepResult
from jax_engine.kernels.interface import Samples


class Inputs(NamedTuple):
    """The parts of the upload: NumPy's views of it on the host, and JAX's slices on the device."""

    tokens: Any
    positions: Any
    pages: Any  # the page of each token
    carry_slots: Any
    logit_tokens: Any
    rows: Any  # for each logit row: whether it is live, its sequence, its carry slot, then the bits of plan.ROW
    starts: Any
    page_table: Any


def _shapes(limits: Limits, bucket: int) -> list[tuple[int, ...]]:
    sequences = min(bucket, limits.max_num_seqs)
    return [*[(bucket,)] * 5, (bucket, 3 + ROW.itemsize // 4), (sequences + 1,), (sequences, limits.pages_per_sequence)]


def upload_size(limits: Limits, bucket: int) -> int:
    return sum(map(math.prod, _shapes(limits, bucket)))


def split_upload(upload: Any, limits: Limits, bucket: int) -> Inputs:
    parts, end = [], 0
    for shape in _shapes(limits, bucket):
        parts.append(upload[end : (end := end + math.prod(shape))].reshape(shape))
    return Inputs(*parts)


def pack_result(samples: Samples, finite: Int[Array, " sequences"]) -> Int[Array, " download"]:
    fields = samples._replace(valid=samples.valid.astype(jnp.int32))
    table = jnp.column_stack([lax.bitcast_convert_type(field, jnp.int32) for field in fields])
    return jnp.concatenate([table.ravel(), finite])


def unpack_result(
    downloads: Sequence[np.ndarray], tile: int, top: int, rows: int, sequences: int, seconds: float
) -> StepResult:
    """There is a download for each tile of rows, and each ends with the same flags."""
    size = tile * (4 + 2 * top)
    table = np.concatenate([download[:size] for download in downloads]).reshape(-1, 4 + 2 * top)[:rows]
    floats = table.view(np.float32)
    columns = table[:, 0], table[:, 1], floats[:, 2], table[:, 3], table[:, 4 : 4 + top], floats[:, 4 + top :]
    return StepResult(downloads[0][size : size + sequences], *columns, seconds)
