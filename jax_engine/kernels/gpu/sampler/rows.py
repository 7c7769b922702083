"""Each row's sampling options, as one table that XLA builds in one launch."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from jax_engine.kernels.gpu.launch import Ref
from jax_engine.kernels.interface import SamplingOptions
from jax_engine.kernels.noise import quick_gumbel, row_keys, token_bits

# How a row gets its token. DRAWN has no filter, MIN_P has only min-p, and SEARCHED has top-k or top-p. The kernels
# compare kinds by order.
PADDING, GIVEN, GREEDY, DRAWN, MIN_P, SEARCHED = range(6)

LARGEST = float(jnp.finfo(jnp.float32).max)
_NEAREST_BIN = 2.0**-8  # Depths below this share the histogram's first bin.
# The table holds int32 bits, so a field that is not listed here is read as an integer.
_FLOAT_FIELDS = ("inverse_temperature", "top_p", "repetition_penalty", "presence_penalty", "frequency_penalty")


class RowOptions(NamedTuple):
    """One row's options, as the kernels read them from the table.

    A token's depth is how far its logit lies below the row's peak, divided by the temperature. Every filter keeps the
    tokens down to some depth. No depth is negative, so depths order as their bits do, and a limit on them is an
    integer.
    """

    kind: Array
    inverse_temperature: Array  # 1 if the token is not drawn
    min_p_limit: Array  # the bits of the greatest depth that min-p keeps; without min-p, of the largest float
    histogram_origin: Array  # the bits of the depth at which the histogram's bins begin
    top_k: Array
    top_p: Array
    first_key: Array
    second_key: Array
    given_token: Array
    wants_logprobs: Array
    bias_count: Array
    prompt_length: Array
    history_length: Array
    repetition_penalty: Array
    presence_penalty: Array
    frequency_penalty: Array

    @classmethod
    def read(cls, table: Ref, row: Array) -> "RowOptions":
        fields = {name: table[row, column] for column, name in enumerate(cls._fields)}
        return cls(**fields | {name: lax.bitcast_convert_type(fields[name], jnp.float32) for name in _FLOAT_FIELDS})

    def depths(self, logits: Array, peak: Float[Array, ""]) -> Array:
        return depths_below(peak, logits, self.inverse_temperature)

    def noise(self, ids: Int[Array, " size"]) -> Float[Array, " size"]:
        return quick_gumbel(token_bits(ids, self.first_key.astype(jnp.uint32), self.second_key.astype(jnp.uint32)))


def depths_below(peak: Float[Array, ""], logits: Array, inverse_temperature: Array | float) -> Array:
    """`abs` clears the sign of a zero or a NaN."""
    return jnp.abs((peak - logits) * inverse_temperature)


def bits_of(values: Array) -> Array:
    return lax.bitcast_convert_type(values, jnp.int32)


def tabulate(options: SamplingOptions, live: Int[Array, ""]) -> Int[Array, "rows fields"]:
    kind = jnp.where(options.min_p > 0, MIN_P, DRAWN)
    kind = jnp.where((options.top_k > 0) | (options.top_p < 1), SEARCHED, kind)
    kind = jnp.where(options.temperature == 0, GREEDY, kind)
    kind = jnp.where(options.is_given > 0, GIVEN, kind)
    kind = jnp.where(jnp.arange(len(kind)) < live, kind, PADDING)
    inverse_temperature = 1 / jnp.where(kind >= DRAWN, options.temperature, 1)
    first_key, second_key = row_keys(options)
    columns = RowOptions(
        kind=kind,
        inverse_temperature=inverse_temperature,
        min_p_limit=jnp.minimum(jnp.abs(jnp.log(jnp.where(kind >= MIN_P, options.min_p, 0))), LARGEST),
        # The k-th token's logit is the same at any temperature, so top-k's bins are fixed in logits.
        histogram_origin=_NEAREST_BIN * jnp.where(options.top_k > 0, inverse_temperature, 1),
        first_key=first_key,
        second_key=second_key,
        **{name: getattr(options, name) for name in RowOptions._fields if name in options._fields},
    )
    return jnp.stack([bits_of(column) for column in columns], axis=1)
