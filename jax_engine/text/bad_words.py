"""Bans the last token of each bad word wherever the answer ends with its other tokens."""

from array import array
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from jax_engine.core.config import Limits
from jax_engine.text.tokenizer import Tokenizer


@dataclass
class _Ending:
    """A node of the trie of the words' beginnings, read backwards. Its bans are the bits to clear in a mask's words."""

    longer: dict[int, "_Ending"] = field(default_factory=dict)  # by the token before
    bans: tuple[np.ndarray, np.ndarray] | None = None


class BadWords:
    def __init__(self, tokenizer: Tokenizer, words: Iterable[str], limits: Limits) -> None:
        bans: dict[tuple[int, ...], dict[int, int]] = defaultdict(lambda: defaultdict(int))
        for word in words:
            for space in ("", " "):
                ids = tokenizer.encode(space + word.lstrip(), add_special_tokens=False)
                if not ids:
                    raise ValueError("each item of bad_words must have a token beside its leading spaces")
                if ids[-1] < limits.vocab_size:
                    bans[tuple(ids[:-1])][ids[-1] >> 5] |= 1 << (ids[-1] & 31)
        self.token_bits = limits.token_bits
        self.root = _Ending()
        for beginning, bits in bans.items():
            ending = self.root
            for token in reversed(beginning):
                ending = ending.longer.setdefault(token, _Ending())
            ending.bans = np.array(list(bits)), np.array(list(bits.values()), np.uint32)


@dataclass(frozen=True)
class BadWordsConstraint:
    words: BadWords
    prompt_length: int

    def allowed(self, tokens: "array[int]", position: int) -> np.ndarray:
        mask = self.words.token_bits.copy()
        ending: _Ending | None = self.words.root
        while ending:
            if ending.bans:
                mask[ending.bans[0]] &= ~ending.bans[1]
            position -= 1
            ending = ending.longer.get(tokens[position]) if position >= self.prompt_length else None
        return mask

    def forced(self, tokens: "array[int]") -> list[int]:
        return []

    def rewind(self, length: int) -> None:
        """It keeps nothing of the sequence."""
