"""Turns one sequence's tokens into text as they come, at a cost a token that does not grow with the text."""

from bisect import bisect_left

from jax_engine.core.sampling import Sampling
from jax_engine.text.tokenizer import Tokenizer

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"
_CONTEXT_TOKENS = 4  # A token's text depends on its neighbours, and a character has at most four bytes.


class _TokenDecoder:
    """Decodes a short window of tokens, and gives the part of its text that the newest one added."""

    def __init__(self, tokenizer: Tokenizer, prompt: tuple[int, ...], skip_special_tokens: bool) -> None:
        self._tokenizer = tokenizer
        self._skip = skip_special_tokens
        self._pending: list[int] = []
        self._context: list[int] = []
        self._known = ""
        # The context must be whole characters, or the answer's first bytes could join the prompt's last.
        for start in range(-1, -_CONTEXT_TOKENS - 1, -1):
            if self._set_context(list(prompt[start:])):
                break

    def _set_context(self, tokens: list[int]) -> bool:
        text = self._tokenizer.decode(tokens, self._skip)
        whole = bool(text) and not text.endswith(_UNFINISHED)
        if whole:
            self._context, self._known = tokens, text
        return whole

    def _added_by(self, tokens: list[int]) -> str:
        text = self._tokenizer.decode(self._context + tokens, self._skip)
        # Byte fallback turns a whole run of bytes into replacement characters if any of them is invalid.
        return text[len(self._known) :] if text.startswith(self._known) else self._tokenizer.decode(tokens, self._skip)

    def push(self, token: int) -> str:
        self._pending.append(token)
        text = self._added_by(self._pending)
        if not text.endswith(_UNFINISHED):
            self._set_context(self._pending)
            self._pending = []
            return text
        # Only the last character can still be completed. Give out what lies before a clean cut in a long run.
        for cut in range(len(self._pending) - _CONTEXT_TOKENS, 0, -1)[:_CONTEXT_TOKENS]:
            settled, rest = self._added_by(self._pending[:cut]), self._pending[cut:]
            if settled + self._tokenizer.decode(rest, self._skip) == text:
                self._context, self._known, self._pending = [], "", rest
                return settled
        return ""

    def flush(self) -> str:
        text, self._pending = self._added_by(self._pending), []
        return text


class StreamDetokenizer:
    """Holds back text for as long as it could be the start of a stop string."""

    def __init__(self, tokenizer: Tokenizer, prompt: tuple[int, ...], sampling: Sampling) -> None:
        self._decoder = _TokenDecoder(tokenizer, prompt, sampling.skip_special_tokens)
        self._stops = sorted(sampling.stop)
        self._include_stop = sampling.include_stop_str_in_output
        self._held = ""
        self._stopped = False

    def push(self, token: int, may_stop: bool) -> tuple[str, str | None]:
        old, text = len(self._held), self._held + self._decoder.push(token)
        starts = ((text.find(stop, max(0, old - len(stop) + 1)), stop) for stop in self._stops if may_stop)
        if matches := [(start + len(stop), start, stop) for start, stop in starts if start >= 0]:
            end, start, stop = min(matches)  # the first to be complete, and of those the longest
            self._stopped = True
            return text[: end if self._include_stop else start], stop
        cut = next((at for at in range(len(text) if self._stops else 0) if self._begins_a_stop(text[at:])), len(text))
        self._held = text[cut:]
        return text[:cut], None

    def flush(self) -> str:
        return "" if self._stopped else self._held + self._decoder.flush()

    def _begins_a_stop(self, text: str) -> bool:
        index = bisect_left(self._stops, text)
        return index < len(self._stops) and self._stops[index].startswith(text)
