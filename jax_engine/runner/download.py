"""The layout of a step's one download, a flat int32 array."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Int

from jax_engine.core.plan import StepPlan, StepResult
from jax_engine.kernels.interface import Samples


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
