"""The part of transformers' tokenizer interface that scripts written for vLLM use. The engine needs none of it."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers.models import BPE

from jax_engine.core import checks
from jax_engine.core.checks import InvalidRequestError
from jax_engine.text.declared_tokens import read_declared_tokens
from jax_engine.text.tokenizer import Tokenizer
from jax_engine.text.tokenizer_classes import default_padding_side

_NO_MAX_LENGTH = int(1e30)  # transformers' value for a model that declares none
_SIDES = ("left", "right")
# The other keywords of transformers, each with the value that asks for nothing.
_NEUTRAL_OPTIONS = {
    "clean_up_tokenization_spaces": False,
    "is_split_into_words": False,
    "return_assistant_tokens_mask": False,
    "return_length": False,
    "return_offsets_mapping": False,
    "return_overflowing_tokens": False,
    "return_special_tokens_mask": False,
    "return_token_type_ids": False,
    "stride": 0,
}


class BatchEncoding(dict[str, Any]):
    """A tokenizer's result. Its keys are also its attributes."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


def _check_among(name: str, value: object, *supported: object) -> None:
    if value not in supported:
        choices = ", ".join(map(repr, supported))
        raise InvalidRequestError(name, f"{name}={checks.shown(value)} is not supported; use one of {choices}")


def _refuse_others(options: Mapping[str, Any]) -> None:
    for name, value in options.items():
        if name != "verbose" and value is not None and value != _NEUTRAL_OPTIONS.get(name):
            raise InvalidRequestError(name, f"{name}={checks.shown(value)} is not supported")


