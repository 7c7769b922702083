"""Finds what a chat template has a place for, by rendering small conversations and looking for their words."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import count
from os.path import commonprefix
from typing import Any, Literal

from jax_engine.core.checks import InvalidRequestError
from jax_engine.text.chat_template import ChatInput, render
from jax_engine.text.messages import CheckedMessage, new_message
from jax_engine.text.template_program import TextLimit

_LIMIT = TextLimit(2**20, 2**13)
_TEMPLATES_KEPT = 32
_KEY = "probe_key"
_TOOL_NAME = "probe_tool"
_LATER_SYSTEMS = (("system", "user", "assistant", "system", "user"), ("user", "system", "user"), ("user", "system"))
_SCHEMA_KEYWORDS = ("description", "type", "properties", "required", "nullable", "name", "enum", "items", "default")


@dataclass(frozen=True, kw_only=True)
class TemplateSupport:
    """What a template shows of a conversation. The defaults describe one that shows everything as it is given."""

    tools: Literal["variable", "system message", "nowhere"] = "variable"  # where it reads the tools
    needs_tool_list: bool = False  # It fails if `tools` is None.
    unwrapped_tools: bool = True  # tools that are not inside {"type": "function", "function": ...}
    definitions: bool = True  # the schemas that a `$ref` points to
    hidden_parameters: frozenset[str] = frozenset()  # It takes parameters with these names for keywords.

    system: bool = True
    system_needs_final_user: bool = False  # It writes the system message into a user message, if that is the last.
    several_systems: bool = True  # at the start
    later_system: bool = True
    any_role: bool = True
    repeated_roles: bool = True
    assistant_first: bool = True
    no_user: bool = True  # a conversation with no user message
    empty_assistant: bool = True
    needs_thinking_parts: bool = False  # It reads reasoning only from the parts of the content.

    calls: bool = True
    object_arguments: bool = True
    text_arguments: bool = True
    # "named" ids have the form functions.NAME:NUMBER, and the template writes them in place of the name.
    ids: Literal["unread", "any", "nine characters", "named"] = "any"
    needs_null_content: bool = False  # It takes an empty string beside calls for a turn of its own.
    several_calls: bool = True
    content_beside_calls: bool = True
    reasoning_beside_both: bool = True  # whether calls and content together leave the reasoning its place
    # If it drops the content beside calls: what it writes from where the content would be to the first call's name.
    call_opening: str | None = None

    results: bool = True  # straight after their calls
    stray_results: bool = True  # anywhere else
    user_after_call: bool = True
    user_after_result: bool = True


def _tool(parameters: Mapping[str, Any], **keywords: Any) -> dict[str, Any]:
    schema = {"type": "object", "properties": parameters, "required": list(parameters), **keywords}
    return {"type": "function", "function": {"name": _TOOL_NAME, "description": "A probe.", "parameters": schema}}


def _string(description: str = "A value.") -> dict[str, str]:
    return {"type": "string", "description": description}


def _words(message: CheckedMessage) -> list[str]:
    """The words that show a message to be in the prompt. Each call has one, in its arguments."""
    return [call["word"] for call in message.get("tool_calls", ())] or [message["content"]]


class _Prober:
    """Builds messages that each hold a word of their own, and renders them."""

    def __init__(self, source: str, named_tokens: Mapping[str, str]) -> None:
        self._source = source
        self._named_tokens = named_tokens
        self._numbers = count()
        self.tools: Sequence[Mapping[str, Any]] | None = None
        self.object_arguments = True

    def word(self) -> str:
        return f"probe{next(self._numbers):04}"  # It has nine characters, so it also serves as an id.

    def message(self, role: str) -> CheckedMessage:
        return new_message(role, self.word())

    def calls(self, how_many: int = 1, id: str = "", **fields: Any) -> list[CheckedMessage]:
        """Returns an assistant's message with calls, followed by their results."""
        calls = []
        results = []
        for _ in range(how_many):
            word = self.word()
            arguments = {_KEY: word} if self.object_arguments else f'{{"{_KEY}": "{word}"}}'
            function = {"name": self.word(), "arguments": arguments}
            calls.append({"id": id or self.word(), "type": "function", "function": function, "word": word})
            results.append({**self.message("tool"), "tool_call_id": calls[-1]["id"], "name": function["name"]})
        return [{**new_message("assistant", ""), "tool_calls": calls, **fields}, *results]

    def text(self, *messages: CheckedMessage, tools: Sequence[Mapping[str, Any]] | None = None) -> str:
        """The prompt, or nothing if the template fails."""
        chat = ChatInput(messages=messages, validated=messages, tools=self.tools if tools is None else tools)
        try:
            return render(self._source, chat, self._named_tokens, _LIMIT).text
        except InvalidRequestError:
            return ""

    def shows(self, *messages: CheckedMessage) -> bool:
        """Whether every message is in the prompt, in order."""
        text = self.text(*messages)
        places = [text.find(word) for message in messages for word in _words(message) if word]
        return bool(text) and -1 not in places and places == sorted(places)

    def shows_roles(self, *roles: str) -> bool:
        return self.shows(*map(self.message, roles))


