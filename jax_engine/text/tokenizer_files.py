"""Reads a folder's tokenizer as transformers does."""

import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers
from tokenizers import AddedToken, processors

from jax_engine.core import checks
from jax_engine.text.declared_tokens import DeclaredTokens, read_declared_tokens
from jax_engine.text.tokenizer_classes import TokenizerClass, choose_class

logger = logging.getLogger(__name__)


class TokenizerFiles(NamedTuple):
    """What a folder's tokenizer files hold."""

    backend: tokenizers.Tokenizer
    named_tokens: dict[str, str]  # by a name such as eos_token. Each is also a variable of the chat template.
    templates: dict[str, str]  # by name


def _templates(folder: Path, settings: Mapping[str, Any]) -> dict[str, str]:
    """Reads the chat templates by name. If there is any template file, those in the settings are ignored."""
    files = {"default": folder / "chat_template.jinja"}
    files |= {file.stem: file for file in sorted(folder.glob("additional_chat_templates/*.jinja"))}
    if templates := {name: file.read_text(encoding="utf-8-sig") for name, file in files.items() if file.is_file()}:
        return templates
    source = folder / "tokenizer_config.json"
    # A multimodal checkpoint may keep its only template in its processor's file.
    if not settings.get("chat_template") and (folder / "chat_template.json").is_file():
        source = folder / "chat_template.json"
        settings = checks.json_object(source)
    stored = settings.get("chat_template") or {}
    if isinstance(stored, str):
        return {"default": stored}
    if isinstance(stored, list) and all(isinstance(entry, dict) for entry in stored):
        stored = {str(entry.get("name")): entry.get("template") for entry in stored}
    if not isinstance(stored, dict) or not all(isinstance(template, str) for template in stored.values()):
        raise ValueError(f"chat_template in {source} is malformed")
    return stored


def _stored_tokenizer(name: str, file: Path) -> tokenizers.Tokenizer:
    if not file.exists():
        raise ValueError(f"{name} has no tokenizer.json; set `tokenizer` to a model or folder that has one")
    try:
        return tokenizers.Tokenizer.from_str(file.read_text(encoding="utf-8-sig"))
    except Exception as error:  # The library raises no narrower type.
        raise ValueError(f"{file} is not a valid tokenizer: {error}") from error


def _default_tokens(stored: tokenizers.Tokenizer, chosen: TokenizerClass | None) -> dict[str, str]:
    """Returns the default named tokens, leaving out any that the vocabulary lacks: the model has never seen it."""
    defaults = {"pad_token": stored.padding["pad_token"]} if stored.padding else {}
    defaults |= chosen.default_tokens if chosen else {}
    return {name: text for name, text in defaults.items() if stored.token_to_id(text) is not None}


def _add_tokens(backend: tokenizers.Tokenizer, declared: DeclaredTokens) -> None:
    """Adds the declared tokens. A numbered one overrules an existing token's flags; others are added only if new."""
    present = backend.get_added_tokens_decoder().values()
    tokens = [token for _, token in sorted(declared.numbered.items())]
    named = {token.content for token in declared.named.values()}
    for token in tokens:
        if token.content in named:
            token.special = True
    known = {token.content for token in [*present, *tokens]}
    tokens += [token for token in [*declared.named.values(), *declared.unnamed] if token.content not in known]
    backend.add_tokens(tokens)


def _report_moved_tokens(name: str, backend: tokenizers.Tokenizer, declared: DeclaredTokens) -> None:
    moved = {id: token.content for id, token in declared.numbered.items() if backend.token_to_id(token.content) != id}
    if moved:
        id, text = min(moved.items())
        message = "%s declares %r as token %d, but its id is %s, as in transformers; %d declared ids differ in all"
        logger.warning(message, name, text, id, backend.token_to_id(text), len(moved))


def _apply_class_tokens(chosen: TokenizerClass, backend: tokenizers.Tokenizer, declared: DeclaredTokens) -> None:
    if chosen.resets_special_tokens:
        special = [*declared.named.values(), *declared.unnamed]
        backend.add_tokens([AddedToken(token.content, special=True) for token in special])
    if chosen.frames:
        # A template cannot spell a token that holds a space or a colon, so each goes by its name.
        named = [
            {"id": name, "ids": [backend.token_to_id(token.content)], "tokens": [token.content]}
            for name, token in declared.named.items()
        ]
        known = {"$A", "$B", *declared.named}
        single, pair = ([part for part in frame.split() if part.split(":")[0] in known] for frame in chosen.frames)
        backend.post_processor = processors.TemplateProcessing(single=single, pair=pair, special_tokens=named)


def read_tokenizer(name: str, folder: Path) -> TokenizerFiles:
    settings = checks.json_object(folder / "tokenizer_config.json")
    stored = _stored_tokenizer(name, folder / "tokenizer.json")
    chosen = choose_class(stored, settings, checks.json_object(folder / "config.json"))
    defaults = _default_tokens(stored, chosen)
    declared = read_declared_tokens(folder, settings, defaults, stored.get_added_tokens_decoder())

    backend = chosen.rebuild(stored, settings) if chosen else stored
    backend.no_truncation()
    backend.no_padding()
    backend.encode_special_tokens = bool(settings.get("split_special_tokens"))
    _add_tokens(backend, declared)
    _report_moved_tokens(name, backend, declared)
    if chosen:
        _apply_class_tokens(chosen, backend, declared)
    named = {key: token.content for key, token in declared.named.items()}
    return TokenizerFiles(backend, named, _templates(folder, settings))


def read_response_template(folder: Path) -> str | None:
    """Returns the checkpoint's own description of its answers as JSON, if it has one."""
    template = checks.json_object(folder / "tokenizer_config.json").get("response_template")
    return json.dumps(template) if template else None
