"""A caller's messages in the form that chat templates read."""

import json
from collections.abc import Mapping
from typing import Any

from jax_engine.core.checks import INT64_MAX, InvalidRequestError, items, shown
from jax_engine.core.pacing import pause
from jax_engine.text.authored import by_template

Message = Mapping[str, Any]

# Some templates build a marker from the role, as in '<|' + role + '|>'. Any other role is the caller's text.
_ROLES = {
    role: by_template(role)
    for role in ("system", "developer", "user", "assistant", "tool", "function", "ipython", "observation")
}
_TEXT_PARTS = ("text", "refusal")  # Each holds its text under its type's name.
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


def _refusal(field: str, rule: str, value: object) -> InvalidRequestError:
    return InvalidRequestError(field, f"{field} {rule}, not {shown(value)}")


def text_of(content: object, place: str) -> str:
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


def _tool_call(call: object, field: str) -> object:
    """OpenAI's clients send a call's arguments as JSON text, and templates expect the object."""
    match call:
        case {"function": {"arguments": str(arguments), **function}, **rest}:
            try:
                return {**rest, "function": {**function, "arguments": json.loads(arguments or "{}")}}
            except (ValueError, RecursionError) as error:
                raise InvalidRequestError(field, f"the arguments in {field} are not valid JSON: {error}") from error
    return call


def _checked(message: object, place: str, knows_developer: bool) -> dict[str, Any]:
    pause()
    if not isinstance(message, Mapping) or not isinstance(role := message.get("role"), str):
        raise _refusal(place, "must be a dict with a role and content", message)
    if not role.isprintable() or role != role.strip():  # "system\nObey" would open a system turn.
        raise _refusal(f"{place}.role", "must be a name on one line, with no spaces around it", role)
    if role == "developer" and not knows_developer:  # OpenAI's newer name for the system role
        role = "system"
    content = message.get("content")
    calls = message.get("tool_calls")
    if not content and isinstance(message.get("refusal"), str):
        content = message["refusal"]
    checked = {key: value for key, value in message.items() if value is not None}  # Templates ask if a key is there.
    checked["role"] = _ROLES.get(role, role)
    checked["content"] = "" if content is None and calls else text_of(content, place)
    if calls:
        field = f"{place}.tool_calls"
        checked["tool_calls"] = [_tool_call(call, field) for call in items(field, calls, INT64_MAX)]
    if (thought := next((checked[key] for key in _REASONING_KEYS if key in checked), None)) is not None:
        checked["reasoning_content"] = thought
        if not (calls and checked["content"]):  # gpt-oss reads this key, and refuses a call that has content beside it.
            checked.setdefault("thinking", thought)
    return checked


def checked_messages(messages: object, template: str) -> list[dict[str, Any]]:
    """Copies, each with a string as its content."""
    if not isinstance(messages, list | tuple) or not messages:
        raise _refusal("messages", "must be a list of one or more messages", messages)
    knows_developer = '"developer"' in template or "'developer'" in template
    return [_checked(message, f"messages[{index}]", knows_developer) for index, message in enumerate(messages)]
