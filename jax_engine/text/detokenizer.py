"""Turns one sequence's tokens into text as they come, at a cost a token that does not grow with the text."""

import codecs
from bisect import bisect_left
from collections.abc import Set

from jax_engine.core.sampling import Sampling
from jax_engine.text.tokenizer import Tokenizer


class StreamDetokenizer:
    """Decodes the answer's bytes as UTF-8, and holds back text for as long as it could be the start of a stop string.

    The bytes never join a character that the prompt left unfinished. `kept` tokens are never skipped.
    """

    def __init__(
        self, tokenizer: Tokenizer, prompt: tuple[int, ...], sampling: Sampling, kept: Set[int] = frozenset()
    ) -> None:
        self._tokenizer, self._skip_special, self._kept = tokenizer, sampling.skip_special_tokens, kept
        self._pieces = tokenizer.pieces[self._skip_special]
        self._opened = any(map(self._bytes, reversed(prompt)))
        self._unfinished = b""
        self._stops = sorted(sampling.stop)
        self._include_stop = sampling.include_stop_str_in_output
        self._held = ""
        self._stopped = False

    def push(self, token: int, may_stop: bool) -> tuple[str, str | None]:
        if self._opened:
            pending = self._unfinished + (self._pieces.get(token) or self._bytes(token))
        else:
            pending, self._opened = self._bytes(token, opens_text=True), bool(self._bytes(token))
        text, used = codecs.utf_8_decode(pending, "replace")
        self._unfinished = pending[used:]
        return self._until_stop(text, may_stop) if self._stops else (text, None)

    def flush(self) -> str:
        return "" if self._stopped else self._held + self._unfinished.decode(errors="replace")

    def _bytes(self, token: int, opens_text: bool = False) -> bytes:
        return self._tokenizer.token_bytes(token, self._skip_special and token not in self._kept, opens_text)

    def _until_stop(self, added: str, may_stop: bool) -> tuple[str, str | None]:
        old, text = len(self._held), self._held + added
        starts = ((text.find(stop, max(0, old - len(stop) + 1)), stop) for stop in self._stops if may_stop)
        if matches := [(start + len(stop), start, stop) for start, stop in starts if start >= 0]:
            end, start, stop = min(matches)  # the first to be complete, and of those the longest
            self._stopped = True
            return text[: end if self._include_stop else start], stop
        cut = next((at for at in range(len(text)) if self._begins_a_stop(text[at:])), len(text))
        self._held = text[cut:]
        return text[:cut], None

    def _begins_a_stop(self, text: str) -> bool:
        index = bisect_left(self._stops, text)
        return index < len(self._stops) and self._stops[index].startswith(text)
