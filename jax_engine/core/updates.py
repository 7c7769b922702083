"""What the engine sends back, and the collector that joins a choice's updates into its whole answer."""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from operator import attrgetter
from typing import Any, Literal, NamedTuple

import numpy as np

from jax_engine.core.checks import InvalidRequestError
from jax_engine.core.events import Event, EventJoiner

FinishReason = Literal["stop", "length", "abort", "error"]
NOT_FINITE = "the model computed a value that is not finite"


class TokenLogprobs(NamedTuple):
    """A token's logprob and its rank from 1, with the best (id, logprob) alternatives at that position."""

    token: int
    logprob: float
    rank: int
    top: tuple[tuple[int, float], ...]


class LogprobArrays(Sequence[TokenLogprobs]):
    """Many logprobs in flat arrays, which take a fifteenth of the memory of a list of `TokenLogprobs`."""

    def __init__(self) -> None:
        # A position's chosen token comes first, and then its alternatives. The device gives logprobs as float32.
        self._tokens = array("i")
        self._logprobs = array("f")
        self._starts = array("I", [0])
        self._ranks = array("i")

    @staticmethod
    def bytes_per_position(alternatives: int) -> int:
        return 16 + 8 * alternatives

    def append(self, position: TokenLogprobs) -> None:
        tokens, logprobs = zip((position.token, position.logprob), *position.top, strict=True)
        self._tokens.extend(tokens)
        self._logprobs.extend(logprobs)
        self._starts.append(len(self._tokens))
        self._ranks.append(position.rank)

    def __len__(self) -> int:
        return len(self._ranks)

    def __getitem__(self, index: Any) -> Any:
        selected = range(len(self))[index]  # `index` may be negative, or a slice.
        return list(map(self._at, selected)) if isinstance(selected, range) else self._at(selected)

    def __iter__(self) -> Iterator[TokenLogprobs]:
        return map(self._at, range(len(self)))

    def _at(self, index: int) -> TokenLogprobs:
        start = self._starts[index]
        end = self._starts[index + 1]
        top = zip(self._tokens[start + 1 : end], self._logprobs[start + 1 : end], strict=True)
        return TokenLogprobs(self._tokens[start], self._logprobs[start], self._ranks[index], tuple(top))


class Update(NamedTuple):
    """What is new in one choice of one request. A choice's last update, and no other, has a finish reason."""

    request_id: int
    choice: int
    cached_tokens: int
    token_ids: Sequence[int] = ()
    text: str = ""
    logprobs: Sequence[TokenLogprobs] = ()
    # They start at the prompt's second token, and come with the choice's first update.
    prompt_logprobs: Sequence[TokenLogprobs] | None = None
    finish_reason: FinishReason | None = None
    stop_reason: int | str | None = None  # the stop token, the stop string or the error's message
    # Only a chat has these two: what is new in its parsed answer, and how many of its tokens so far are reasoning.
    events: Sequence[Event] = ()
    reasoning_tokens: int = 0
    # Only a choice's last update sets the remaining fields. The first three are its totals of speculation.
    draft_steps: int = 0
    drafted: int = 0
    accepted: int = 0
    scheduled_at: float | None = None  # when the request first ran, by time.monotonic
    refusal: InvalidRequestError | None = None  # the error, if the caller caused it, such as allowing no token
    pooled: np.ndarray | None = None  # a pooling request's result, or the features of one that only encodes
    encoded_tokens: int = 0  # the image tokens that the encoder has computed for the request, in its first choice


class _OpenChoice:
    """What has arrived of a choice that has not finished."""

    __slots__ = ("cached_tokens", "events", "logprobs", "prompt_logprobs", "reasoning_tokens", "text", "token_ids")

    def __init__(self, first: Update, compact: bool) -> None:
        self.cached_tokens = first.cached_tokens
        self.prompt_logprobs = first.prompt_logprobs
        self.token_ids: array[int] | list[int] = array("i") if compact else []
        self.text = bytearray()
        self.events = EventJoiner()
        self.reasoning_tokens = 0
        self.logprobs: LogprobArrays | list[TokenLogprobs] = LogprobArrays() if compact else []

    def joined(self, request_id: int, choice: int) -> Update:
        return Update(
            request_id,
            choice,
            self.cached_tokens,
            self.token_ids,
            self.text.decode(),
            self.logprobs,
            self.prompt_logprobs,
            events=self.events.joined() or (),
            reasoning_tokens=self.reasoning_tokens,
        )


class ChoiceCollector:
    """Joins the updates of each choice, of one request or several, into one update that holds all their output."""

    def __init__(self, compact: bool = False) -> None:
        """With `compact`, token ids and logprobs are copied into flat arrays, which costs time and saves memory."""
        self.bytes = 0  # the compact size of all that was added
        self._compact = compact
        # Both are keyed by the request's id and the choice's index.
        self._open: dict[tuple[int, int], _OpenChoice] = {}
        self._finished: dict[tuple[int, int], Update] = {}

    @classmethod
    def join(cls, updates: Iterable[Update]) -> list[Update]:
        """The `choices` of a collector that has had these updates."""
        collector = cls()
        for update in updates:
            collector.add(update)
        return collector.choices()

    @property
    def num_finished(self) -> int:
        return len(self._finished)

    def add(self, update: Update) -> None:
        key = update.request_id, update.choice
        if (choice := self._open.get(key)) is None:
            choice = self._open[key] = _OpenChoice(update, self._compact)
        text = update.text.encode()
        choice.cached_tokens = update.cached_tokens
        choice.token_ids.extend(update.token_ids)
        choice.text += text
        choice.reasoning_tokens = update.reasoning_tokens
        self.bytes += 4 * len(update.token_ids) + len(text)
        if update.events:
            self.bytes += choice.events.add(update.events)
        for position in update.logprobs:
            choice.logprobs.append(position)
            self.bytes += LogprobArrays.bytes_per_position(len(position.top))
        if update.finish_reason:
            del self._open[key]
            self._finished[key] = update._replace(
                token_ids=choice.token_ids,
                text=choice.text.decode(),
                logprobs=choice.logprobs,
                prompt_logprobs=choice.prompt_logprobs,
                events=choice.events.joined() or (),
            )

    def pop(self, request_id: int, choice: int) -> Update:
        """Returns a finished choice, and forgets it."""
        return self._finished.pop((request_id, choice))

    def choices(self) -> list[Update]:
        """One update for each choice, finished or not, ordered by request and then by choice."""
        joined = self._finished | {key: choice.joined(*key) for key, choice in self._open.items()}
        return [joined[key] for key in sorted(joined)]

    def choices_by_request(self) -> list[list[Update]]:
        return [list(choices) for _, choices in groupby(self.choices(), attrgetter("request_id"))]
