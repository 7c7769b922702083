"""Renders a conversation with a model's Jinja template, in a sandbox. Messages are data to it, never template code."""

import json
import os
import secrets
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from jax_engine.core.checks import INT64_MAX, items, shown

Message = Mapping[str, Any]

SPECIAL_TOKENS = ("bos_token", "eos_token", "pad_token", "unk_token", "sep_token", "cls_token", "mask_token")
_RESERVED = {
    *SPECIAL_TOKENS,
    *("messages", "tools", "add_generation_prompt", "continue_final_message"),
    *("self", "conversation", "chat_template", "tokenize"),  # the other arguments of `apply_chat_template`
}


class _GenerationTag(Extension):
    """Templates mark the assistant's text with {% generation %} for training. Here the tag does nothing."""

    tags = {"generation"}  # noqa: RUF012 (Jinja's own declaration)

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which is not what the models were trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


@lru_cache(maxsize=16)
def _compile(source: str) -> jinja2.Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(raise_exception=_refuse, strftime_now=lambda format: datetime.now().strftime(format))
    return environment.from_string(source)


def load_template(name: str, given: Any) -> str:
    """The text of a template that compiles, from that text or from its file."""
    source = Path(given).read_text(encoding="utf-8-sig") if os.path.isfile(given) else str(given)
    if "{" not in source:
        raise ValueError(f"{name} {shown(given)} is neither a Jinja template nor a file that holds one")
    try:
        _compile(source)
    except jinja2.TemplateSyntaxError as error:
        raise ValueError(f"{name} has a fault in line {error.lineno}: {error.message}") from error
    return source


def takes_tools(source: str) -> bool:
    return "tools" in source


def check_variables(variables: dict[str, Any]) -> dict[str, Any]:
    """For variables from a caller who does not own the server."""
    if reserved := variables.keys() & _RESERVED:
        raise ValueError(f"chat_template_kwargs cannot set {min(reserved)}")
    return variables


def text_of(content: object, place: str) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise ValueError(f"{place}.content must be a string or a list of text parts, not {shown(content)}")
    for part in content:
        if not isinstance(part, Mapping) or part.get("type") != "text" or not isinstance(part.get("text"), str):
            raise ValueError(f"{place}.content may hold only text parts, not {shown(part)}")
    return "\n".join(part["text"] for part in content)


def _tool_call(call: object, place: str) -> object:
    """OpenAI's clients send a call's arguments as JSON text, and templates expect the object."""
    match call:
        case {"function": {"arguments": str(arguments), **function}, **rest}:
            try:
                return {**rest, "function": {**function, "arguments": json.loads(arguments or "{}")}}
            except (ValueError, RecursionError) as error:
                raise ValueError(f"the arguments in {place}.tool_calls are not valid JSON: {error}") from error
    return call


def _checked(message: object, place: str) -> dict[str, Any]:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise ValueError(f"{place} must be a dict with a role and content, not {shown(message)}")
    content, calls = message.get("content"), message.get("tool_calls")
    checked = {**message, "content": "" if content is None and calls else text_of(content, place)}
    if calls:
        checked["tool_calls"] = [_tool_call(call, place) for call in items(f"{place}.tool_calls", calls, INT64_MAX)]
    return checked


def render(
    source: str,
    messages: Sequence[Message],
    variables: Mapping[str, Any],
    add_generation_prompt: bool,
    continue_final_message: bool,
) -> str:
    if not isinstance(messages, list | tuple) or not messages:
        raise ValueError(f"messages must be a list of one or more messages, not {shown(messages)}")
    if add_generation_prompt and continue_final_message:
        raise ValueError("continue_final_message needs add_generation_prompt=False")
    conversation = [_checked(message, f"messages[{index}]") for index, message in enumerate(messages)]
    if '"developer"' not in source and "'developer'" not in source:  # OpenAI's newer name for the system role
        conversation = [each | {"role": "system"} if each["role"] == "developer" else each for each in conversation]
    # The mark shows where the final message ends. Its trailing space shows whether the template trims messages.
    mark = secrets.token_hex(16)
    if continue_final_message:
        conversation[-1]["content"] += mark + " "
    try:
        text = _compile(source).render(variables, messages=conversation, add_generation_prompt=add_generation_prompt)
    except Exception as error:  # A template is a program, and may raise anything.
        raise ValueError(f"the chat template refused these messages: {error}") from error
    if not continue_final_message:
        return text
    before, found, after = text.rpartition(mark)
    if not found:
        raise ValueError("continue_final_message is set, but the chat template leaves out the final message")
    return before if after.startswith(" ") else before.rstrip()
