"""The dense product, with a quantised matrix's inputs rounded as docs/quantization.md says the native kernels do."""

import jax.numpy as jnp
import numpy as np

from jax_engine.kernels.cpu.backend import CpuBackend
from jax_engine.kernels.quantized import Quantized, column_values

WITH_32_BIT_SUMS = {"avx512_vnni", "avx512_bf16", "neon_dotprod"}
FRACTIONS = 1024  # The step of a 16-bit sum is a whole number of these parts of its run's largest step.


def steps_with_headroom(runs, nudge):
    """A 16-bit sum takes the first two of every four inputs in half a run, or the last two."""
    pairs = runs.reshape(*runs.shape[:-1], 2, 4, 2, 2)  # [half, four, first or last, neighbour]
    within = {"axis": (-3, -1), "keepdims": True}
    alone_or_paired = jnp.maximum(jnp.abs(pairs), jnp.abs(pairs.sum(-1, keepdims=True))).max(**within)
    least = jnp.maximum(alone_or_paired / 127, jnp.abs(pairs).sum(**within) / 251)
    least = jnp.broadcast_to(least, pairs.shape).reshape(runs.shape)
    fraction = jnp.maximum(least.max(-1, keepdims=True), 1e-30) / FRACTIONS
    return jnp.clip(jnp.ceil(least / fraction + nudge * FRACTIONS / 127), 1, FRACTIONS) * fraction


def rounded_product(inputs, matrix, nudge=0):
    """Stands in for `dense._product` with integer weights. `nudge` moves each input by that part of a step first."""
    if not isinstance(matrix, Quantized):
        return inputs @ matrix.T
    order = np.arange(matrix.columns) if matrix.order is None else matrix.order
    runs = inputs.at[..., order].get(mode="fill", fill_value=0).reshape(*inputs.shape[:-1], -1, 32)
    if matrix.bits == 8 and CpuBackend.from_environment().instruction_set not in WITH_32_BIT_SUMS:
        steps = steps_with_headroom(runs, nudge)
    else:
        steps = jnp.maximum(jnp.abs(runs).max(-1, keepdims=True), 1e-30) / 127
    return (jnp.round(runs / steps + nudge) * steps).reshape(*inputs.shape[:-1], -1) @ column_values(matrix).T
