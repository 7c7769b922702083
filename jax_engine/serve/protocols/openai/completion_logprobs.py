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
from jax_engine.text.offsets import Places, PlacingDecoder, decode_and_place, find_and_place
from jax_engine.text.tokenizer import Tokenizer


class Echo(NamedTuple):
    """A prompt as each of its choices repeats it."""

    text: str
    places: Places  # of its tokens, if their logprobs are wanted


def echo_of(
    tokenizer: Tokenizer, tokens: Sequence[int], text: str | None, has_added_tokens: bool, is_scored: bool
) -> Echo:
    """`text` is the caller's, if the tokens are all of it. A BOS and the like that were added to it take no room."""
    before, after = tokenizer.added_around if has_added_tokens else ((), ())
    own = tokens[len(before) : len(tokens) - len(after)]
    places = Places()
    for _ in before:
        places.append(0)
    if text is None:
        text = decode_and_place(tokenizer, own, places)
    elif is_scored:
        find_and_place(tokenizer, text, own, places)
    for _ in after:
        places.append(len(text))
    return Echo(text, places)


class ChoiceLogprobs:
    """A token that begins beyond the text so far waits for that text, since a stop string may yet cut it off."""

    def __init__(
        self, tokenizer: Tokenizer, request: Request, echoed: int, count: int, name: Callable[[int, bool], str]
    ) -> None:
        """`echoed` characters come first. `count` best tokens are listed, by a `name` that takes `opens_text`."""
        self._prompt, self._count, self._name = request.prompt, count, name
        decoder = TextDecoder(tokenizer, request.prompt, request.sampling.skip_special_tokens)
        decoder.opened |= request.sampling.is_structured  # as the engine decodes it
        self._decoder = PlacingDecoder(decoder, echoed)
        self._length = echoed
        self._waiting_places = Places()
        self._waiting_scores: list[TokenLogprobs] = []

    def push(self, update: Update, echo: Echo | None) -> Json:
        """Its lists are made as they are read. `echo` comes with a choice's first update."""
        places, waited = self._waiting_places, self._waiting_scores
        self._decoder.push(update.token_ids, places)
        self._length = length = self._length + len(update.text)
        ready = len(places.offsets) if update.finish_reason else bisect_right(places.offsets, length)
        self._waiting_places = Places()
        for place in islice(places, ready, None):
            self._waiting_places.append(*place)
        self._waiting_scores = [] if update.finish_reason else [*waited, *update.logprobs][ready:]
        prompt_logprobs = update.prompt_logprobs if echo else None

        def all_places() -> Iterator[tuple[int, bool]]:
            return chain(echo.places if echo and prompt_logprobs is not None else (), islice(places, ready))

        def scores() -> Iterator[TokenLogprobs | None]:
            """Nothing predicts the prompt's first token."""
            of_prompt = () if prompt_logprobs is None else chain([None], prompt_logprobs)
            return chain(of_prompt, islice(chain(waited, update.logprobs), ready))

        tokens = chain(
            () if prompt_logprobs is None else self._prompt, (score.token for score in waited), update.token_ids
        )
        return {
            "tokens": (self._name(token, opens) for (_, opens), token in zip(all_places(), tokens, strict=False)),
            "text_offset": (min(offset, length) for offset, _ in all_places()),
            "token_logprobs": (score and floored(score.logprob) for score in scores()),
            "top_logprobs": (
                score and self._top(score, opens) for (_, opens), score in zip(all_places(), scores(), strict=True)
            ),
        }

    def _top(self, score: TokenLogprobs, opens_text: bool) -> dict[str, float]:
        """Best first, so of two tokens that decode alike the better one stays."""
        top: dict[str, float] = {}
        for token, logprob in (*score.top[: self._count], (score.token, score.logprob)):
            top.setdefault(self._name(token, opens_text), floored(logprob))
        return top
