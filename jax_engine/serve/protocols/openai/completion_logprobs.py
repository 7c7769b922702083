"""The `logprobs` of a completion's choice, whose `text_offset` is an index into that choice's text."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice
from typing import NamedTuple

from jax_engine.core.request.types import Request
from jax_engine.core.updates import TokenLogprobs, Update
from jax_engine.serve.protocols.bodies import Json
from jax_engine.serve.protocols.logprobs import floored
from jax_engine.text.detokenizer import TextDecoder
from jax_engine.text.offsets import OffsetDecoder, TokenOffsets, decode_with_offsets, find_offsets
from jax_engine.text.tokenizer import Tokenizer


class Echo(NamedTuple):
    """A prompt as each of its choices repeats it."""

    text: str
    places: TokenOffsets  # of its tokens, if their logprobs are wanted


def echo_of(
    tokenizer: Tokenizer, tokens: Sequence[int], text: str | None, has_added_tokens: bool, has_logprobs: bool
) -> Echo:
    """`text` is the caller's prompt, or None if it was ids or may have been truncated.

    Tokens that the tokenizer added, such as a BOS, take no room in the text.
    """
    before, after = tokenizer.added_special_tokens if has_added_tokens else ((), ())
    text_tokens = tokens[len(before) : len(tokens) - len(after)]
    places = TokenOffsets()
    for _ in before:
        places.append(0)
    if text is None:
        text = decode_with_offsets(tokenizer, text_tokens, places)
    elif has_logprobs:
        find_offsets(tokenizer, text, text_tokens, places)
    for _ in after:
        places.append(len(text))
    return Echo(text, places)


class ChoiceLogprobs:
    """Builds one choice's `logprobs`, an update at a time.

    A token that begins beyond the text sent so far is held back until that text is sent, since a stop string may yet
    cut it off.
    """

    def __init__(
        self, tokenizer: Tokenizer, request: Request, echoed: int, count: int, name: Callable[[int, bool], str]
    ) -> None:
        """The choice's text begins with `echoed` characters of its prompt.

        Each position lists its `count` best tokens, spelt by `name(token, opens_text)`.
        """
        self._prompt = request.prompt
        self._count = count
        self._name = name
        decoder = TextDecoder(tokenizer, request.prompt, request.sampling.skip_special_tokens)
        decoder.opened |= request.sampling.is_structured  # as the engine decodes it
        self._decoder = OffsetDecoder(decoder, echoed)
        self._length = echoed
        self._held_places = TokenOffsets()
        self._held_logprobs: list[TokenLogprobs] = []

    def push(self, update: Update, echo: Echo | None) -> Json:
        """The `logprobs` of one update, whose lists are lazy iterators. `echo` comes with a choice's first update."""
        places = self._held_places
        held = self._held_logprobs
        self._decoder.push(update.token_ids, places)
        self._length = length = self._length + len(update.text)
        ready = len(places.offsets) if update.finish_reason else bisect_right(places.offsets, length)
        self._held_places = TokenOffsets()
        for place in islice(places, ready, None):
            self._held_places.append(*place)
        self._held_logprobs = [] if update.finish_reason else [*held, *update.logprobs][ready:]
        prompt_logprobs = update.prompt_logprobs if echo else None

        def all_places() -> Iterator[tuple[int, bool]]:
            return chain(echo.places if echo and prompt_logprobs is not None else (), islice(places, ready))

        def all_logprobs() -> Iterator[TokenLogprobs | None]:
            """Nothing predicts the prompt's first token."""
            of_prompt = () if prompt_logprobs is None else chain([None], prompt_logprobs)
            return chain(of_prompt, islice(chain(held, update.logprobs), ready))

        prompt_tokens = () if prompt_logprobs is None else self._prompt
        tokens = chain(prompt_tokens, (position.token for position in held), update.token_ids)
        return {
            "tokens": (self._name(token, opens) for (_, opens), token in zip(all_places(), tokens, strict=False)),
            "text_offset": (min(offset, length) for offset, _ in all_places()),
            "token_logprobs": (position and floored(position.logprob) for position in all_logprobs()),
            "top_logprobs": (
                position and self._top(position, opens)
                for (_, opens), position in zip(all_places(), all_logprobs(), strict=True)
            ),
        }

    def _top(self, position: TokenLogprobs, opens_text: bool) -> dict[str, float]:
        """Best first, so of two tokens that decode alike the better one stays."""
        top: dict[str, float] = {}
        for token, logprob in (*position.top[: self._count], (position.token, position.logprob)):
            top.setdefault(self._name(token, opens_text), floored(logprob))
        return top
