"""Gives a conversation the roles that a template knows, in an order that it accepts.

Each change is made where the message stands, and looks no further ahead than its neighbours. So the prompt of one turn
stays a prefix of the next, and its pages stay cached.
"""

from collections.abc import Callable, Sequence
from itertools import takewhile

from jax_engine.core.checks import InvalidRequestError, shown
from jax_engine.text.authored import concatenate
from jax_engine.text.history.probes import TemplateSupport
from jax_engine.text.messages import ROLES, CheckedMessage, names_role, new_message

_SYSTEM_ROLES = ("system", "developer")
# For a template that lets no user speak until the assistant has. An empty turn would teach the model to say nothing.
_FILLER_ANSWER = "OK."


def joined(*texts: str, separator: str = "\n\n") -> str:
    """Joins the texts that are not empty, and keeps track of the markers that we wrote in them."""
    parts = [part for text in texts if text for part in (separator, text)][1:]
    return parts[0] if len(parts) == 1 else concatenate(parts)


def _leading_count(messages: Sequence[CheckedMessage]) -> int:
    """How many system messages the conversation begins with."""
    return len(list(takewhile(lambda message: message["role"] in _SYSTEM_ROLES, messages)))


def _merged(messages: Sequence[CheckedMessage]) -> CheckedMessage:
    """Returns one message that says what these do. It has the role of the first, and the calls of the last."""
    if len(messages) == 1:
        return messages[0]
    merged = {key: value for message in messages for key, value in message.items()}
    merged["role"] = messages[0]["role"]
    merged["content"] = joined(*(message["content"] for message in messages))
    if reasoning := joined(*(message.get("reasoning_content", "") for message in messages if _is_assistant(message))):
        merged["reasoning"] = merged["reasoning_content"] = merged["thinking"] = reasoning
    return merged


def _is_assistant(message: CheckedMessage) -> bool:
    return message["role"] == "assistant"


def _merge_runs(
    messages: Sequence[CheckedMessage], continues: Callable[[CheckedMessage, CheckedMessage], bool]
) -> list[CheckedMessage]:
    runs: list[list[CheckedMessage]] = []
    for message in messages:
        if runs and continues(runs[-1][-1], message):
            runs[-1].append(message)
        else:
            runs.append([message])
    return list(map(_merged, runs))


def without_repeated_roles(messages: Sequence[CheckedMessage], support: TemplateSupport) -> list[CheckedMessage]:
    def continues(previous: CheckedMessage, message: CheckedMessage) -> bool:
        return previous["role"] == message["role"] in ("user", "assistant") and "tool_calls" not in previous

    return list(messages) if support.repeated_roles else _merge_runs(messages, continues)


def with_known_roles(messages: Sequence[CheckedMessage], support: TemplateSupport, source: str) -> list[CheckedMessage]:
    """Joins the leading system messages and makes later ones user text, if the template has no place for them."""
    leading = _leading_count(messages)
    for index, message in enumerate(messages[leading:], leading):
        role = message["role"]
        if role in _SYSTEM_ROLES:
            if not support.later_system:
                message["role"] = ROLES["user"]
        elif role in ("user", "assistant", "tool") or support.any_role:
            continue
        elif role == "function":  # OpenAI's older name for a result
            message["role"] = ROLES["tool"]
        elif not names_role(source, role):
            field = f"messages[{index}].role"
            rule = "must be system, developer, user, assistant or tool for this chat template"
            raise InvalidRequestError(field, f"{field} {rule}, not {shown(role)}")
    if leading > 1 and not support.several_systems:
        return [_merged(messages[:leading]), *messages[leading:]]
    return list(messages)


def with_system_text(messages: Sequence[CheckedMessage], text: str, **fields: str) -> list[CheckedMessage]:
    """Adds text and fields to the last of the leading system messages, or to a new one."""
    leading = _leading_count(messages)
    if not leading:
        return [{**new_message("system", text), **fields}, *messages]
    system = messages[leading - 1]
    system.update(fields, content=joined(system["content"], text))
    return list(messages)


def _with_system_in_user(messages: list[CheckedMessage], support: TemplateSupport) -> list[CheckedMessage]:
    """Moves the system message into a user message, if the template would drop it."""
    leading = _leading_count(messages)
    is_dropped = not support.system or (support.system_needs_final_user and messages[-1]["role"] != "user")
    if not (leading and is_dropped):
        return messages
    system = joined(*(message["content"] for message in messages[:leading]))
    rest = messages[leading:]
    users = [message for message in rest if message["role"] == "user"]
    if not users or (not support.system and rest[0] is not users[0]):
        return [new_message("user", system), *rest]
    # A template that puts it in the final user message put it in the last one on the turn before.
    user = users[-1] if support.system else users[0]
    user["content"] = joined(system, user["content"])
    return rest


def in_accepted_order(messages: Sequence[CheckedMessage], support: TemplateSupport) -> list[CheckedMessage]:
    """Merges or adds turns until the template accepts their order. The calls must have been fitted already."""
    ordered: list[CheckedMessage] = []
    for message in without_repeated_roles(messages, support):
        if message["role"] == "user" and ordered:
            follows_result = ordered[-1]["role"] == "tool" and not support.user_after_result
            if follows_result or ("tool_calls" in ordered[-1] and not support.user_after_call):
                ordered.append(new_message("assistant", _FILLER_ANSWER))
        ordered.append(message)
    if not support.system:
        ordered = _with_system_in_user(ordered, support)
    leading = _leading_count(ordered)
    roles = [message["role"] for message in ordered[leading:]]
    lacks_user = "user" not in roles and not support.no_user
    if lacks_user or (roles and roles[0] != "user" and not support.assistant_first):
        ordered.insert(leading, new_message("user", ""))
    return _with_system_in_user(ordered, support)
