"""The layouts of a step's one upload and one download, each a flat int32 array."""

import math
from collections.abc import Sequence
from functools import cache
from itertools import accumulate
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Int

from jax_engine.core.config import Limits
from jax_engine.core.plan import ROW, StepPlan, StepResult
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


@cache
def _layout(bucket: int, seats: int, pages: int) -> list[tuple[slice, tuple[int, ...]]]:
    """Where each of `Inputs` lies, and its shape."""
    sequences = min(bucket, seats)
    shapes = [*[(bucket,)] * 5, (bucket, 3 + ROW.itemsize // 4), (sequences + 1,), (sequences, pages)]
    bounds = list(accumulate(map(math.prod, shapes), initial=0))
    return list(zip(map(slice, bounds, bounds[1:]), shapes, strict=True))


def upload_size(limits: Limits, bucket: int) -> int:
    return _layout(bucket, limits.max_num_seqs, limits.pages_per_sequence)[-1][0].stop


def split_upload(upload: Any, limits: Limits, bucket: int) -> Inputs:
    layout = _layout(bucket, limits.max_num_seqs, limits.pages_per_sequence)
    return Inputs._make([upload[cut].reshape(shape) for cut, shape in layout])


def pack_result(samples: Samples, finite: Int[Array, " sequences"]) -> Int[Array, " download"]:
    fields = samples._replace(valid=samples.valid.astype(jnp.int32))
    table = jnp.column_stack([lax.bitcast_convert_type(field, jnp.int32) for field in fields])
    return jnp.concatenate([table.ravel(), finite])


def unpack_result(downloads: Sequence[np.ndarray], plan: StepPlan, tile: int, top: int, seconds: float) -> StepResult:
    """There is a download for each tile of rows, and each ends with the same flags."""
    size, rows, sequences = tile * (4 + 2 * top), len(plan.rows.tokens), len(plan.page_counts)
    table = np.concatenate([download[:size] for download in downloads]).reshape(-1, 4 + 2 * top)[:rows]
    floats = table.view(np.float32)
    columns = table[:, 0], table[:, 1], floats[:, 2], table[:, 3], table[:, 4 : 4 + top], floats[:, 4 + top :]
    return StepResult(downloads[0][size : size + sequences], *columns, seconds)
