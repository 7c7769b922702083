"""A row's logprob, rank and best alternatives. One block finds them, and reads only splits whose peaks are high."""

from collections.abc import Callable
from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from jax_engine.kernels.gpu.launch import Ref
from jax_engine.kernels.gpu.sampler.rows import LARGEST
from jax_engine.kernels.gpu.sampler.splits import Splits
from jax_engine.kernels.gpu.sampler.vectors import NO_ID, best, each_chosen


@dataclass(frozen=True)
class Ranking:
    """A row's tokens in order: the highest logit first, and among equals the lowest id."""

    splits: Splits
    read: Callable[[Array], Float[Array, " size"]]  # a split's logits
    peaks: Float[Array, " splits"]

    def rank(self, token: Int[Array, ""], logit: Float[Array, ""]) -> Int[Array, ""]:
        def add(split: Array, rank: Array) -> Array:
            logits = self.read(split)
            is_ahead = (logits > logit) | ((logits == logit) & (self.splits.ids(split) < token))
            return rank + is_ahead.astype(jnp.int32).sum()

        return each_chosen(self.splits.shares.places(), self.peaks >= logit, add, jnp.int32(1))

    def list_best(self, count: int, ids: Ref, logprobs: Ref, logprob_of: Callable[[Array], Array]) -> None:
        """Each round takes the best token that is left from the split that has it.

        Masked tokens count as -LARGEST, so that they too are listed once each. A split with none left has -inf.
        """
        splits = self.splits
        places = splits.shares.places()

        def take(place: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            peaks_left, last_logit, last_id = state
            logit, split = best(peaks_left, places)
            split_ids = splits.ids(split)
            logits = jnp.where(splits.owned(split), jnp.maximum(self.read(split), -LARGEST), -jnp.inf)
            is_tied = logits == logit
            token = jnp.where(
                is_tied & (split_ids > jnp.where(logit == last_logit, last_id, -1)), split_ids, NO_ID
            ).min()
            ids[place] = token
            logprobs[place] = logprob_of(jnp.where(logit > -LARGEST, logit, -jnp.inf))
            is_left = (logits < logit) | (is_tied & (split_ids > token))
            return jnp.where(places == split, jnp.where(is_left, logits, -jnp.inf).max(), peaks_left), logit, token

        peaks = jnp.where(places < splits.count, jnp.maximum(self.peaks, -LARGEST), -jnp.inf)
        lax.fori_loop(0, count, take, (peaks, jnp.float32(jnp.inf), jnp.int32(0)))
