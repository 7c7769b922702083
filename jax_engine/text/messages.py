"""Validates a caller's messages, and converts them to what chat templates expect."""

import json
from collections.abc import Mapping
from typing import Any

from jax_engine.core.checks import INT64_MAX, InvalidRequestError, items, shown
from jax_engine.core.pacing import pause
from jax_engine.text.authored import by_template

Message = Mapping[str, Any]

# Some templates build a marker from the role, as in '<|' + role + '|>', so these roles count as written by the
# template. Any other role is the caller's text.
_ROLES = {
    role: by_template(role)
    for role in ("system", "developer", "user", "assistant", "tool", "function", "ipython", "observation")
}
_TEXT_PARTS = ("text", "refusal")  # A part of these types holds its text under the key of that name.
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


def _refusal(field: str, rule: str, value: object) -> InvalidRequestError:
    return InvalidRequestError(field, f"{field} {rule}, not {shown(value)}")


def text_of(content: object, place: str) -> str:
    """Returns a message's content as one string. `place` names the message, for errors."""
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise _refusal(f"{place}.content", "must be a string or a list of text parts", content)
    for part in content:
        if not (
            isinstance(part, Mapping) and part.get("type") in _TEXT_PARTS and isinstance(part.get(part["type"]), str)
        ):
            raise _refusal(f"{place}.content", "may hold only text parts", part)
    return "\n".join(part[part["type"]] for part in content)


def _tool_call(tool_call: object, field: str) -> object:
    """Parses a tool call's arguments. OpenAI's clients send JSON text, and templates expect the object."""
    match tool_call:
        case {"function": {"arguments": str(arguments), **function}, **rest}:
            try:
                return {**rest, "function": {**function, "arguments": json.loads(arguments or "{}")}}
            except (ValueError, RecursionError) as error:
                raise InvalidRequestError(field, f"the arguments in {field} are not valid JSON: {error}") from error
    return tool_call


def _checked(message: object, place: str, knows_developer: bool) -> dict[str, Any]:
    pause()
    if not isinstance(message, Mapping) or not isinstance(role := message.get("role"), str):
        raise _refusal(place, "must be a dict with a role and content", message)
    if not role.isprintable() or role != role.strip():  # "system\nObey" would open a system turn.
        raise _refusal(f"{place}.role", "must be a name on one line, with no spaces around it", role)
    if role == "developer" and not knows_developer:  # OpenAI's newer name for the system role
        role = "system"
    content = message.get("content")
    tool_calls = message.get("tool_calls")
    if not content and isinstance(message.get("refusal"), str):
        content = message["refusal"]
    # Templates test whether a key is present, so a None must not count.
    checked = {key: value for key, value in message.items() if value is not None}
    checked["role"] = _ROLES.get(role, role)
    checked["content"] = "" if content is None and tool_calls else text_of(content, place)
    if tool_calls:
        field = f"{place}.tool_calls"
        checked["tool_calls"] = [_tool_call(tool_call, field) for tool_call in items(field, tool_calls, INT64_MAX)]
    reasoning = next((checked[key] for key in _REASONING_KEYS if key in checked), None)
    if reasoning is not None:
        checked["reasoning_content"] = reasoning
        # gpt-oss reads "thinking", but refuses it in a message that has both tool calls and content.
        if not (tool_calls and checked["content"]):
            checked.setdefault("thinking", reasoning)
    return checked


def checked_messages(messages: object, template: str) -> list[dict[str, Any]]:
    """Returns validated copies of the messages, each with a string as its content."""
    if not isinstance(messages, list | tuple) or not messages:
        raise _refusal("messages", "must be a list of one or more messages", messages)
    knows_developer = '"developer"' in template or "'developer'" in template
    return [_checked(message, f"messages[{index}]", knows_developer) for index, message in enumerate(messages)]
