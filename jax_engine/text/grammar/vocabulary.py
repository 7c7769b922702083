"""Our tokens as llguidance sees them. Their bytes are the detokeniser's, so a grammar judges the caller's very text."""

from collections.abc import Set

from llguidance import LLTokenizer

from jax_engine.text.tokenizer import Tokenizer

_SPECIAL = b"\xff"  # begins a special token's name, and occurs in no text
_LONGEST_SPELT = 256  # characters of forced text. It is spelt anew for each token, and only the first is used.


class _Vocabulary:
    """What llguidance asks of a tokenizer written in Python."""

    is_tokenizer_wrapper = True
    bos_token_id = None
    special_token_ids = ()

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_token_ids: Set[int]) -> None:
        special = tokenizer.special_token_ids() | eos_token_ids
        self.tokens = [
            _SPECIAL + piece if id in special else b"" if _SPECIAL in piece else piece
            for id, piece in enumerate(tokenizer.all_token_bytes(vocab_size))
        ]
        # Which ids end an answer differs by request, so llguidance gets an end of its own that no model can sample.
        self.eos_token_id = vocab_size
        self.tokens.append(_SPECIAL + b"<end of grammar>")
        self._ids = {piece: id for id, piece in enumerate(self.tokens)}
        self._tokenizer = tokenizer

    def __call__(self, forced: str) -> list[int]:
        """Spells text that continues an answer, as the tokenizer would if that gives exactly its bytes."""
        forced = forced[:_LONGEST_SPELT]
        wanted = forced.encode()
        for before in ("", "\n"):  # SentencePiece puts a space before whatever comes first.
            ids, spelt = self._tokenizer.encode(before + forced, add_special_tokens=False), b""
            for first in reversed(range(len(ids))):
                spelt = self.tokens[min(ids[first], self.eos_token_id)] + spelt
                if spelt == wanted:
                    return ids[first:]
        return self._greedy(wanted)

    def _greedy(self, text: bytes) -> list[int]:
        """For text that the tokenizer would normalise, or read as a special token."""
        ids = []
        while text:
            length = next((length for length in range(len(text), 0, -1) if text[:length] in self._ids), 1)
            ids.append(self._ids.get(text[:length], self.eos_token_id))
            text = text[length:]
        return ids


def grammar_tokenizer(tokenizer: Tokenizer, vocab_size: int, eos_token_ids: Set[int]) -> LLTokenizer:
    return LLTokenizer(_Vocabulary(tokenizer, vocab_size, eos_token_ids))  # type: ignore[arg-type]
