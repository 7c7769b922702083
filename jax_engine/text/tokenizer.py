"""A model's tokenizer, as the engine uses it. `transformers_tokenizer.py` adds what users' scripts expect of one."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers
from tokenizers import normalizers

from jax_engine.core import checks
from jax_engine.core.checks import InvalidRequestError
from jax_engine.media.processors.processor import Markers
from jax_engine.text.chat_template import ChatInput, RenderedChat, render, sample_frames, validated_messages
from jax_engine.text.history.images import TaggedImages
from jax_engine.text.history.probes import image_roles
from jax_engine.text.markers import MarkerEncoder, copy_tokenizer, marker_ids
from jax_engine.text.messages import Message
from jax_engine.text.template_program import TextLimit
from jax_engine.text.tokenizer_files import read_response_template, read_tokenizer

_SURROGATE = re.compile("[\ud800-\udfff]")
_CHARACTERS_SEARCHED_AT_ONCE = 2**18
_TEMPLATES_KEPT = 4
# The tokenizers library caches the first words that each thread tokenises, for ever. Its default of 10,000 words can
# take 40 MiB, and a tenth as many save nearly as much time.
_CACHED_WORDS = 1024
# Qwen3's template reads a user message inside these tags as a tool's result.
_RESULT_TAGS = ("<tool_response>", "</tool_response>")

# Byte-level BPE spells a printable byte as itself, and the others as the characters from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(code): byte for code, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)), 0x100)
}


def _spelt_bytes(spelling: str) -> bytes | None:
    """Returns the bytes of a token that holds part of a character, which `decode` would give as U+FFFD."""
    if match := re.fullmatch("<0x([0-9A-Fa-f]{2})>", spelling):
        return bytes.fromhex(match[1])
    return bytes(_BYTE_OF[letter] for letter in spelling) if set(spelling) <= _BYTE_OF.keys() else None


def is_unicode(text: str) -> bool:
    """Searches for surrogates a part at a time, so that other threads can run in between."""
    starts = range(0, len(text), _CHARACTERS_SEARCHED_AT_ONCE)
    return not any(_SURROGATE.search(text, start, start + _CHARACTERS_SEARCHED_AT_ONCE) for start in starts)


def check_unicode(field: str, text: object) -> None:
    """Refuses a string that holds half of a surrogate pair, which the tokenizers library cannot take."""
    if not isinstance(text, str) or not (text.isascii() or is_unicode(text)):
        raise InvalidRequestError(field, f"{field} must be a string of valid Unicode, not {checks.shown(text)}")


def _added_around(backend: tokenizers.Tokenizer) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Returns the special tokens that the tokenizer adds before a text, and those that it adds after."""
    encoding = backend.encode("a")
    text_indices = [index for index, is_added in enumerate(encoding.special_tokens_mask) if not is_added] or [
        len(encoding)
    ]
    return tuple(encoding.ids[: text_indices[0]]), tuple(encoding.ids[text_indices[-1] + 1 :])


class PairFrame(NamedTuple):
    """The special tokens that the tokenizer puts around a pair of texts."""

    before: list[int]
    between: list[int]
    after: list[int]
    typed_between: int | None  # How many of those between have the second token type. None if no token has it.


