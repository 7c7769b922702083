"""Renders a conversation with a model's Jinja template. Messages are data to it, never template code."""

import os
import secrets
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import jinja2

from jax_engine.core.checks import InvalidRequestError, shown
from jax_engine.core.pacing import pause
from jax_engine.text.authored import by_template, concatenate, own_part
from jax_engine.text.messages import Message, checked_messages
from jax_engine.text.template_program import TextLimit, compile_template, run_template

_ITEM_CHARACTERS = 4  # An item of a list or a dict takes about this many in JSON, and as many more for each indent.
_SAMPLE_ROLES = (("system", "user"), ("user", "assistant", "user"), ("user", "assistant", "tool"))


@dataclass(frozen=True, kw_only=True)
class ChatInput:
    """What a template renders. All of it but the template is the caller's text, and has not been checked."""

    messages: Sequence[Message]
    tools: Sequence[Mapping[str, Any]] | None = None
    tools_may_go_unseen: bool = False  # A grammar forces the call, so a template need not describe them.
    template: str | None = None  # if not the model's
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    variables: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class RenderedChat:
    """A conversation's prompt. Unlike a string, it tells the template's markers from text that spells them."""

    text: str
    own: str  # the text with each of the caller's characters blanked out
    template: str

    def followed_by(self, prefill: str) -> "RenderedChat":
        """`prefill` is our own text, so its markers count as the template's."""
        return replace(self, text=self.text + prefill, own=self.own + prefill)


def load_template(name: str, given: Any) -> str:
    """The text of a template that compiles, from that text or from its file."""
    path = os.path.expanduser(given)
    source = Path(path).read_text(encoding="utf-8-sig") if os.path.isfile(path) else str(given)
    if "{" not in source:
        raise ValueError(f"{name} {shown(given)} is neither a Jinja template nor a file that holds one")
    try:
        compile_template(source)
    except jinja2.TemplateSyntaxError as error:
        raise ValueError(f"{name} has a fault in line {error.lineno}: {error.message}") from error
    return source


def sample_frames(source: str, named_tokens: Mapping[str, str]) -> str:
    """What a template writes around the messages of each role. If it refuses every sample, all that it could write."""
    frames = []
    for roles in _SAMPLE_ROLES:
        messages = [{"role": role, "content": "text", "tool_call_id": "123456789"} for role in roles]
        with suppress(InvalidRequestError):
            frames.append(render(source, ChatInput(messages=messages, tools=[]), named_tokens).own)
    return "\n".join(frames) or source


def _check_size(inputs: Mapping[str, object], limit: TextLimit) -> None:
    """Refuses what would be too long to render, after reading no more of it than the limit."""
    size = 0
    for name, given in inputs.items():
        pending: list[tuple[Collection[object], int]] = [([given], 1)]
        while pending:
            pause()
            values, depth = pending.pop()
            for value in values:
                if isinstance(value, str):
                    size += len(value)
                elif isinstance(value, int):
                    size += value.bit_length() // 3
                elif isinstance(value, list | tuple | Mapping):
                    size += len(value) * depth * _ITEM_CHARACTERS
                    pending.append((value, depth + 1))
                    if isinstance(value, Mapping):
                        pending.append((value.values(), depth + 1))
                if size > limit.characters:
                    raise limit.refusal(name)


def _renamed(tool: object) -> object:
    if not isinstance(tool, Mapping):
        return f"{tool}_"
    if "function" in tool:
        return {**tool, "function": _renamed(tool["function"])}
    return {**tool, "name": f"{tool.get('name')}_"}


def _check_shown(
    text: str, source: str, chat: ChatInput, variables: Mapping[str, Any], limit: TextLimit | None
) -> None:
    """A template has used an input only if it renders something else when the input is changed."""
    changes: dict[str, object] = {}
    if chat.tools and not chat.tools_may_go_unseen:
        changes["tools"] = list(map(_renamed, chat.tools))
    if variables["documents"]:
        changes["documents"] = []
    for name, changed in changes.items():
        with_change = None
        with suppress(InvalidRequestError):
            with_change = run_template(source, {**variables, name: changed}, limit)
        if with_change == text:
            raise InvalidRequestError(
                name,
                f"{name} were given, but the chat template has no place for them, so the model would never see them; "
                "describe them in a message, or use a template that shows them",
            )


def _open_ended(text: str, mark: str) -> str:
    """The mark shows where the final message ends. Its trailing space shows whether the template trims messages."""
    before, found, after = text.rpartition(mark)
    if not found:
        raise InvalidRequestError(
            "continue_final_message",
            "continue_final_message is set, but the chat template leaves out the final message",
        )
    before = before.replace(mark + " ", "").replace(mark, "")  # A template may quote a message more than once.
    return before if after.startswith(" ") else before.rstrip()


def _with_result_tags(content: str, tags: Sequence[str]) -> str:
    if tags and content.startswith(tags[0]) and content.endswith(tags[1]):
        inner = content[len(tags[0]) : -len(tags[1])]
        return concatenate((by_template(tags[0]), inner, by_template(tags[1])))
    return content


def render(
    source: str,
    chat: ChatInput,
    named_tokens: Mapping[str, str],
    limit: TextLimit | None = None,
    result_tags: Sequence[str] = (),
) -> RenderedChat:
    """A user message that is wrapped in the two `result_tags` stands for a tool's result, and they stay markers."""
    if chat.add_generation_prompt and chat.continue_final_message:
        raise InvalidRequestError("continue_final_message", "continue_final_message needs add_generation_prompt=False")
    if not isinstance(chat.tools, list | tuple | None):
        raise InvalidRequestError("tools", f"tools must be a list, not {shown(chat.tools)}")
    inputs = {
        "messages": chat.messages,
        "tools": chat.tools,
        "documents": chat.variables.get("documents"),
        "chat_template_kwargs": {name: value for name, value in chat.variables.items() if name != "documents"},
    }
    if limit:
        _check_size(inputs, limit)
    messages = checked_messages(chat.messages, source)
    if limit and any(message.get("tool_calls") for message in messages):
        _check_size({"messages": messages}, limit)  # The arguments of calls have been parsed, and may be nested deeply.
    for message in messages:
        if message["role"] == "user":
            message["content"] = _with_result_tags(message["content"], result_tags)
    mark = secrets.token_hex(16)
    if chat.continue_final_message:
        messages[-1]["content"] += mark + " "
    variables = {
        "documents": None,
        **{name: by_template(token) for name, token in named_tokens.items()},
        "tools": chat.tools,
        **chat.variables,
        "messages": messages,
        "add_generation_prompt": chat.add_generation_prompt,
    }
    text: str = run_template(source, variables, limit)
    _check_shown(text, source, chat, variables, limit)
    if chat.continue_final_message:
        text = _open_ended(text, mark)
    return RenderedChat(str.__str__(text), own_part(text), source)
