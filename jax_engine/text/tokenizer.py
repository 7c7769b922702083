"""A model's tokenizer, with the part of transformers' interface that vLLM's callers use."""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import tokenizers

from jax_engine.core import checks
from jax_engine.core.checks import InvalidRequestError
from jax_engine.text.chat_template import ChatInput, RenderedChat, render, sample_frames
from jax_engine.text.markers import MarkerEncoder, marker_ids, twin_of
from jax_engine.text.messages import Message
from jax_engine.text.template_program import TextLimit
from jax_engine.text.tokenizer_files import read_tokenizer

_SURROGATE = re.compile("[\ud800-\udfff]")
_SEARCHED_AT_ONCE = 2**18
_TEMPLATES_KEPT = 4
# Each thread keeps the first words that it tokenises for ever. The usual 10,000 can take 40 MiB, and save only a tenth.
_CACHED_WORDS = 256
_RESULT_TAGS = ("<tool_response>", "</tool_response>")  # Qwen3's template reads a user message in these as a result.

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


def _is_unicode(text: str) -> bool:
    """It searches in pieces, between which other threads may run."""
    starts = range(0, len(text), _SEARCHED_AT_ONCE)
    return not any(_SURROGATE.search(text, start, start + _SEARCHED_AT_ONCE) for start in starts)


def check_unicode(field: str, text: object) -> None:
    """A Python string may hold half of a surrogate pair, which the library cannot take."""
    if not isinstance(text, str) or not (text.isascii() or _is_unicode(text)):
        raise InvalidRequestError(field, f"{field} must be a string of valid Unicode, not {checks.shown(text)}")


def _added_around(backend: tokenizers.Tokenizer) -> tuple[tuple[int, ...], tuple[int, ...]]:
    encoding = backend.encode("a")
    own = [index for index, is_added in enumerate(encoding.special_tokens_mask) if not is_added] or [len(encoding)]
    return tuple(encoding.ids[: own[0]]), tuple(encoding.ids[own[-1] + 1 :])


class Tokenizer:
    def __init__(self, name: str, folder: Path) -> None:
        self._backend, self.named_tokens, self._templates = read_tokenizer(name, folder)
        if hasattr(self._backend.model, "_resize_cache"):  # BPE and Unigram have one.
            self._backend.model._resize_cache(_CACHED_WORDS)
        ids = {key: self._backend.token_to_id(token) for key, token in self.named_tokens.items()}
        self.added_around = _added_around(self._backend)  # what `add_special_tokens` puts before a text, and after it
        self._marker_encoders: dict[str, MarkerEncoder] = {}  # by template
        tags_are_special = self.special_token_ids() & set(map(self._backend.token_to_id, _RESULT_TAGS))
        self._result_tags = () if tags_are_special else _RESULT_TAGS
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
        check_unicode("text", text)
        # Unlike `encode`, the batch call lets other threads run.
        return self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids

    def encode_piece(self, text: str) -> list[int]:
        return self.encode(text, add_special_tokens=False)

    def token_spans(self, text: str) -> list[tuple[int, int]]:
        """The start and end of each token's characters in a piece of text."""
        return self._untrimmed.encode_batch([text])[0].offsets

    @cached_property
    def _untrimmed(self) -> tokenizers.Tokenizer:
        """A post-processor may trim the spaces off the spans of tokens."""
        twin = twin_of(self._backend, {})
        twin.encode_special_tokens = self._backend.encode_special_tokens
        return twin

    def decode(self, token_ids: int | Iterable[int], skip_special_tokens: bool = False) -> str:
        given = checks.plain(token_ids)
        listed = list(given) if isinstance(given, Iterable) else [given]
        ids = checks.token_ids("token_ids", listed, 2**32, checks.INT64_MAX)
        # Unlike `decode`, the batch call lets other threads run.
        return self._backend.decode_batch([ids], skip_special_tokens=skip_special_tokens)[0]

    def spelt_length(self, token_ids: Iterable[int]) -> int:
        """About how many characters `decode` would make, found without making them."""
        return sum(len(self._backend.id_to_token(token) or "") for token in token_ids)

    def token_bytes(self, token: int, skip_special_tokens: bool, opens_text: bool = False) -> bytes:
        """What a token adds to a text's UTF-8. SentencePiece drops the space of the token that opens the text."""
        known = {} if opens_text else self.pieces[skip_special_tokens]
        if token not in known:
            before = () if opens_text else self.anchor
            decode = partial(self._backend.decode, skip_special_tokens=skip_special_tokens)
            known[token] = self._bytes(token, decode([*before, token]).removeprefix(decode(before)))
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

    def token_text(self, token: int, opens_text: bool = False) -> str:
        return self.token_bytes(token, False, opens_text).decode(errors="replace")

    def template_for(self, tools: bool) -> str | None:
        return self._templates.get("tool_use", self.chat_template) if tools else self.chat_template

    def marker_encoder(self, template: str) -> MarkerEncoder:
        """What tokenises the conversations that this template has rendered."""
        if (encoder := self._marker_encoders.get(template)) is None:
            backend, named = self._backend, self.named_tokens
            markers = marker_ids(backend, sample_frames(template, named), named.values())
            unknown = getattr(backend.model, "unk_token", None) or named.get("unk_token", "<unk>")
            encoder = MarkerEncoder(backend, markers, backend.token_to_id(unknown))
            self._marker_encoders = dict([*self._marker_encoders.items(), (template, encoder)][-_TEMPLATES_KEPT:])
        return encoder

    def render(self, chat: ChatInput, limit: TextLimit | None = None) -> RenderedChat:
        source = chat.template or self.template_for(bool(chat.tools))
        if not source:
            raise InvalidRequestError(
                "chat_template", f"{self.name_or_path} has no chat template; pass chat_template, or use a plain prompt"
            )
        if not isinstance(source, str) or "{" not in source:
            raise InvalidRequestError(
                "chat_template", f"chat_template must be the text of a Jinja template, not {checks.shown(source)}"
            )
        return render(source, chat, self.named_tokens, limit, self._result_tags)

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
        """The conversation's token ids, or its text if `tokenize` is false. Other keywords go to the template.

        Only the ids tell the template's special tokens from a message that spells them.
        """
        chat = ChatInput(
            messages=conversation,
            tools=tools,
            template=chat_template,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            variables=variables,
        )
        prompt = self.render(chat)
        if not tokenize:
            return prompt.text
        check_unicode("messages", prompt.text)
        # The template writes its own special tokens, so adding them again would double the BOS.
        encoder = self.marker_encoder(prompt.template)
        return encoder.encode(encoder.with_stand_ins(prompt.text, prompt.own))
