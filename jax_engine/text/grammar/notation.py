"""Describes how a family of models writes a tool call's arguments. `arguments.py` writes the grammar for it."""

import re
from collections.abc import Mapping
from typing import Literal, NamedTuple

_KEY_CHARACTER = r"""[^\x00-\x20,:=()\[\]{}"'<>\\]"""
BARE_KEY = f"{_KEY_CHARACTER}+(?: {_KEY_CHARACTER}+)*"  # a key that needs no quotes
TAGGED_KEY = r"""[^\x00-\x20<>"'](?:[^\n<>"]*[^\x00-\x20<>"'])?"""  # a key that can stand in a tag
GEMMA_QUOTE = '<|"|>'


class Notation(NamedTuple):
    """The styles are {"at": "Oban"}, (at="Oban"), {at:<|"|>Oban<|"|>}, and tags around each key and bare value.

    The other fields are for tags. An argument is the key's opener, the key and its closer, and then the value's opener,
    the padding, the value, the padding and the value's closer.
    """

    style: Literal["json", "python", "gemma", "tags"]
    key_opener: str = ""
    key_closer: str = ""
    json_key_closer: str = ""  # If there is one, it takes the place of `key_closer` before any value but a string.
    value_opener: str = ""
    value_closer: str = ""
    padding: str = ""
    has_python_words: bool = False  # whether a whole value may also be True, False or None


def pieces(text: str, special_tokens: Mapping[str, int]) -> list[str | int]:
    """Splits a syntax's own text into plain text and the ids of special tokens."""
    pattern = "|".join(map(re.escape, sorted(special_tokens, key=len, reverse=True))) or "(?!)"
    return [special_tokens.get(piece, piece) for piece in re.split(f"({pattern})", text) if piece]
