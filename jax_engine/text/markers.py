"""Tokenises a rendered conversation so that only the template's own markers become special tokens."""

import re
import secrets
from collections.abc import Collection, Mapping, Set
from typing import Any

import tokenizers

from jax_engine.core.pacing import pause
from jax_engine.text.tools.formats import REASONING_PARSERS, TOOL_PARSERS

_BRACKETED = re.compile(r"[^\w\s▁].*[^\w\s▁]")
_WRITTEN_BY_MODELS = {
    *(marker for format in REASONING_PARSERS.values() for marker in format.markers),
    *(marker for format in TOOL_PARSERS.values() for marker in format.markers),
}
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_CONTEXT = 128  # characters before a marker that may decide whether the library matches it


def marker_ids(backend: tokenizers.Tokenizer, frames: str, named: Collection[str]) -> frozenset[int]:
    """The special tokens, and the other added tokens with which a template frames messages, such as DeepSeek's.

    The remaining added tokens are vocabulary that any text may use: runs of spaces, HTML tags, or Qwen's <think>.
    """
    return frozenset(
        id
        for id, token in backend.get_added_tokens_decoder().items()
        if token.special
        or token.content in named
        or (token.content in frames and _BRACKETED.fullmatch(token.content) and token.content not in _WRITTEN_BY_MODELS)
    )


def twin_of(backend: tokenizers.Tokenizer, spellings: Mapping[int, str]) -> tokenizers.Tokenizer:
    """It shares the model, has no post-processor, and may spell added tokens otherwise. Their ids may differ."""
    twin = tokenizers.Tokenizer(backend.model)
    twin.normalizer = backend.normalizer
    twin.pre_tokenizer = backend.pre_tokenizer
    twin.add_tokens(
        [
            tokenizers.AddedToken(spellings.get(id, token.content), **{flag: getattr(token, flag) for flag in _FLAGS})
            for id, token in sorted(backend.get_added_tokens_decoder().items())
        ]
    )
    return twin


class MarkerEncoder:
    """A twin of the tokenizer, in which each marker is spelt as a secret stand-in and its own spelling is plain text.

    The twin shares the model, the normaliser and the pre-tokeniser, and a stand-in has its marker's flags. So the text
    around a marker is stripped and prefixed as the tokenizer itself would do it.
    """

    def __init__(self, backend: tokenizers.Tokenizer, markers: Set[int], unknown: int | None) -> None:
        added = backend.get_added_tokens_decoder()
        secret = secrets.token_hex(12)
        spellings = {id: token.content for id, token in added.items()}
        # The outer characters stay, since a neighbour may ask whether it touches a word.
        spellings |= {id: f"{spellings[id][0]}{secret}{id:08}{spellings[id][-1]}" for id in markers}
        self._twin = twin = twin_of(backend, spellings)
        self._stand_ins = {added[id].content: spellings[id] for id in markers}
        self._depend_on_context = {
            spellings[id] for id in markers if added[id].single_word or (added[id].normalized and backend.normalizer)
        }
        longest_first = sorted(self._stand_ins, key=len, reverse=True)
        self._marker = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self._ids = {twin.token_to_id(spelling): id for id, spelling in spellings.items()}
        # A vocabulary may hold a marker as a word too. Only the unknown token is rightly made from text.
        self._words = {
            id: added[id].content for id in markers - {unknown} if backend.model.token_to_id(added[id].content) == id
        }

    def with_stand_ins(self, text: str, own: str) -> str:
        """The text to `encode`. It must never be shown to a caller."""
        parts: list[str] = []
        end = 0
        for match in self._marker.finditer(own):
            pause()
            parts.append(text[end : match.start()])
            end = match.end()
            stand_in, written = self._stand_ins[match[0]], text[match.start() : end]
            is_marker = written == match[0] and self._is_matched(stand_in, parts, text[end : end + 1])
            parts.append(stand_in if is_marker else written)
        return "".join([*parts, text[end:]])

    def encode(self, text: str) -> list[int]:
        ids = self._twin_ids(text)
        if not self._words.keys().isdisjoint(ids):
            ids = [piece for id in ids for piece in self._spelt_out(id)]
        return list(map(self._ids.get, ids, ids))

    def _spelt_out(self, id: int) -> list[int]:
        if id not in self._words:
            return [id]
        return [token.id for character in self._words[id] for token in self._twin.model.tokenize(character)]

    def _twin_ids(self, text: str) -> list[int]:
        return self._twin.encode_batch_fast([text], add_special_tokens=False)[0].ids

    def _is_matched(self, stand_in: str, parts: list[str], following: str) -> bool:
        """The library reads a marker with some flags as text if it touches a word, and then so must we."""
        if stand_in not in self._depend_on_context:
            return True
        id: Any = self._twin.token_to_id(stand_in)
        before = "".join(part[-_CONTEXT:] for part in parts[-2:])
        return self._twin_ids(before + stand_in + following).count(id) > self._twin_ids(before).count(id)
