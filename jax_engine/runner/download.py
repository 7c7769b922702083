"""The layout of a step's one download, a flat int32 array. The device writes and the host reads it by name.

It holds a record for each row of the tile, and then a flag for each sequence that says whether its tokens were finite.
"""

from collections.abc import Sequence
from functools import cache

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Int

from jax_engine.core.plan import StepPlan, StepResult
from jax_engine.kernels.interface import Samples


@cache
def _record(top_count: int) -> np.dtype:
    """One row's fields, named as in `Samples`. Every value takes one word."""
    return np.dtype(
        [
            ("tokens", np.int32),
            ("valid", np.int32),
            ("logprobs", np.float32),
            ("ranks", np.int32),
            ("top_ids", np.int32, (top_count,)),
            ("top_logprobs", np.float32, (top_count,)),
        ]
    )


def pack_result(samples: Samples, finite: Int[Array, " sequences"], top_count: int) -> Int[Array, " download"]:
    """Runs on the device."""
    fields = samples._replace(valid=samples.valid.astype(jnp.int32))._asdict()
    columns = [lax.bitcast_convert_type(fields[name], jnp.int32) for name in _record(top_count).names or ()]
    return jnp.concatenate([jnp.column_stack(columns).ravel(), finite])


def unpack_result(
    downloads: Sequence[np.ndarray], plan: StepPlan, tile_rows: int, top_count: int, seconds: float
) -> StepResult:
    """Runs on the host. There is a download for each tile of rows, and each ends with the same flags."""
    record = _record(top_count)
    flags_start = tile_rows * record.itemsize // 4
    words = np.concatenate([download[:flags_start] for download in downloads])
    rows = np.frombuffer(words, record, count=len(plan.rows.tokens))
    return StepResult(
        finite=downloads[0][flags_start : flags_start + len(plan.page_counts)],
        tokens=rows["tokens"],
        valid=rows["valid"],
        logprobs=rows["logprobs"],
        ranks=rows["ranks"],
        top_ids=rows["top_ids"],
        top_logprobs=rows["top_logprobs"],
        seconds=seconds,
    )
