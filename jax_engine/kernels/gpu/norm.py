"""The residual addition and the norm after it, with a block for each row.

XLA takes one launch for the norm and another for the updated inputs, so it reads both operands twice, dead rows too,
and it chooses the order of its sums for each bucket. Here the bucket is only the grid's size.
"""

from functools import partial, reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Float, Int

from jax_engine.kernels.gpu.card import Card
from jax_engine.kernels.gpu.launch import Ref, launch
from jax_engine.kernels.gpu.warps import WARPS, Strips, synchronize
from jax_engine.kernels.interface import Normalization
from jax_engine.kernels.xla.backend import XlaBackend

_MOST_THREADS = 4  # With more, a lane would have only 64 registers.


class _Operands(NamedTuple):
    inputs: Ref
    update: Ref | None
    weight: Ref
    bias: Ref | None


def _mean(strips: Strips, windows: list[Array], sums: Ref) -> Array:
    sums[lax.axis_index("thread")] = strips.sum(windows)
    synchronize()
    parts = [reduce(jnp.add, [sums[part, warp] for warp in range(WARPS)]) for part in range(strips.parts)]
    return reduce(jnp.add, parts) * (1 / (strips.parts * WARPS * strips.columns))


def _kernel(strips: Strips, kind: Normalization, live: Ref, given: _Operands, outputs: list[Ref], sums: Ref) -> None:
    row, part = lax.axis_index("row"), lax.axis_index("thread")
    is_live = row < live[0]
    weights = strips.load(given.weight.at[part])
    biases = None if given.bias is None else strips.load(given.bias.at[part])
    synchronize()  # Without it, ptxas starts those loads only when the inputs have come, and the row waits twice.

    @pl.when(is_live)
    def _() -> None:
        values = strips.load(given.inputs.at[row, part])
        if given.update is not None:
            updates = strips.load(given.update.at[row, part])
            values = [value + update * kind.update_scale for value, update in zip(values, updates, strict=True)]
            strips.store(outputs[1].at[row, part], values)
        if kind.centred:
            mean = _mean(strips, values, sums.at[0])
            values = [value - mean for value in values]
        scale = lax.rsqrt(_mean(strips, [value * value for value in values], sums.at[1]) + kind.epsilon)
        gains = [weight + kind.weight_offset for weight in weights] if kind.weight_offset else weights
        values = [value * scale * gain for value, gain in zip(values, gains, strict=True)]
        if biases is not None:
            values = [value + bias for value, bias in zip(values, biases, strict=True)]
        strips.store(outputs[0].at[row, part], values)


@partial(jax.jit, static_argnames=("card", "kind"))
def normalize(
    card: Card,
    inputs: Float[Array, "rows *heads width"],
    update: Float[Array, "rows *heads width"] | None,
    weight: Float[Array, " width"],
    bias: Float[Array, " width"] | None,
    kind: Normalization,
    live: Int[Array, ""],
) -> tuple[Float[Array, "rows *heads width"], Float[Array, "rows *heads width"]]:
    rows, *heads, width = inputs.shape
    if heads or width % WARPS:  # A head is too small to fill a block.
        return XlaBackend().norm(inputs, update, weight, bias, kind, live)
    strips = Strips.of(width, inputs.dtype, _MOST_THREADS)
    given = jax.tree.map(
        lambda array: array.reshape(*array.shape[:-1], *strips.shape), _Operands(inputs, update, weight, bias)
    )
    output = jax.ShapeDtypeStruct(given.inputs.shape, inputs.dtype)
    ((normed, *updated),) = launch(
        partial(_kernel, strips, kind),
        card,
        name="norm",
        grid={"row": rows},
        outputs=[[output] if update is None else [output, output]],
        scratch=[plgpu.SMEM((2, strips.parts, WARPS), jnp.float32)],
        threads=strips.parts,
        unsafe_no_auto_barriers=True,
    )(live.reshape(1), given)
    return normed.reshape(inputs.shape), updated[0].reshape(inputs.shape) if updated else inputs
