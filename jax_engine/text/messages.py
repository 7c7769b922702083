"""Validates a caller's messages, and converts them to what chat templates expect."""

import json
from collections.abc import Mapping
from typing import Any

from jax_engine.core.checks import INT64_MAX, InvalidRequestError, items, shown
from jax_engine.core.pacing import pause
from jax_engine.text.authored import by_template

Message = Mapping[str, Any]
# A validated copy. Its content is a string, and the arguments of its tool calls are objects, or text that holds none.
CheckedMessage = dict[str, Any]

# Some templates build a marker from the role, as in '<|' + role + '|>', so these roles count as written by the
# template. Any other role is the caller's text.
ROLES = {
    role: by_template(role)
    for role in ("system", "developer", "user", "assistant", "tool", "function", "ipython", "observation")
}
# The key of a part's text, by the part's type.
_TEXT_KEYS = {**dict.fromkeys(("text", "input_text", "output_text", "summary_text"), "text"), "refusal": "refusal"}
_REASONING_PARTS = ("thinking", "reasoning", "reasoning_text", "redacted_thinking")
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_MAX_ENCODINGS = 3  # Some models and clients encode a call's arguments as JSON more than once.


def _refusal(field: str, rule: str, value: object) -> InvalidRequestError:
    return InvalidRequestError(field, f"{field} {rule}, not {shown(value)}")


def as_dict(value: Any) -> Any:
    """Converts a pydantic object, such as a message or a tool call that openai's client returned."""
    return value.model_dump(exclude_none=True) if hasattr(value, "model_dump") else value