class TransformersTokenizer(Tokenizer):
    """What `LLM.get_tokenizer` returns. `pad_token`, `padding_side` and `truncation_side` may be assigned."""

    def __init__(self, name: str, folder: Path) -> None:
        super().__init__(name, folder)
        settings = checks.json_object(folder / "tokenizer_config.json")
        default_side = default_padding_side(settings, checks.json_object(folder / "config.json"))
        self.padding_side: str = settings.get("padding_side") or default_side
        self.truncation_side: str = settings.get("truncation_side") or "right"
        self.model_max_length: int = settings.get("model_max_length") or _NO_MAX_LENGTH
        self.bos_token = self.named_tokens.get("bos_token")
        self.eos_token = self.named_tokens.get("eos_token")
        self.unk_token = self.named_tokens.get("unk_token")
        self.unk_token_id = self._backend.token_to_id(self.unk_token) if self.unk_token else None
        unnamed = read_declared_tokens(folder, settings, {}, self._backend.get_added_tokens_decoder()).unnamed
        declared = [*self.named_tokens.values(), *(token.content for token in unnamed)]
        self.all_special_tokens = list(dict.fromkeys(declared))
        self.all_special_ids: list[int] = self.convert_tokens_to_ids(self.all_special_tokens)

    @property
    def pad_token(self) -> str | None:
        return None if self.pad_token_id is None else self._backend.id_to_token(self.pad_token_id)

    @pad_token.setter
    def pad_token(self, token: str | None) -> None:
        if token is not None and self._backend.token_to_id(token) is None:
            raise InvalidRequestError("pad_token", f"pad_token must be in the vocabulary, not {checks.shown(token)}")
        self.pad_token_id = None if token is None else self._backend.token_to_id(token)

    @property
    def vocab_size(self) -> int:
        """The size of the vocabulary without the tokens that were added to it. `len` counts those too."""
        return self._backend.get_vocab_size(with_added_tokens=False)

    def __len__(self) -> int:
        return self._length

    @cached_property
    def _length(self) -> int:
        return self._backend.get_vocab_size(with_added_tokens=True)

    def __call__(
        self,
        text: str | Sequence[str],
        *,
        add_special_tokens: bool = True,
        truncation: bool | str | None = None,
        max_length: int | None = None,
        return_attention_mask: bool | None = None,
        padding: bool | str = False,
        padding_side: str | None = None,
        return_tensors: str | None = None,
        **others: Any,
    ) -> BatchEncoding:
        """Returns `input_ids` and `attention_mask` for a text, or a list of each for a list of texts."""
        _refuse_others(others)
        _check_among("truncation", truncation, None, False, True, "longest_first", "only_first", "do_not_truncate")
        _check_among("padding", padding, False, True, "longest", "max_length", "do_not_pad")
        _check_among("return_tensors", return_tensors, None, "np")
        limit = self.model_max_length if max_length is None else checks.integer("max_length", max_length, 1, 2**31)
        if truncation is None:
            truncation = max_length is not None and padding is False
        keep = None if truncation in (False, "do_not_truncate") else limit
        texts: list[Any] = [text] if isinstance(text, str) else checks.items("text", text, checks.INT64_MAX)
        rows = [self._row(each, add_special_tokens, keep) for each in texts]
        masks = [[1] * len(row) for row in rows]
        if padding in (True, "longest"):
            self._pad(rows, masks, max(map(len, rows), default=0), padding_side or self.padding_side)
        elif padding == "max_length" and limit < _NO_MAX_LENGTH:
            self._pad(rows, masks, limit, padding_side or self.padding_side)
        columns = {"input_ids": rows} | ({} if return_attention_mask is False else {"attention_mask": masks})
        if not return_tensors:
            return BatchEncoding({key: rows[0] if isinstance(text, str) else rows for key, rows in columns.items()})
        if len(set(map(len, rows))) > 1:
            raise InvalidRequestError("return_tensors", "return_tensors needs rows of one length; pass padding=True")
        return BatchEncoding({key: np.array(rows, np.int64) for key, rows in columns.items()})

    def _row(self, text: str, add_special_tokens: bool, keep: int | None) -> list[int]:
        """Truncation cuts only the text's own tokens."""
        if keep is None:
            return super().encode(text, add_special_tokens)
        _check_among("truncation_side", self.truncation_side, *_SIDES)
        before, after = self.added_special_tokens if add_special_tokens else ((), ())
        ids = super().encode(text, add_special_tokens=False)
        room = min(max(keep - len(before) - len(after), 0), len(ids))
        return [*before, *(ids[:room] if self.truncation_side == "right" else ids[len(ids) - room :]), *after]

    def _pad(self, rows: list[list[int]], masks: list[list[int]], length: int, side: str) -> None:
        _check_among("padding_side", side, *_SIDES)
        if self.pad_token_id is None:
            message = "padding needs a pad token; set one, as with tokenizer.pad_token = tokenizer.eos_token"
            raise InvalidRequestError("padding", message)
        for row, mask in zip(rows, masks, strict=True):
            at = 0 if side == "left" else len(row)
            missing = length - len(row)
            row[at:at] = [self.pad_token_id] * missing
            mask[at:at] = [0] * missing

    def encode(self, text: str, add_special_tokens: bool = True, **options: Any) -> Any:
        """The `input_ids` of one text. It takes the same options as a call."""
        if not options:
            return super().encode(text, add_special_tokens)
        return self(text, add_special_tokens=add_special_tokens, **options).input_ids

    def tokenize(self, text: str, add_special_tokens: bool = False) -> list[str]:
        return list(self.convert_ids_to_tokens(self.encode(text, add_special_tokens)))

    def decode(self, token_ids: int | Iterable[int], skip_special_tokens: bool = False, **others: Any) -> str:
        if others and isinstance(self._backend.model, BPE):
            others.pop("clean_up_tokenization_spaces", None)  # transformers ignores it for such a vocabulary.
        _refuse_others(others)
        return super().decode(token_ids, skip_special_tokens)

    def batch_decode(self, sequences: Iterable[Any], skip_special_tokens: bool = False, **others: Any) -> list[str]:
        """Decodes each list of ids. As in transformers 5, a flat list is one sequence."""
        rows: list[Any] = checks.items("sequences", sequences, checks.INT64_MAX)
        if rows and np.ndim(rows[0]) == 0:
            rows = [rows]
        return [self.decode(row, skip_special_tokens, **others) for row in rows]

    def convert_ids_to_tokens(self, ids: int | Iterable[int], skip_special_tokens: bool = False) -> Any:
        """The vocabulary's spelling of an id, or of each of several. It is None for an id that has no token."""
        if not isinstance(listed := checks.plain(ids), Iterable):
            return self.convert_ids_to_tokens([checks.integer("ids", listed, 0, 2**32 - 1)])[0]
        skipped = set(self.all_special_ids) if skip_special_tokens else ()
        checked = checks.token_ids("ids", list(listed), 2**32, checks.INT64_MAX)
        return [self._backend.id_to_token(id) for id in checked if id not in skipped]

    def convert_tokens_to_ids(self, tokens: str | Iterable[str]) -> Any:
        """The id of a token, or of each of several. An unknown one gets `unk_token_id`, which may be None."""
        if isinstance(tokens, str):
            id = self._backend.token_to_id(tokens)
            return self.unk_token_id if id is None else id
        if not isinstance(tokens, Iterable):
            raise InvalidRequestError("tokens", f"tokens must be a string or strings, not {checks.shown(tokens)}")
        return [self.convert_tokens_to_ids(token) for token in tokens]

    def convert_tokens_to_string(self, tokens: Sequence[str]) -> str:
        decoder = self._backend.decoder
        return str(decoder.decode(list(tokens))) if decoder else " ".join(tokens)

    def apply_chat_template(self, conversation: Any, *arguments: Any, **options: Any) -> Any:
        """It also takes a list of conversations, and `return_dict`."""
        as_dict = options.pop("return_dict", False) and options.get("tokenize", True)
        for name in ("padding", "truncation", "max_length", "return_tensors", "return_assistant_tokens_mask"):
            _check_among(name, options.pop(name, None) or None, None)
        is_batch = isinstance(conversation, list | tuple) and conversation and isinstance(conversation[0], list | tuple)
        apply = super().apply_chat_template
        rows = [apply(each, *arguments, **options) for each in (conversation if is_batch else [conversation])]
        if not as_dict:
            return rows if is_batch else rows[0]
        masks = [[1] * len(row) for row in rows]
        return BatchEncoding(input_ids=rows if is_batch else rows[0], attention_mask=masks if is_batch else masks[0])