class Tokenizer:
    """A `tokenizers.Tokenizer`, with the model's named tokens and chat templates."""

    def __init__(self, name: str, folder: Path) -> None:
        self._backend, self.named_tokens, self._templates = read_tokenizer(name, folder)
        self.response_template = read_response_template(folder)
        if hasattr(self._backend.model, "_resize_cache"):  # BPE and Unigram have one.
            self._backend.model._resize_cache(_CACHED_WORDS)
        ids = {key: self._backend.token_to_id(token) for key, token in self.named_tokens.items()}
        self.added_special_tokens = _added_around(self._backend)
        self.image_markers: Markers | None = None  # No message may spell these, even if they are not special tokens.
        self._marker_encoders: dict[str, MarkerEncoder] = {}  # by template
        tags_are_special = self.special_token_ids() & set(map(self._backend.token_to_id, _RESULT_TAGS))
        self._result_tags = () if tags_are_special else _RESULT_TAGS
        # A token is decoded after these tokens, so that it is not treated as the start of a text.
        self.anchor = tuple(self.encode("a", add_special_tokens=False))
        self.token_bytes_cache: tuple[dict[int, bytes], ...] = ({}, {})  # indexed by `skip_special_tokens`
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

    def encode_pieces(self, texts: list[str]) -> list[list[int]]:
        """Tokenises texts of valid Unicode on all the cores, and adds no special tokens."""
        return [encoding.ids for encoding in self._backend.encode_batch_fast(texts, add_special_tokens=False)]

    @cached_property
    def pair_frame(self) -> PairFrame:
        encoding = self._backend.encode("a", "a")
        ids = encoding.ids
        in_text = [index for index, is_added in enumerate(encoding.special_tokens_mask) if not is_added]
        between = slice(in_text[len(self.anchor) - 1] + 1, in_text[len(self.anchor)])
        typed_between = sum(encoding.type_ids[between]) if any(encoding.type_ids) else None
        return PairFrame(ids[: in_text[0]], ids[between], ids[in_text[-1] + 1 :], typed_between)

    def lower_case_texts(self) -> None:
        """From now on, every text is put in lower case before it is tokenised. Special tokens are found first."""
        steps = [normalizers.Lowercase(), self._backend.normalizer]
        self._backend.normalizer = normalizers.Sequence([step for step in steps if step is not None])

    def token_spans(self, text: str) -> list[tuple[int, int]]:
        """Returns the start and end of each token's characters in a piece of text."""
        return self._untrimmed.encode_batch([text])[0].offsets

    @cached_property
    def _untrimmed(self) -> tokenizers.Tokenizer:
        """A copy with no post-processor, since a post-processor may trim the spaces off the tokens' spans."""
        copy = copy_tokenizer(self._backend, {})
        copy.encode_special_tokens = self._backend.encode_special_tokens
        return copy

    def decode(self, token_ids: int | Iterable[int], skip_special_tokens: bool = False) -> str:
        plain_ids = checks.plain(token_ids)
        listed = list(plain_ids) if isinstance(plain_ids, Iterable) else [plain_ids]
        ids = checks.token_ids("token_ids", listed, 2**32, checks.INT64_MAX)
        # Unlike `decode`, the batch call lets other threads run.
        return self._backend.decode_batch([ids], skip_special_tokens=skip_special_tokens)[0]

    def spelt_length(self, token_ids: Iterable[int]) -> int:
        """Estimates how many characters `decode` would return, without decoding."""
        return sum(len(self._backend.id_to_token(token) or "") for token in token_ids)

    def token_bytes(self, token: int, skip_special_tokens: bool, opens_text: bool = False) -> bytes:
        """Returns the UTF-8 bytes that a token adds to a text. SentencePiece drops the first token's leading space."""
        cache = {} if opens_text else self.token_bytes_cache[skip_special_tokens]
        if token not in cache:
            before = () if opens_text else self.anchor
            decode = partial(self._backend.decode, skip_special_tokens=skip_special_tokens)
            cache[token] = self._bytes(token, decode([*before, token]).removeprefix(decode(before)))
        return cache[token]

    def all_token_bytes(self, count: int) -> list[bytes]:
        """Returns `token_bytes` for each id below `count`, special tokens included, but several times as fast."""
        anchor_text = self.decode(self.anchor)
        decode = partial(self._backend.decode, skip_special_tokens=False)
        return [self._bytes(token, decode([*self.anchor, token]).removeprefix(anchor_text)) for token in range(count)]

    def special_token_ids(self) -> set[int]:
        return {id for id, token in self._backend.get_added_tokens_decoder().items() if token.special}

    def _bytes(self, token: int, text: str) -> bytes:
        if "\N{REPLACEMENT CHARACTER}" in text:
            return _spelt_bytes(self._backend.id_to_token(token) or "") or text.encode()
        return text.encode()

    def token_text(self, token: int, opens_text: bool = False) -> str:
        return self.token_bytes(token, False, opens_text).decode(errors="replace")

    def template_for(self, tools: bool) -> str | None:
        return self._templates.get("tool_use", self.chat_template) if tools else self.chat_template

    def marker_encoder(self, template: str) -> MarkerEncoder:
        """Returns the encoder for the conversations that this template renders."""
        if (encoder := self._marker_encoders.get(template)) is None:
            backend = self._backend
            named = self.named_tokens
            markers = marker_ids(
                backend, sample_frames(template, named), [*named.values(), *(self.image_markers or ())]
            )
            unknown = getattr(backend.model, "unk_token", None) or named.get("unk_token", "<unk>")
            encoder = MarkerEncoder(backend, markers, backend.token_to_id(unknown))
            entries = [*self._marker_encoders.items(), (template, encoder)]
            self._marker_encoders = dict(entries[-_TEMPLATES_KEPT:])
        return encoder

    def _template_of(self, chat: ChatInput) -> str:
        source = chat.template or self.template_for(bool(chat.tools))
        if not source:
            raise InvalidRequestError(
                "chat_template", f"{self.name_or_path} has no chat template; pass chat_template, or use a plain prompt"
            )
        if not isinstance(source, str) or "{" not in source:
            raise InvalidRequestError(
                "chat_template", f"chat_template must be the text of a Jinja template, not {checks.shown(source)}"
            )
        return source

    def render(self, chat: ChatInput, limit: TextLimit | None = None) -> RenderedChat:
        return render(self._template_of(chat), chat, self.named_tokens, limit, self._result_tags)

    def _render_with_placeholders(self, chat: ChatInput) -> RenderedChat:
        """An image part becomes its placeholder. It need not hold the image, which is never read."""
        markers = self.image_markers
        if not markers or not (tagged := TaggedImages(chat.messages)).parts:
            return self.render(chat)
        source = self._template_of(chat)
        messages = validated_messages(source, replace(chat, messages=tagged.messages), None)
        tagged.give_to_template(messages, image_roles(source, tuple(self.named_tokens.items()), markers.placeholder))
        return tagged.placed(self.render(replace(chat, messages=messages, validated=messages)), markers)[0]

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

        In the text, a message that spells a special token looks like that token. In the ids, it stays plain text.
        """
        chat = ChatInput(
            messages=conversation,
            tools=tools,
            template=chat_template,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            variables=variables,
        )
        prompt = self._render_with_placeholders(chat)
        if not tokenize:
            return prompt.text
        check_unicode("messages", prompt.text)
        # The template writes its own special tokens, so adding them again would double the BOS.
        encoder = self.marker_encoder(prompt.template)
        return encoder.encode(encoder.with_stand_ins(prompt.text, prompt.template_text))
