"""Finds the character offset of each token in a prompt or an answer, for the `text_offset` of logprobs."""

from array import array
from collections.abc import Iterable, Iterator, Sequence

from jax_engine.core.pacing import pause
from jax_engine.text import pieces
from jax_engine.text.detokenizer import TextDecoder
from jax_engine.text.tokenizer import Tokenizer

_TOKENS_BETWEEN_PAUSES = 1024


class TokenOffsets:
    """For each token, the index of the character that holds its first byte, and whether it begins the text.

    A token with no text does not advance the offset. A token that begins the text has lost the leading space that
    SentencePiece gave it.
    """

    def __init__(self) -> None:
        self.offsets = array("q")
        self._opens_text = bytearray()

    def append(self, offset: int, opens_text: bool = False) -> None:
        self.offsets.append(offset)
        self._opens_text.append(opens_text)

    def __iter__(self) -> Iterator[tuple[int, bool]]:
        return zip(self.offsets, map(bool, self._opens_text), strict=True)


class OffsetDecoder:
    """Decodes tokens and records their offsets. `length` is the number of characters that come before them."""

    def __init__(self, decoder: TextDecoder, length: int = 0) -> None:
        self._decoder = decoder
        self._length = length

    def push(self, tokens: Iterable[int], places: TokenOffsets) -> str:
        parts = []
        for count, token in enumerate(tokens, 1):
            places.append(self._length + self._decoder.abandoned_by(token), not self._decoder.opened)
            parts.append(self._decoder.push(token))
            self._length += len(parts[-1])
            if count % _TOKENS_BETWEEN_PAUSES == 0:
                pause()
        return "".join(parts)


def decode_with_offsets(tokenizer: Tokenizer, tokens: Sequence[int], places: TokenOffsets) -> str:
    """Decodes a whole text, special tokens included, and appends its tokens' offsets to `places`."""
    decoder = TextDecoder(tokenizer, (), skip_special=False)
    return OffsetDecoder(decoder).push(tokens, places) + decoder.flush()


def find_offsets(tokenizer: Tokenizer, text: str, tokens: Sequence[int], places: TokenOffsets) -> None:
    """Appends to `places` the offsets of the tokens that `text` was encoded as.

    Decoding the tokens would not give this text back, since a tokenizer may normalise, strip and add characters.
    """
    offsets = (
        pieces.context_start(start) + first
        for start, end in pieces.spans(tokenizer.encode_piece, text)
        for first, _ in pieces.read_span(tokenizer.token_spans, text, start, end)
    )
    for token, offset in zip(tokens, offsets, strict=True):
        has_lost_space = tokenizer.token_text(token).startswith(" ") and not text.startswith(" ", offset)
        places.append(offset, has_lost_space)
