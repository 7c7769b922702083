"""Logprobs as JSON, which has no infinity."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain

from jax_engine.core.updates import TokenLogprobs
from jax_engine.serve.protocols.bodies import Json

LOGPROB_FLOOR = -9999.0


def floored(logprob: float) -> float:
    return logprob if logprob > LOGPROB_FLOOR else LOGPROB_FLOOR


def ranked(score: TokenLogprobs) -> dict[int, tuple[float, int]]:
    """The logprob and rank of the chosen token, and then of the best ones."""
    best = {token: (floored(logprob), rank) for rank, (token, logprob) in enumerate(score.top, 1)}
    return {score.token: (floored(score.logprob), score.rank)} | best


def prompt_logprobs(
    scores: Iterable[TokenLogprobs] | None, text: Callable[[int], str | None]
) -> Iterator[Json | None] | None:
    """vLLM's `prompt_logprobs`. Nothing predicts the first token."""

    def position(score: TokenLogprobs) -> Json:
        return {
            str(token): {"logprob": logprob, "rank": rank, "decoded_token": text(token)}
            for token, (logprob, rank) in ranked(score).items()
        }

    return None if scores is None else chain([None], map(position, scores))
