"""What the engine sends back, and how a choice's updates add up to its whole answer."""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

from jax_engine.core.checks import InvalidRequestError

FinishReason = Literal["stop", "length", "abort", "error"]
NOT_FINITE = "the model computed a value that is not finite"


class TokenLogprobs(NamedTuple):
    """A token's logprob and its rank from 1, with the best (id, logprob) alternatives at that position."""

    token: int
    logprob: float
    rank: int
    top: tuple[tuple[int, float], ...]


class LogprobArrays(Sequence[TokenLogprobs]):
    """Many logprobs in flat arrays, which take a fifteenth of the memory of as many `TokenLogprobs`s."""

    def __init__(self) -> None:
        # A position's own token comes first, and then its alternatives. The device gives logprobs as float32.
        self._tokens = array("i")
        self._logprobs = array("f")
        self._starts = array("I", [0])
        self._ranks = array("i")

    @staticmethod
    def bytes_a_position(alternatives: int) -> int:
        return 16 + 8 * alternatives

    def append(self, score: TokenLogprobs) -> None:
        tokens, logprobs = zip((score.token, score.logprob), *score.top, strict=True)
        self._tokens.extend(tokens)
        self._logprobs.extend(logprobs)
        self._starts.append(len(self._tokens))
        self._ranks.append(score.rank)

    def __len__(self) -> int:
        return len(self._ranks)

    def __getitem__(self, index: Any) -> Any:
        at = range(len(self))[index]
        return list(map(self._score, at)) if isinstance(at, range) else self._score(at)

    def __iter__(self) -> Iterator[TokenLogprobs]:
        return map(self._score, range(len(self)))

    def _score(self, index: int) -> TokenLogprobs:
        start, end = self._starts[index], self._starts[index + 1]
        top = zip(self._tokens[start + 1 : end], self._logprobs[start + 1 : end], strict=True)
        return TokenLogprobs(self._tokens[start], self._logprobs[start], self._ranks[index], tuple(top))


class Update(NamedTuple):
    """What is new in one choice of one request. Each choice gets exactly one that has a finish reason, its last."""

    request_id: int
    choice: int
    cached_tokens: int
    token_ids: Sequence[int] = ()
    text: str = ""
    logprobs: Sequence[TokenLogprobs] = ()
    prompt_logprobs: Sequence[TokenLogprobs] | None = (
        None  # From the prompt's second token on. It comes with the first token.
    )
    finish_reason: FinishReason | None = None
    stop_reason: int | str | None = None  # the stop token, the stop string or the error's message
    draft_steps: int = 0  # The last update has the choice's totals.
    drafted: int = 0
    accepted: int = 0
    scheduled_at: float | None = None  # It also has when the request first ran, by time.monotonic.
    refusal: InvalidRequestError | None = None  # The error, if it is the caller's, as when no token is allowed.


class Answer:
    """Adds up one choice's updates as they come, in little memory."""

    def __init__(self) -> None:
        self.bytes = 0
        self._token_ids = array("i")
        self._text = bytearray()
        self._logprobs = LogprobArrays()
        self._prompt_logprobs: Sequence[TokenLogprobs] | None = None

    def add(self, update: Update) -> Update | None:
        """Returns the whole answer if this update is its last."""
        text = update.text.encode()
        self._token_ids.extend(update.token_ids)
        self._text += text
        self.bytes += 4 * len(update.token_ids) + len(text)
        for score in update.logprobs:
            self._logprobs.append(score)
            self.bytes += LogprobArrays.bytes_a_position(len(score.top))
        if update.prompt_logprobs is not None:
            self._prompt_logprobs = update.prompt_logprobs
        if not update.finish_reason:
            return None
        return update._replace(
            token_ids=self._token_ids,
            text=self._text.decode(),
            logprobs=self._logprobs,
            prompt_logprobs=self._prompt_logprobs,
        )


def join(updates: Sequence[Update]) -> Update:
    """One choice's consecutive updates as a single one."""
    return updates[-1]._replace(
        token_ids=[token for update in updates for token in update.token_ids],
        text="".join(update.text for update in updates),
        logprobs=[score for update in updates for score in update.logprobs],
        prompt_logprobs=updates[0].prompt_logprobs,
    )


def join_by_choice(updates: Iterable[Update]) -> list[Update]:
    """One update for each choice, in the order of the requests and their choices."""
    choices: dict[tuple[int, int], list[Update]] = {}
    for update in updates:
        choices.setdefault((update.request_id, update.choice), []).append(update)
    return [join(choices[choice]) for choice in sorted(choices)]
