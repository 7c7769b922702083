"""What the engine sends back, and how a choice's updates add up to its whole answer."""

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from jax_engine.core.checks import InvalidRequestError

FinishReason = Literal["stop", "length", "abort", "error"]
NOT_FINITE = "the model computed a value that is not finite"


class Score(NamedTuple):
    """A token's logprob and its rank from 1, with the best (id, logprob) alternatives at that position."""

    token: int
    logprob: float
    rank: int
    top: tuple[tuple[int, float], ...]


class Update(NamedTuple):
    """What is new in one choice of one request. Each choice gets exactly one that has a finish reason, its last."""

    request_id: int
    choice: int
    cached_tokens: int
    token_ids: Sequence[int] = ()
    text: str = ""
    scores: Sequence[Score] = ()
    prompt_scores: Sequence[Score] | None = None  # From the prompt's second token on. It comes with the first token.
    finish_reason: FinishReason | None = None
    stop_reason: int | str | None = None  # the stop token, the stop string or the error's message
    draft_steps: int = 0  # The last update has the choice's totals.
    drafted: int = 0
    accepted: int = 0
    scheduled_at: float | None = None  # It also has when the request first ran, by time.monotonic.
    refusal: InvalidRequestError | None = None  # The error, if it is the caller's, as when no token is allowed.


def join(updates: Sequence[Update]) -> Update:
    """One choice's consecutive updates as a single one."""
    return updates[-1]._replace(
        token_ids=[token for update in updates for token in update.token_ids],
        text="".join(update.text for update in updates),
        scores=[score for update in updates for score in update.scores],
        prompt_scores=updates[0].prompt_scores,
    )


def join_by_choice(updates: Iterable[Update]) -> list[Update]:
    """One update for each choice, in the order of the requests and their choices."""
    choices: dict[tuple[int, int], list[Update]] = {}
    for update in updates:
        choices.setdefault((update.request_id, update.choice), []).append(update)
    return [join(choices[choice]) for choice in sorted(choices)]
