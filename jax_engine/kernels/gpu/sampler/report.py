"""A row's logprob, rank and top logprobs. One block finds them, and reads only the splits with high peaks."""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from jax_engine.kernels.gpu.launch import Ref
from jax_engine.kernels.gpu.sampler.reductions import NO_ID, best, for_each_chosen, least
from jax_engine.kernels.gpu.sampler.rows import LARGEST, bits_of, depths_below
from jax_engine.kernels.gpu.sampler.splits import LogitRefs, VocabularySplits

_NO_LIMIT = 2**31 - 1


@dataclass(frozen=True)
class Distribution:
    """The distribution that a row reports. Tokens rank by their logits, and among equals the lowest id comes first."""

    splits: VocabularySplits
    logits: LogitRefs
    row: Int[Array, ""]
    peaks: Float[Array, " splits"]
    peak: Float[Array, ""]
    total: Float[Array, ""]
    inverse_temperature: Float[Array, ""] | float = 1.0
    limit: Int[Array, ""] | int = _NO_LIMIT  # on the bits of the depths that the filters keep

    def logprob(self, logit: Float[Array, ""]) -> Float[Array, ""]:
        depth = depths_below(self.peak, logit, self.inverse_temperature)
        return jnp.where(bits_of(depth) <= self.limit, -depth - jnp.log(self.total), -jnp.inf)

    def rank(self, token: Int[Array, ""], logit: Float[Array, ""]) -> Int[Array, ""]:
        def add(split: Array, rank: Array) -> Array:
            logits = self.logits.read(self.splits, self.row, split)
            is_ahead = jnp.where(self.splits.ids(split) < token, logits >= logit, logits > logit)
            return rank + is_ahead.astype(jnp.int32).sum()

        return for_each_chosen(self.splits.per_split.places(), self.peaks >= logit, add, jnp.int32(1))

    def list_best(self, count: int, top_ids: Ref, top_logprobs: Ref) -> None:
        """Lists the top tokens. Each round takes the best one that is left, from the split that has it.

        Masked tokens count as -LARGEST, so that they too are listed only once. A split with none left has -inf.
        """
        splits = self.splits
        places = splits.per_split.places()

        def take(place: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            peaks_left, last_logit, last_token = state
            logit, split = best(peaks_left, places)
            ids = splits.ids(split)
            logits = jnp.maximum(self.logits.read(splits, self.row, split), -LARGEST)
            logits = jnp.where(splits.owned(split), logits, -jnp.inf)
            is_tied = logits == logit
            last_tied_token = jnp.where(logit == last_logit, last_token, -1)
            token = least(jnp.where(is_tied & (ids > last_tied_token), ids, NO_ID))
            top_ids[place] = token
            top_logprobs[place] = self.logprob(jnp.where(logit > -LARGEST, logit, -jnp.inf))
            is_left = (logits < logit) | (is_tied & (ids > token))
            peak_left = jnp.where(is_left, logits, -jnp.inf).max()
            return jnp.where(places == split, peak_left, peaks_left), logit, token

        peaks = jnp.where(places < splits.count, jnp.maximum(self.peaks, -LARGEST), -jnp.inf)
        lax.fori_loop(0, count, take, (peaks, jnp.float32(jnp.inf), jnp.int32(0)))