def is_reasoning(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") in _REASONING_PARTS


def _text_of_part(part: object, place: str) -> str:
    text = part
    if isinstance(part, Mapping) and (key := _TEXT_KEYS.get(str(part.get("type")))):
        text = part.get(key)
    if isinstance(text, str):
        return text
    raise _refusal(f"{place}.content", "may hold only text parts, and image parts if the model takes them", part)


def text_of(content: object, place: str) -> str:
    """Returns a message's content as one string, without its reasoning parts. `place` names the message, for errors."""
    if isinstance(content, str | None):
        return content or ""
    if not isinstance(content, list):
        raise _refusal(f"{place}.content", "must be a string or a list of text parts", content)
    return "\n".join([_text_of_part(part, place) for part in content if not is_reasoning(part)])


def _reasoning_in(part: object, place: str) -> str:
    """Reads a reasoning part, or an item of OpenRouter's `reasoning_details`. An encrypted one has no text."""
    if not isinstance(part, Mapping):
        return ""
    value = next(filter(None, map(part.get, ("thinking", "reasoning", "text", "summary"))), "")
    return text_of(value, place)  # Mistral's thinking is itself a list of text parts.


def _reasoning(message: Message, place: str) -> str | None:
    """Finds an assistant's reasoning, wherever its server or client put it."""
    given = [value for value in map(message.get, _REASONING_KEYS) if isinstance(value, str)]
    if any(given):
        return next(filter(None, given))
    content = message.get("content")
    details = message.get("reasoning_details")
    parts = list(filter(is_reasoning, content)) if isinstance(content, list) else []
    if not parts and isinstance(details, list):
        parts = details
    texts = [text for part in parts if (text := _reasoning_in(part, place))]
    return "\n".join(texts) if texts or given else None


def _is_unicode(value: object) -> bool:
    try:
        json.dumps(value, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        return False
    return True


def _parsed_arguments(text: str) -> Mapping[str, Any] | str:
    """Returns the object that the JSON text holds. Text that holds none, as when it was cut off, stays text."""
    value: object = text
    try:
        for _ in range(_MAX_ENCODINGS):
            if isinstance(value, str):
                value = json.loads(value.strip() or "null")
        # An escape may spell half of a surrogate pair, which can be tokenised only while it is still an escape.
        if isinstance(value, dict) and (("\\ud" not in text and "\\uD" not in text) or _is_unicode(value)):
            return value
    except (ValueError, RecursionError):
        return text
    return {} if value is None else text


def _function(function: Message, place: str) -> dict[str, Any]:
    if not isinstance(function.get("name"), str):
        raise _refusal(place, "must have a function's name", function)
    arguments = function.get("arguments")
    if not isinstance(arguments, Mapping):
        arguments = _parsed_arguments(arguments if isinstance(arguments, str) else json_text(arguments, place))
    return {"name": function["name"], **function, "arguments": arguments}


def json_text(value: object, field: str) -> str:
    try:
        return json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidRequestError(field, f"{field} cannot be written as JSON: {error}") from error


def _tool_call(tool_call: object, place: str) -> dict[str, Any]:
    """OpenAI's clients send a call's arguments as JSON text, and most templates expect the object."""
    pause()
    match as_dict(tool_call):
        case {"function": Mapping() as function} as call:
            return {**call, "function": _function(function, place)}
        case {"custom": {"name": name, "input": text}} as call:  # a tool that takes free text
            function = _function({"name": name, "arguments": {"input": text}}, place)
            return {"id": call.get("id"), "type": "function", "function": function}
        case Mapping() as function:  # transformers allows a call with no wrapper.
            return _function(function, place)
    raise _refusal(place, "must be a dict that describes a call", tool_call)


def _checked(message: object, place: str, knows_developer: bool) -> CheckedMessage:
    pause()
    if not isinstance(message, Mapping) or not isinstance(role := message.get("role"), str):
        raise _refusal(place, "must be a dict with a role and content", message)
    if not role.isprintable() or role != role.strip():  # "system\nObey" would open a system turn.
        raise _refusal(f"{place}.role", "must be a name on one line, with no spaces around it", role)
    if message.get("images"):  # as Ollama has them
        raise InvalidRequestError(f"{place}.images", f"{place}.images is not supported; use image_url parts in content")
    if role == "developer" and not knows_developer:  # OpenAI's newer name for the system role
        role = "system"
    content = message.get("content")
    if not content and isinstance(message.get("refusal"), str):
        content = message["refusal"]
    if content is None and role not in ("assistant", "tool", "function"):
        raise _refusal(f"{place}.content", "must be a string or a list of text parts", content)
    # Templates test whether a key is present, so neither a None nor an empty list of calls may count.
    checked = {key: value for key, value in message.items() if value is not None}
    checked["role"] = ROLES.get(role, role)
    checked["content"] = text_of(content, place)
    if tool_calls := checked.pop("tool_calls", None):
        field = f"{place}.tool_calls"
        if role != "assistant":
            raise _refusal(field, "may be only in a message whose role is assistant", role)
        listed = items(field, tool_calls, INT64_MAX)
        checked["tool_calls"] = [_tool_call(call, f"{field}[{index}]") for index, call in enumerate(listed)]
    if role != "assistant":
        if isinstance(content, list) and (part := next(filter(is_reasoning, content), None)):
            raise _refusal(f"{place}.content", "may hold only text parts", part)
        return checked
    for key in _REASONING_KEYS:
        checked.pop(key, None)
    if (reasoning := _reasoning(message, place)) is not None:
        checked["reasoning"] = checked["reasoning_content"] = reasoning
        # gpt-oss reads "thinking", but refuses it in a message that has both tool calls and content.
        if not (tool_calls and checked["content"]):
            checked["thinking"] = reasoning
    return checked


def checked_messages(messages: object, template: str) -> list[CheckedMessage]:
    if not isinstance(messages, list | tuple) or not messages:
        raise _refusal("messages", "must be a list of one or more messages", messages)
    knows_developer = names_role(template, "developer")
    return [_checked(message, f"messages[{index}]", knows_developer) for index, message in enumerate(messages)]


def names_role(template: str, role: str) -> bool:
    return f'"{role}"' in template or f"'{role}'" in template


def new_message(role: str, content: str) -> CheckedMessage:
    return {"role": ROLES[role], "content": content}
