"""Presents the model's vocabulary to llguidance.

Each token's bytes come from our detokeniser, so a grammar judges exactly the text that the caller receives.
"""

from collections.abc import Set

from llguidance import LLTokenizer

from jax_engine.text.grammar.rules import SET_ITEM
from jax_engine.text.tokenizer import Tokenizer

_SPECIAL = b"\xff"  # llguidance's prefix for a special token. This byte never occurs in UTF-8.
# Forced text is tokenised again for each token, and only its first token is used, so a short prefix is enough.
_MAX_FORCED_CHARACTERS = 256


class _Vocabulary:
    """The interface that llguidance expects of a tokenizer written in Python."""

    is_tokenizer_wrapper = True
    bos_token_id = None
    special_token_ids = ()

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_token_ids: Set[int]) -> None:
        special = tokenizer.special_token_ids() | eos_token_ids
        self.tokens: list[bytes] = []
        for id, token_bytes in enumerate(tokenizer.all_token_bytes(vocab_size)):
            if id in special:
                self.tokens.append(_SPECIAL + token_bytes)
            else:
                self.tokens.append(b"" if _SPECIAL in token_bytes else token_bytes)
        # The ids that end an answer differ by request, so llguidance gets an extra EOS that no model can sample.
        self.eos_token_id = vocab_size
        self.tokens.append(_SPECIAL + b"<end of grammar>")
        self.tokens.append(_SPECIAL + SET_ITEM.encode())
        self._ids = {token_bytes: id for id, token_bytes in enumerate(self.tokens)}
        self._tokenizer = tokenizer

    def __call__(self, forced: str) -> list[int]:
        """Tokenises text that the grammar forces. It uses the tokenizer's own tokens if they have the exact bytes."""
        forced = forced[:_MAX_FORCED_CHARACTERS]
        wanted = forced.encode()
        for before in ("", "\n"):  # SentencePiece puts a space before whatever comes first.
            ids = self._tokenizer.encode(before + forced, add_special_tokens=False)
            spelt = b""
            for first in reversed(range(len(ids))):
                spelt = self.tokens[min(ids[first], self.eos_token_id)] + spelt
                if spelt == wanted:
                    return ids[first:]
        return self._longest_matches(wanted)

    def _longest_matches(self, text: bytes) -> list[int]:
        """Takes the longest token each time. This is for text that the tokenizer normalises or reads as special."""
        ids = []
        while text:
            length = next((length for length in range(len(text), 0, -1) if text[:length] in self._ids), 1)
            ids.append(self._ids.get(text[:length], self.eos_token_id))
            text = text[length:]
        return ids


def grammar_tokenizer(tokenizer: Tokenizer, vocab_size: int, eos_token_ids: Set[int]) -> LLTokenizer:
    return LLTokenizer(_Vocabulary(tokenizer, vocab_size, eos_token_ids))  # type: ignore[arg-type]
