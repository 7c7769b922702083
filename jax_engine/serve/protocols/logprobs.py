"""Logprobs for JSON replies. JSON has no infinity, so they have a floor."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain

from jax_engine.core.updates import TokenLogprobs
from jax_engine.serve.protocols.bodies import Json

LOGPROB_FLOOR = -9999.0


def floored(logprob: float) -> float:
    return logprob if logprob > LOGPROB_FLOOR else LOGPROB_FLOOR


def ranked(position: TokenLogprobs) -> dict[int, tuple[float, int]]:
    """The logprob and rank of the chosen token, and then of the best ones."""
    best = {token: (floored(logprob), rank) for rank, (token, logprob) in enumerate(position.top, 1)}
    return {position.token: (floored(position.logprob), position.rank)} | best


def prompt_logprobs(
    positions: Iterable[TokenLogprobs] | None, text: Callable[[int], str | None]
) -> Iterator[Json | None] | None:
    """vLLM's `prompt_logprobs`. Nothing predicts the first token."""

    def as_entries(position: TokenLogprobs) -> Json:
        return {
            str(token): {"logprob": logprob, "rank": rank, "decoded_token": text(token)}
            for token, (logprob, rank) in ranked(position).items()
        }

    return None if positions is None else chain([None], map(as_entries, positions))
