"""Tokenises a rendered chat so that a message cannot forge a special token.

A marker is a token that gives a chat its structure, such as <|im_start|>. A tokenizer turns its spelling into that
token wherever it appears, even inside a user's message. So we tokenise chats with a copy of the tokenizer in which each
marker is spelt as a random secret string, its stand-in. The markers that the template wrote (`authored.py` knows which)
are replaced by their stand-ins. Any other keeps its spelling, which the copy reads as plain text.
"""

import re
import secrets
from collections.abc import Collection, Mapping, Set
from typing import Any

import tokenizers

from jax_engine.core.pacing import pause
from jax_engine.text.tools.formats import INLINE_MARKERS

_BRACKETED = re.compile(r"[^\w\s▁].*[^\w\s▁]")
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_CONTEXT_CHARACTERS = 128  # This many characters before a marker may decide whether the tokenizer matches it.


def marker_ids(backend: tokenizers.Tokenizer, frames: str, named: Collection[str]) -> frozenset[int]:
    """Finds the special tokens, and the other added tokens that a template puts around messages, as DeepSeek's does.

    `frames` is a sample of what the template writes around messages, and `named` holds tokens such as the BOS and EOS.
    The remaining added tokens are vocabulary that any text may use: runs of spaces, HTML tags, or Qwen's <think>.
    """

    def frames_messages(text: str) -> bool:
        return text in frames and bool(_BRACKETED.fullmatch(text)) and text not in INLINE_MARKERS

    return frozenset(
        id
        for id, token in backend.get_added_tokens_decoder().items()
        if token.special or token.content in named or frames_messages(token.content)
    )


def copy_tokenizer(backend: tokenizers.Tokenizer, spellings: Mapping[int, str]) -> tokenizers.Tokenizer:
    """Returns a tokenizer that shares this one's model and has no post-processor.

    `spellings` gives new spellings to added tokens, by id. An added token's id may be different in the copy.
    """
    copy = tokenizers.Tokenizer(backend.model)
    copy.normalizer = backend.normalizer
    copy.pre_tokenizer = backend.pre_tokenizer
    copy.add_tokens(
        [
            tokenizers.AddedToken(spellings.get(id, token.content), **{flag: getattr(token, flag) for flag in _FLAGS})
            for id, token in sorted(backend.get_added_tokens_decoder().items())
        ]
    )
    return copy


class MarkerEncoder:
    """Tokenises rendered chats with a copy of the tokenizer in which each marker is spelt as its stand-in.

    The copy shares the model, the normaliser and the pre-tokeniser, and a stand-in has its marker's flags. So the text
    around a marker is stripped and prefixed exactly as the original tokenizer would do it.
    """

    def __init__(self, backend: tokenizers.Tokenizer, markers: Set[int], unknown_id: int | None) -> None:
        added = backend.get_added_tokens_decoder()
        secret = secrets.token_hex(12)
        spellings = {id: token.content for id, token in added.items()}
        # A stand-in keeps its marker's first and last characters, since a neighbouring token with the `single_word`
        # flag matches only if it does not touch a word.
        spellings |= {id: f"{spellings[id][0]}{secret}{id:08}{spellings[id][-1]}" for id in markers}
        self._copy = copy_tokenizer(backend, spellings)
        self._stand_ins = {added[id].content: spellings[id] for id in markers}
        self._depend_on_context = {
            spellings[id] for id in markers if added[id].single_word or (added[id].normalized and backend.normalizer)
        }
        longest_first = sorted(self._stand_ins, key=len, reverse=True)
        self._marker = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self._original_ids = {self._copy.token_to_id(spelling): id for id, spelling in spellings.items()}
        # A marker may also be in the model's base vocabulary, where plain text could still produce it. `encode` splits
        # such a token into characters. The unknown token is left alone, since text rightly produces it.
        self._markers_in_vocabulary = {
            id: added[id].content for id in markers - {unknown_id} if backend.model.token_to_id(added[id].content) == id
        }

    def with_stand_ins(self, text: str, template_text: str) -> str:
        """Replaces the template's markers by their stand-ins, for `encode`. Never show the result to a caller."""
        parts: list[str] = []
        end = 0
        for match in self._marker.finditer(template_text):
            pause()
            parts.append(text[end : match.start()])
            end = match.end()
            stand_in = self._stand_ins[match[0]]
            written = text[match.start() : end]
            is_marker = written == match[0] and self._is_matched(stand_in, parts, text[end : end + 1])
            parts.append(stand_in if is_marker else written)
        return "".join([*parts, text[end:]])

    def encode(self, text: str) -> list[int]:
        ids = self._copy_ids(text)
        if not self._markers_in_vocabulary.keys().isdisjoint(ids):
            ids = [token for id in ids for token in self._spelt_out(id)]
        return list(map(self._original_ids.get, ids, ids))

    def _spelt_out(self, id: int) -> list[int]:
        if id not in self._markers_in_vocabulary:
            return [id]
        return [
            token.id for character in self._markers_in_vocabulary[id] for token in self._copy.model.tokenize(character)
        ]

    def _copy_ids(self, text: str) -> list[int]:
        return self._copy.encode_batch_fast([text], add_special_tokens=False)[0].ids

    def _is_matched(self, stand_in: str, parts: list[str], following: str) -> bool:
        """Whether the tokenizer would match the marker here. Some flags make it plain text if it touches a word."""
        if stand_in not in self._depend_on_context:
            return True
        id: Any = self._copy.token_to_id(stand_in)
        before = "".join(part[-_CONTEXT_CHARACTERS:] for part in parts[-2:])
        return self._copy_ids(before + stand_in + following).count(id) > self._copy_ids(before).count(id)
