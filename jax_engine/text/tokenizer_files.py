"""Reads a folder's tokenizer as transformers does."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers

from jax_engine.core import checks
from jax_engine.text.chat_template import SPECIAL_TOKENS


class TokenizerFiles(NamedTuple):
    backend: tokenizers.Tokenizer
    named_tokens: dict[str, str]  # such as eos_token. Each is a variable of the chat template.
    templates: dict[str, str]  # by name


def _templates(folder: Path, settings: Mapping[str, Any]) -> dict[str, str]:
    if (file := folder / "chat_template.jinja").exists():
        return {"default": file.read_text(encoding="utf-8-sig")}
    stored = settings.get("chat_template") or []
    if isinstance(stored, str):
        return {"default": stored}
    try:
        return {entry["name"]: entry["template"] for entry in stored}
    except (TypeError, KeyError) as error:
        raise ValueError(f"chat_template in {folder / 'tokenizer_config.json'} is malformed") from error


def read_tokenizer(name: str, folder: Path) -> TokenizerFiles:
    settings = checks.json_object(folder / "special_tokens_map.json")
    settings |= checks.json_object(folder / "tokenizer_config.json")
    file = folder / "tokenizer.json"
    if not file.exists():
        raise ValueError(f"{name} has no tokenizer.json; set `tokenizer` to a model or folder that has one")
    try:
        backend = tokenizers.Tokenizer.from_str(file.read_text(encoding="utf-8-sig"))
    except Exception as error:  # The library raises no narrower type.
        raise ValueError(f"{file} is not a valid tokenizer: {error}") from error
    backend.no_truncation()
    backend.no_padding()
    stored = {key: settings.get(key) for key in SPECIAL_TOKENS}
    spelt = {key: token.get("content") if isinstance(token, dict) else token for key, token in stored.items()}
    named = {key: token for key, token in spelt.items() if isinstance(token, str)}
    return TokenizerFiles(backend, named, _templates(folder, settings))