def _probe_tools(probe: _Prober, support: TemplateSupport) -> TemplateSupport:
    user = probe.message("user")
    tool = _tool({_KEY: _string()})
    if _TOOL_NAME not in probe.text(user, tools=[tool]):
        in_system = _TOOL_NAME in probe.text({**probe.message("system"), "tools": _TOOL_NAME}, user)
        return replace(support, tools="system message" if in_system else "nowhere")
    probe.tools = [tool]
    word = probe.word()
    referring = _tool({_KEY: {"$ref": "#/$defs/Value"}}, **{"$defs": {"Value": _string(word)}})
    words = {name: probe.word() for name in (_KEY, *_SCHEMA_KEYWORDS)}
    text = probe.text(user, tools=[_tool({name: _string(word) for name, word in words.items()})])
    hidden = frozenset(name for name, word in words.items() if word not in text)
    return replace(
        support,
        unwrapped_tools=_TOOL_NAME in probe.text(user, tools=[tool["function"]]),
        definitions=word in probe.text(user, tools=[referring]),
        hidden_parameters=frozenset() if _KEY in hidden else hidden,
    )


def _needs_thinking_parts(probe: _Prober) -> bool:
    user = probe.message("user")
    word = probe.word()
    parts = [{"type": "thinking", "thinking": word}, {"type": "text", "text": probe.word()}]
    text = probe.text(user, {**probe.message("assistant"), "content": parts})
    by_key = probe.text(user, {**probe.message("assistant"), "reasoning_content": word})
    # A template that prints the list itself also prints its keys.
    return word in text and word not in by_key and "'thinking'" not in text and '"thinking"' not in text


def _probe_roles(probe: _Prober, support: TemplateSupport) -> TemplateSupport:
    system, user, assistant = map(probe.message, ("system", "user", "assistant"))
    has_system = system["content"] in probe.text(system, user)
    ending_in_assistant = probe.text(system, user, assistant)
    alone = probe.text(system if has_system else assistant)
    return replace(
        support,
        system=has_system,
        system_needs_final_user=has_system and bool(ending_in_assistant) and not probe.shows(system, user, assistant),
        several_systems=probe.shows_roles("system", "system", "user"),
        later_system=all(probe.shows_roles(*roles) for roles in _LATER_SYSTEMS),
        any_role=probe.shows(user, {"role": "critic", "content": probe.word()}),
        repeated_roles=probe.shows_roles("user", "user")
        and probe.shows_roles("user", "assistant", "assistant", "user"),
        assistant_first=probe.shows_roles("assistant", "user"),
        no_user=(system if has_system else assistant)["content"] in alone and (not probe.tools or _TOOL_NAME in alone),
        empty_assistant=probe.shows(user, new_message("assistant", ""), probe.message("user")),
        needs_thinking_parts=_needs_thinking_parts(probe),
    )


def _shows_arguments(probe: _Prober, as_object: bool) -> bool:
    probe.object_arguments = as_object
    user = probe.message("user")
    asking, result = probe.calls()
    text = probe.text(user, asking, result) or probe.text(user, asking)
    word = _words(asking)[0]
    return word in text and repr({_KEY: word}) not in text  # A template that expects text would print the dict.


def _probe_ids(probe: _Prober, how_many: int) -> Literal["unread", "any", "nine characters", "named"]:
    user = probe.message("user")
    asking, *results = probe.calls(how_many)
    call = asking["tool_calls"][0]
    text = probe.text(user, asking)
    if call["id"] in text and call["function"]["name"] not in text:
        return "named"
    if text and not probe.text(user, probe.calls(id="call_" + "0" * 35)[0]):
        return "nine characters"
    with_ids = probe.text(user, asking, *results)
    for call, result in zip(asking["tool_calls"], results, strict=True):
        del call["id"], result["tool_call_id"]
    return "unread" if probe.text(user, asking, *results) == with_ids else "any"


