"""Reads the tokens that a folder declares outside tokenizer.json, in every format that transformers has used."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizers import AddedToken

from jax_engine.core import checks

# Tokens that the vocabulary lacks get their ids in this order.
STANDARD_NAMES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


@dataclass(frozen=True)
class DeclaredTokens:
    """The added and special tokens that a folder's files declare."""

    numbered: dict[int, AddedToken]  # by the id that the folder gives each
    named: dict[str, AddedToken]  # by a name such as eos_token, or a model-specific one such as eot_token
    unnamed: list[AddedToken]  # the other special tokens


def _token(stored: object, place: str, **overrides: bool) -> AddedToken:
    """Parses one stored token. A bare string is a special token. `place` says where it is stored, for errors."""
    if isinstance(stored, str):
        return AddedToken(stored, special=True)
    if isinstance(stored, dict) and isinstance(stored.get("content"), str):
        flags = {flag: stored[flag] for flag in _FLAGS if flag in stored}
        if all(isinstance(value, bool) for value in flags.values()):
            return AddedToken(stored["content"], **flags | overrides)
    raise ValueError(f"{place} must be a token's text, or an object with its content, not {checks.shown(stored)}")


def _id(stored: object, place: str) -> int:
    if not str(stored).isdecimal():
        raise ValueError(f"{place} must give each token an id, not {checks.shown(stored)}")
    return int(str(stored))


def _is_token(stored: object) -> bool:
    """Tells a token from a setting such as add_bos_token, whose name also ends in _token."""
    return isinstance(stored, str) or (isinstance(stored, dict) and "content" in stored)


def _extra_by_name(values: Mapping[str, Any]) -> dict[str, Any]:
    extra = values.get("extra_special_tokens")
    return extra if isinstance(extra, dict) else {}


def _named(values: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: value
        for key, value in values.items()
        if key in STANDARD_NAMES or (key.endswith("_token") and _is_token(value))
    }


def _model_specific_tokens(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the tokens whose names are not standard. They overrule any other token of the same name."""
    keys = (key for key in settings if key.endswith("_token") and key not in STANDARD_NAMES)
    specific = {key: settings[key] for key in keys if isinstance(settings[key], str)}
    specific |= _extra_by_name(settings)
    grouped = settings.get("model_specific_special_tokens")
    return specific or (grouped if isinstance(grouped, dict) else {})


def _listed(values: Mapping[str, Any], key: str, file: Path, **overrides: bool) -> list[AddedToken]:
    stored = values.get(key) or []
    if not isinstance(stored, list | dict):
        raise ValueError(f"{key} in {file} must be a list of tokens, not {checks.shown(stored)}")
    if isinstance(stored, dict):  # These tokens have names, and `_extra_by_name` reads them.
        return []
    return [_token(token, f"{key} in {file}", **overrides) for token in stored]


def _named_tokens(named: Mapping[str, Any], folder: Path) -> dict[str, AddedToken]:
    stored = {**dict.fromkeys(STANDARD_NAMES), **named}
    return {
        name: _token(token, f"{name} of the tokenizer in {folder}", special=True)
        for name, token in stored.items()
        if token is not None
    }


def _from_older_files(
    folder: Path, settings: Mapping[str, Any], named: Mapping[str, Any], unnamed: list[AddedToken]
) -> DeclaredTokens:
    """special_tokens_map.json overrules tokenizer_config.json on the standard names, and otherwise adds to it."""
    map_file = folder / "special_tokens_map.json"
    older = checks.json_object(map_file)
    tokens = _named_tokens(
        {**named, **_named(older), **_model_specific_tokens(settings), **_extra_by_name(older)}, folder
    )
    unnamed = unnamed + _listed(older, "extra_special_tokens", map_file, special=True)

    special = {token.content for token in unnamed} | {tokens[name].content for name in STANDARD_NAMES if name in tokens}
    ids_file = folder / "added_tokens.json"
    numbered = {
        _id(id, str(ids_file)): AddedToken(text, special=text in special, normalized=text not in special)
        for text, id in checks.json_object(ids_file).items()
    }
    has_list = any(isinstance(settings.get(key), list) for key in ("extra_special_tokens", "additional_special_tokens"))
    if not has_list and not unnamed:
        unnamed = _listed(older, "additional_special_tokens", map_file, special=True)
    return DeclaredTokens(numbered, tokens, unnamed)


def read_declared_tokens(
    folder: Path, settings: Mapping[str, Any], defaults: Mapping[str, str], stored: Mapping[int, AddedToken]
) -> DeclaredTokens:
    """`settings` is tokenizer_config.json, and `stored` holds the added tokens of tokenizer.json.

    transformers reads the older files only if the settings have no added_tokens_decoder.
    """
    file = folder / "tokenizer_config.json"
    specific = _model_specific_tokens(settings)
    named = {name: token for name, token in {**defaults, **_named(settings)}.items() if name not in specific}
    unnamed = _listed(settings, "extra_special_tokens", file) or _listed(settings, "additional_special_tokens", file)
    if (by_id := settings.get("added_tokens_decoder")) is None:
        older = _from_older_files(folder, settings, named, unnamed)
        return DeclaredTokens({**older.numbered, **stored}, older.named, older.unnamed)
    place = f"added_tokens_decoder in {file}"
    if not isinstance(by_id, dict):
        raise ValueError(f"{place} must be an object, not {checks.shown(by_id)}")
    numbered = {_id(id, place): _token(token, place) for id, token in by_id.items()}
    return DeclaredTokens(numbered, _named_tokens(named | specific, folder), unnamed)
