"""Renders a conversation with a model's Jinja template. Messages are only ever data, never template code."""

import os
import secrets
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import jinja2

from jax_engine.core.checks import InvalidRequestError, shown
from jax_engine.core.pacing import pause
from jax_engine.media.reader import PendingImage
from jax_engine.text.authored import by_template, concatenate, template_text
from jax_engine.text.messages import CheckedMessage, Message, checked_messages
from jax_engine.text.template_program import TemplateRefusedError, TextLimit, compile_template, run_template

# An item of a list or a dict takes about this many characters in JSON, for each level of indentation.
_ITEM_CHARACTERS = 4
_PROBE_WORD = "probe0000"
_PROBE_LIMIT = TextLimit(2**20, 2**13)
_SAMPLE_ROLES = (("system", "user"), ("user", "assistant", "user"), ("user", "assistant", "tool"))


@dataclass(frozen=True, kw_only=True)
class ChatInput:
    """What a template renders. Everything but the template is the caller's text."""

    messages: Sequence[Message]
    tools: Sequence[Mapping[str, Any]] | None = None
    template: str | None = None  # overrides the model's template
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    variables: Mapping[str, Any] = field(default_factory=dict)
    # What `validated_messages` returned, if it has been called. `messages` are then these, rearranged for the template.
    validated: Sequence[CheckedMessage] | None = None


@dataclass(frozen=True)
class RenderedChat:
    """A conversation's prompt, which knows the template's markers from message text that spells them."""

    text: str
    template_text: str  # `text`, with each of the caller's characters replaced by a NUL
    template: str
    images: tuple[PendingImage, ...] = ()  # one for each placeholder that the template wrote, in order

    def followed_by(self, prefill: str) -> "RenderedChat":
        """Appends text that we wrote ourselves, so its markers count as the template's."""
        return replace(self, text=self.text + prefill, template_text=self.template_text + prefill)


def load_template(name: str, text_or_path: Any) -> str:
    """Takes a template's text or its file's path, checks that it compiles, and returns the text."""
    path = os.path.expanduser(text_or_path)
    source = Path(path).read_text(encoding="utf-8-sig") if os.path.isfile(path) else str(text_or_path)
    if "{" not in source:
        raise ValueError(f"{name} {shown(text_or_path)} is neither a Jinja template nor a file that holds one")
    try:
        compile_template(source)
    except jinja2.TemplateSyntaxError as error:
        raise ValueError(f"{name} has a fault in line {error.lineno}: {error.message}") from error
    return source


def sample_frames(source: str, named_tokens: Mapping[str, str]) -> str:
    """Returns what a template writes around the messages of each role, by rendering a few sample chats.

    If the template refuses every sample, its whole source is returned, since that holds all that it could write.
    """
    frames = []
    for roles in _SAMPLE_ROLES:
        messages = [{"role": role, "content": "text", "tool_call_id": "123456789"} for role in roles]
        with suppress(InvalidRequestError):
            frames.append(render(source, ChatInput(messages=messages, tools=[]), named_tokens).template_text)
    return "\n".join(frames) or source


def _check_size(inputs: Mapping[str, object], limit: TextLimit) -> None:
    """Refuses inputs that would be too long to render. It stops reading them as soon as they pass the limit."""
    size = 0
    for name, root in inputs.items():
        pending: list[tuple[Collection[object], int]] = [([root], 1)]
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


def _check_documents_are_used(text: str, source: str, variables: Mapping[str, Any], limit: TextLimit | None) -> None:
    """Refuses documents that the template ignores. Each template reads its own keys, so it is rendered without them."""
    with suppress(TemplateRefusedError):
        if run_template(source, {**variables, "documents": []}, limit) == text:
            raise InvalidRequestError(
                "documents",
                "documents were given, but the chat template has no place for them, so the model would never see "
                "them; put them in a message, or use a template that shows them",
            )


def _with_suffix(message: Message, suffix: str) -> Message:
    content = message["content"] or ""
    if isinstance(content, list):  # The template reads the reasoning from a part of the content.
        return {**message, "content": [*content, {"type": "text", "text": suffix}]}
    return {**message, "content": content + suffix}


def _cut_at_final_message(text: str, sentinel: str) -> str:
    """Cuts the text at the sentinel that was appended to the final message, so that the model continues it.

    A space was appended after the sentinel. If it is gone, the template trims messages, and so we trim this one too.
    """
    before, found, after = text.rpartition(sentinel)
    if not found:
        raise InvalidRequestError(
            "continue_final_message",
            "continue_final_message is set, but the chat template leaves out the final message",
        )
    before = before.replace(sentinel + " ", "").replace(sentinel, "")  # A template may quote a message more than once.
    return before if after.startswith(" ") else before.rstrip()


def _with_result_tags(content: str, tags: Sequence[str]) -> str:
    if content.endswith(tags[1]):
        inner = content[len(tags[0]) : -len(tags[1])]
        return concatenate((by_template(tags[0]), inner, by_template(tags[1])))
    return content


@lru_cache(maxsize=32)
def _takes_only_parts(source: str, named_tokens: tuple[tuple[str, str], ...]) -> bool:
    """Whether it shows a list of text parts, but not a string. SmolVLM's published template drops one in silence."""

    def shows(content: object) -> bool:
        variables = {**dict(named_tokens), "messages": [{"role": "user", "content": content}]}
        with suppress(InvalidRequestError):
            return _PROBE_WORD in run_template(source, variables, _PROBE_LIMIT)
        return False

    return not shows(_PROBE_WORD) and shows([{"type": "text", "text": _PROBE_WORD}])


def _with_parts(message: Message) -> Message:
    content = message["content"]
    return {**message, "content": [{"type": "text", "text": content}]} if isinstance(content, str) else message


def validated_messages(source: str, chat: ChatInput, limit: TextLimit | None) -> list[CheckedMessage]:
    """Validates all of a conversation, and returns checked copies of its messages."""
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
    if limit:  # The tool calls' arguments are now parsed, and may be nested deeply.
        _check_size({"messages": [message.get("tool_calls") for message in messages]}, limit)
    return messages


def render(
    source: str,
    chat: ChatInput,
    named_tokens: Mapping[str, str],
    limit: TextLimit | None = None,
    result_tags: Sequence[str] = (),
) -> RenderedChat:
    """Validates a conversation, unless that has been done, and renders it with the template `source`.

    A user message that is wrapped in the two `result_tags` stands for a tool's result, and those tags stay markers.
    """
    validated = chat.validated or validated_messages(source, chat, limit)
    messages = list(chat.messages if chat.validated else validated)
    for index, message in enumerate(messages):
        is_user_text = message["role"] == "user" and isinstance(message["content"], str)
        if result_tags and is_user_text and message["content"].startswith(result_tags[0]):
            messages[index] = {**message, "content": _with_result_tags(message["content"], result_tags)}
    sentinel = secrets.token_hex(16)
    if chat.continue_final_message:
        messages[-1] = _with_suffix(messages[-1], sentinel + " ")
    if _takes_only_parts(source, tuple(named_tokens.items())):
        messages = list(map(_with_parts, messages))
    variables = {
        "documents": None,
        **{name: by_template(token) for name, token in named_tokens.items()},
        "tools": chat.tools,
        **chat.variables,
        "messages": messages,
        "add_generation_prompt": chat.add_generation_prompt,
    }
    text: str = run_template(source, variables, limit, validated)
    if variables["documents"]:
        _check_documents_are_used(text, source, variables, limit)
    if chat.continue_final_message:
        text = _cut_at_final_message(text, sentinel)
    return RenderedChat(str.__str__(text), template_text(text), source)
