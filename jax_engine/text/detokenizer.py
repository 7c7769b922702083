"""Turns one sequence's tokens into text as they arrive. The cost per token does not grow with the text."""

import codecs
from collections.abc import Sequence, Set

from jax_engine.core.events import Event
from jax_engine.core.request.sampling import Sampling
from jax_engine.text.stops import StopFilter
from jax_engine.text.tokenizer import Tokenizer

_MAX_PROMPT_SEARCHED = 64  # A longer prompt is assumed to hold some text, so that no sequence has to search all of it.


class TextDecoder:
    """Decodes an answer's tokens as UTF-8. Their bytes never complete a character that the prompt left unfinished.

    Tokens in `kept` are decoded even if `skip_special` is set.
    """

    def __init__(
        self, tokenizer: Tokenizer, prompt: Sequence[int], skip_special: bool, kept: Set[int] = frozenset()
    ) -> None:
        self._tokenizer = tokenizer
        self._skip_special = skip_special
        self._kept = kept
        self._bytes_cache = tokenizer.token_bytes_cache[skip_special]
        self._unfinished = b""
        # Whether the text has begun. SentencePiece drops the leading space of a text's first token.
        self.opened = len(prompt) > _MAX_PROMPT_SEARCHED or any(map(self._bytes, reversed(prompt)))

    def push(self, token: int) -> str:
        """Returns the characters that this token completes."""
        if self.opened:
            pending = self._unfinished + (self._bytes_cache.get(token) or self._bytes(token))
        else:
            pending = self._bytes(token, opens_text=True)
            self.opened = bool(self._bytes(token))
        text, used = codecs.utf_8_decode(pending, "replace")
        self._unfinished = pending[used:]
        return text

    def flush(self) -> str:
        return self._unfinished.decode(errors="replace")

    def abandoned_by(self, token: int) -> int:
        """Counts the replacement characters that will precede this token, for pending bytes that it leaves invalid."""
        if not self._unfinished:
            return 0
        return len((self._unfinished + self._bytes(token)[:1]).decode(errors="replace")) - 1

    def _bytes(self, token: int, opens_text: bool = False) -> bytes:
        return self._tokenizer.token_bytes(token, self._skip_special and token not in self._kept, opens_text)


def answer_decoder(
    tokenizer: Tokenizer, prompt: Sequence[int], sampling: Sampling, kept: Set[int] = frozenset()
) -> TextDecoder:
    """A structured answer is decoded as if it followed the tokenizer's anchor rather than its prompt.

    After a prompt with no text, SentencePiece would drop a leading space that the grammar has already matched.
    """
    before = tokenizer.anchor if sampling.is_structured else prompt
    return TextDecoder(tokenizer, before, sampling.skip_special_tokens, kept)


class StreamDetokenizer:
    """Streams an answer's text, and holds back any end of it that could be the start of a stop string."""

    events: Sequence[Event] = ()
    reasoning_tokens = 0

    def __init__(self, tokenizer: Tokenizer, prompt: tuple[int, ...], sampling: Sampling) -> None:
        self._decoder = answer_decoder(tokenizer, prompt, sampling)
        self._stops = StopFilter.of(sampling.stop, sampling.include_stop_str_in_output)
        self._stopped = False

    def push(self, token: int, may_stop: bool) -> tuple[str, str | None]:
        """Returns the text that can be sent now, and the stop string if this token completed one."""
        text = self._decoder.push(token)
        if not self._stops:
            return text, None
        text, stop = self._stops.push(text, may_stop)
        self._stopped = stop is not None
        return text, stop

    def flush(self) -> str:
        if self._stopped:
            return ""
        return (self._stops.release() if self._stops else "") + self._decoder.flush()