def _call_opening(probe: _Prober, results: bool) -> str | None:
    """Returns None unless the template opens the calls of every turn with the same text."""
    user = probe.message("user")
    rounds = [probe.calls()[: 1 + results] for _ in range(2)]
    names = [messages[0]["tool_calls"][0]["function"]["name"] for messages in rounds]
    text = probe.text(user, *rounds[0], *rounds[1])
    if not all(name in text for name in names):
        return None
    before = text.partition(names[0])[0]
    with_content = probe.text(user, new_message("assistant", "@"))
    opening = before[len(commonprefix([before, with_content])) :]  # noqa: RUF071 (They are not paths.)
    return opening if opening and opening + names[1] in text else None


def _probe_content_beside_calls(probe: _Prober, support: TemplateSupport) -> TemplateSupport:
    user = probe.message("user")
    asking, *results = probe.calls()[: 1 + support.results]
    content = probe.word()
    reasoning = probe.word()

    def text(**fields: Any) -> str:
        return probe.text(user, {**asking, **fields}, *results)

    # Gemma 4 writes the content after the results and then ends the turn, which leaves the model none to answer in.
    is_shown = content in (
        text(content=content).partition(results[0]["content"])[0] if results else text(content=content)
    )
    keys = dict.fromkeys(("reasoning", "reasoning_content", "thinking"), reasoning)
    with_both = text(**keys, content=content)
    return replace(
        support,
        needs_null_content=0 < len(text(content=None)) < len(text()),
        content_beside_calls=is_shown,
        call_opening=None if is_shown else _call_opening(probe, support.results),
        reasoning_beside_both=reasoning in with_both or (bool(with_both) and reasoning not in text(**keys)),
    )


def _probe_calls(probe: _Prober, support: TemplateSupport) -> TemplateSupport:
    user, answer, next_user = map(probe.message, ("user", "assistant", "user"))
    as_text = _shows_arguments(probe, as_object=False)
    as_object = _shows_arguments(probe, as_object=True)
    probe.object_arguments = as_object
    asking, result = probe.calls()
    strays = probe.shows(user, answer, result, probe.message("assistant"), next_user) and probe.shows(user, result)
    if not (as_text or as_object):
        return replace(
            support,
            calls=False,
            ids="unread" if probe.shows(user, answer, probe.message("tool")) or not strays else "any",
            results=strays,
            stray_results=strays,
            user_after_result=probe.shows(user, answer, result, next_user),
        )
    results = probe.shows(user, asking, result, *probe.calls(), answer, next_user)
    several = probe.shows(user, *probe.calls(2)[: 3 if results else 1])
    support = replace(
        support,
        assistant_first=support.assistant_first and probe.shows(*[asking, result][: 1 + results], next_user),
        object_arguments=as_object,
        text_arguments=as_text,
        ids=_probe_ids(probe, 2 if several else 1),
        several_calls=several,
        results=results,
        stray_results=strays,
        user_after_call=probe.shows(user, asking, next_user),
        user_after_result=probe.shows(user, asking, result, next_user),
    )
    return _probe_content_beside_calls(probe, support)


@lru_cache(maxsize=_TEMPLATES_KEPT)
def template_support(source: str, named_tokens: tuple[tuple[str, str], ...], with_tools: bool) -> TemplateSupport:
    """Probes a template. Some lay out the messages differently when there are tools, so each case is probed apart."""
    probe = _Prober(source, dict(named_tokens))
    support = TemplateSupport()
    user = probe.message("user")
    if not probe.text(user) and probe.text(user, tools=[]):
        probe.tools = []
        support = replace(support, needs_tool_list=True)
    if with_tools:
        support = _probe_tools(probe, support)
    if not probe.shows(user):
        # It may need a variable or a system message that the probes lack, so nothing can be told from them.
        return TemplateSupport(needs_tool_list=support.needs_tool_list)
    return _probe_calls(probe, _probe_roles(probe, support))


@lru_cache(maxsize=_TEMPLATES_KEPT)
def image_roles(source: str, named_tokens: tuple[tuple[str, str], ...], placeholder: str) -> frozenset[str]:
    """The roles in whose messages a template writes one placeholder for an image part, and the text around it."""
    probe = _Prober(source, dict(named_tokens))
    user = probe.message("user")
    asking, result = probe.calls()
    before = probe.word()
    after = probe.word()
    parts = [{"type": "text", "text": before}, {"type": "image"}, {"type": "text", "text": after}]
    conversations: dict[str, list[CheckedMessage]] = {
        "system": [{**probe.message("system"), "content": parts}, user],
        "user": [{**user, "content": parts}],
        "assistant": [user, {**probe.message("assistant"), "content": parts}, probe.message("user")],
        "tool": [user, asking, {**result, "content": parts}],
    }
    texts = {role: probe.text(*messages) for role, messages in conversations.items()}
    return frozenset(
        role for role, text in texts.items() if text.count(placeholder) == 1 and before in text and after in text
    )
