"""A model's tokenizer, with the part of transformers' interface that vLLM's callers use."""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from jax_engine.core import checks
from jax_engine.text.chat_template import Message, render, takes_tools
from jax_engine.text.tokenizer_files import read_tokenizer

_SURROGATE = re.compile("[\ud800-\udfff]")

# Byte-level BPE spells a printable byte as itself, and the others as the characters from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(code): byte for code, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)), 0x100)
}


def _spelt_bytes(spelling: str) -> bytes | None:
    """The bytes of a token that holds part of a character, which the library will only give as text."""
    if match := re.fullmatch("<0x([0-9A-Fa-f]{2})>", spelling):
        return bytes.fromhex(match[1])
    return bytes(_BYTE_OF[letter] for letter in spelling) if set(spelling) <= _BYTE_OF.keys() else None


class Tokenizer:
    def __init__(self, name: str, folder: Path) -> None:
        self._backend, self._special, self._templates = read_tokenizer(name, folder)
        ids = {key: self._backend.token_to_id(token) for key, token in self._special.items()}
        self.anchor = tuple(self.encode("a", add_special_tokens=False))  # stands for whatever text a token follows
        self.pieces: tuple[dict[int, bytes], ...] = ({}, {})  # `token_bytes` so far, by `skip_special_tokens`
        self.name_or_path = name
        self.chat_template = self._templates.get("default")
        self.bos_token_id: int | None = ids.get("bos_token")
        self.eos_token_id: int | None = ids.get("eos_token")
        self.pad_token_id: int | None = ids.get("pad_token")

    def get_vocab(self) -> dict[str, int]:
        return self._backend.get_vocab()

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        if not isinstance(text, str) or _SURROGATE.search(text):
            raise ValueError(f"text must be a string of valid Unicode, not {checks.shown(text)}")
        # Unlike `encode`, the batch call lets other threads run.
        return self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids

    def decode(self, token_ids: int | Iterable[int], skip_special_tokens: bool = False) -> str:
        given = checks.plain(token_ids)
        listed = list(given) if isinstance(given, Iterable) else [given]
        ids = checks.token_ids("token_ids", listed, 2**32, checks.INT64_MAX)
        return self._backend.decode(ids, skip_special_tokens=skip_special_tokens)

    def token_bytes(self, token: int, skip_special_tokens: bool, opens_text: bool = False) -> bytes:
        """What a token adds to a text's UTF-8. SentencePiece drops the space of the token that opens the text."""
        known = {} if opens_text else self.pieces[skip_special_tokens]
        if token not in known:
            before = () if opens_text else self.anchor
            opening = self.decode(before, skip_special_tokens)
            known[token] = self._bytes(token, self.decode([*before, token], skip_special_tokens).removeprefix(opening))
        return known[token]

    def all_token_bytes(self, count: int) -> list[bytes]:
        """`token_bytes` of the ids below `count`, special tokens included, and several times as fast."""
        opening, decode = self.decode(self.anchor), partial(self._backend.decode, skip_special_tokens=False)
        return [self._bytes(token, decode([*self.anchor, token]).removeprefix(opening)) for token in range(count)]

    def special_token_ids(self) -> set[int]:
        return {id for id, token in self._backend.get_added_tokens_decoder().items() if token.special}

    def _bytes(self, token: int, text: str) -> bytes:
        is_partial = "\N{REPLACEMENT CHARACTER}" in text
        return (is_partial and _spelt_bytes(self._backend.id_to_token(token) or "")) or text.encode()

    def token_text(self, token: int) -> str:
        return self.token_bytes(token, skip_special_tokens=False).decode(errors="replace")

    def template_for(self, tools: bool) -> str | None:
        return self._templates.get("tool_use", self.chat_template) if tools else self.chat_template

    def apply_chat_template(
        self,
        conversation: Sequence[Message],
        tools: Sequence[Mapping[str, Any]] | None = None,
        *,
        chat_template: str | None = None,
        add_generation_prompt: bool = False,
        continue_final_message: bool = False,
        tokenize: bool = True,
        **variables: Any,
    ) -> Any:
        """The conversation's token ids, or its text if `tokenize` is false. Other keywords go to the template."""
        source = chat_template or self.template_for(bool(tools))
        if not source:
            raise ValueError(f"{self.name_or_path} has no chat template; pass chat_template, or use a plain prompt")
        if not isinstance(source, str) or "{" not in source:
            raise ValueError(f"chat_template must be the text of a Jinja template, not {checks.shown(source)}")
        if tools and not takes_tools(source):
            raise ValueError("tools were given, but the chat template has no place for them")
        known = {"documents": None, **self._special, "tools": tools, **variables}
        text = render(source, conversation, known, add_generation_prompt, continue_final_message)
        # The template writes its own special tokens, so adding them again would double the BOS.
        return self.encode(text, add_special_tokens=False) if tokenize else text
