"""The causal, depthwise convolution over tokens. A weight's last tap multiplies the token itself.

`convolve_sequence` is differentiable, so the dense model uses it too. The pool is [slots, taps - 1, channels], with the
oldest input first.
"""

from collections.abc import Sequence
from functools import reduce
from itertools import accumulate

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from jax_engine.kernels.indices import checked_index
from jax_engine.kernels.interface import ConvolutionActivation, Fusion, StateBatch
from jax_engine.kernels.xla.layers import fuse
from jax_engine.kernels.xla.recurrent import read_states


def _weigh(
    window: Sequence[Float[Array, "*tokens channels"]],
    weight: Float[Array, "channels taps"],
    bias: Float[Array, " channels"] | None,
    activation: ConvolutionActivation,
) -> Float[Array, "*tokens channels"]:
    """`window` holds the inputs that each tap multiplies."""
    total = reduce(jnp.add, (inputs * weight[:, tap] for tap, inputs in enumerate(window)))
    (outputs,) = fuse([total if bias is None else total + bias], Fusion(activation))
    return outputs


def convolve_sequence(
    inputs: Float[Array, "*batch tokens channels"],
    weight: Float[Array, "channels taps"],
    bias: Float[Array, " channels"] | None,
    activation: ConvolutionActivation,
) -> Float[Array, "*batch tokens channels"]:
    """The outputs of whole sequences, whose inputs before the first token are zeros."""
    tokens = inputs.shape[-2]
    taps = weight.shape[1]
    padded = jnp.pad(inputs.astype(jnp.float32), [(0, 0)] * (inputs.ndim - 2) + [(taps - 1, 0), (0, 0)])
    window = [padded[..., tap : tap + tokens, :] for tap in range(taps)]
    return _weigh(window, weight, bias, activation).astype(inputs.dtype)


def convolve(
    inputs: tuple[Float[Array, "tokens _channels"], ...],
    weights: tuple[Float[Array, "_channels taps"], ...],
    biases: tuple[Float[Array, " _channels"], ...],
    activation: ConvolutionActivation,
    pool: Float[Array, "slots kept channels"],
    batch: StateBatch,
) -> tuple[tuple[Float[Array, "tokens _channels"], ...], Float[Array, "slots kept channels"]]:
    """`Backend.convolve`, for all tokens at once."""
    joined = jnp.concatenate(inputs, axis=1).astype(jnp.float32)
    slots, kept, _ = pool.shape
    tokens = jnp.arange(len(joined))
    owner = jnp.searchsorted(batch.starts[1:], tokens, side="right", method="compare_all")
    sequence, live = checked_index(owner, len(batch.reads))
    offsets = tokens - batch.starts[sequence]
    states = read_states(pool, batch.reads)

    def inputs_before(distance: int) -> Array:
        row, in_state = checked_index(kept + offsets - distance, kept)
        return jnp.where(in_state[:, None], states[sequence, row], jnp.roll(joined, distance, axis=0))

    window = [*map(inputs_before, range(kept, 0, -1)), joined]
    outputs = _weigh(window, jnp.concatenate(weights), jnp.concatenate(biases) if biases else None, activation)
    writes, writes_in_range = checked_index(batch.writes, slots)
    outputs = jnp.where(writes_in_range[:, None], outputs, jnp.nan)
    # A token that keeps no state is sent past the pool's end, where the scatter drops it.
    targets = jnp.where(live & (writes > 0), writes, slots)
    pool = pool.at[targets].set(jnp.stack(window, axis=1)[:, 1:], mode="drop")
    parts = jnp.split(outputs.astype(inputs[0].dtype), list(accumulate(part.shape[1] for part in inputs[:-1])), axis=1)
    return tuple(parts), pool
