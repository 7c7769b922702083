"""Renders a conversation so that all of it reaches the prompt, whatever the template has a place for.

A conversation that the template shows in full is passed to it unchanged, and renders as it does in transformers.
"""

import re
import secrets
from collections.abc import Sequence
from dataclasses import replace

from jax_engine.text.chat_template import ChatInput, RenderedChat, validated_messages
from jax_engine.text.conversation import Conversation
from jax_engine.text.history import tool_list, turns
from jax_engine.text.history.calls import CallFitter
from jax_engine.text.history.probes import TemplateSupport, template_support
from jax_engine.text.history.tool_list import Tool, WriteCalls
from jax_engine.text.messages import CheckedMessage, new_message
from jax_engine.text.template_program import TemplateRefusedError, TextLimit
from jax_engine.text.tokenizer import Tokenizer


class _ContentBeforeCalls:
    """Puts back the content that a template drops from a message with calls, where the model wrote it.

    It cannot be a message of its own, since Mistral's templates would then refuse the order of the roles. So the name
    of the first call is given a secret tag, which shows the place in the rendered prompt.
    """

    def __init__(self, opening: str) -> None:
        self._opening = opening
        self._secret = secrets.token_hex(12)
        self._contents: dict[str, str] = {}  # by tag

    def take(self, message: CheckedMessage) -> None:
        tag = f"{self._secret}{len(self._contents):08}"
        self._contents[tag] = message["content"]
        message["content"] = ""
        function = message["tool_calls"][0]["function"]
        function["name"] = tag + function["name"]

    def put_back(self, prompt: RenderedChat) -> RenderedChat:
        if not self._contents:
            return prompt
        texts = []
        template_texts = []
        end = 0
        for tag in re.finditer(self._secret + r"\d{8}", prompt.text):
            content = self._contents.pop(tag[0], "")  # A template may name the call again beside its result.
            place = max(tag.start() - len(self._opening), end)
            texts += [prompt.text[end:place], content, prompt.text[place : tag.start()]]
            marks = prompt.template_text
            template_texts += [marks[end:place], "\0" * len(content), marks[place : tag.start()]]
            end = tag.end()
        text = "".join([*texts, prompt.text[end:]])
        return replace(prompt, text=text, template_text="".join([*template_texts, prompt.template_text[end:]]))


def _fit_content(message: CheckedMessage, support: TemplateSupport, is_continued: bool) -> None:
    """Gives an assistant's content the type that the template reads."""
    content = message["content"]
    if support.needs_thinking_parts and message.get("reasoning_content"):
        thinking = {"type": "thinking", "thinking": message["reasoning_content"]}
        message["content"] = [thinking, {"type": "text", "text": content}]
    elif content or is_continued:
        return
    elif "tool_calls" in message:
        message["content"] = None if support.needs_null_content else ""
    elif not support.empty_assistant:
        message["content"] = " "


def _fitted_messages(
    messages: Sequence[CheckedMessage],
    tools: Sequence[Tool],
    support: TemplateSupport,
    template: str,
    write_calls: WriteCalls,
) -> list[CheckedMessage]:
    """It may change the messages in place. Those that it keeps are the same objects, so errors can name them."""
    messages = turns.with_known_roles(messages, support, template)
    if tools and support.tools == "nowhere":
        messages = turns.with_system_text(messages, tool_list.instructions(tools, write_calls))
    elif tools and support.tools == "system message":
        how_to_call = tool_list.instructions((), write_calls)
        messages = turns.with_system_text(messages, how_to_call, tools=tool_list.tools_as_json(tools))
    # Merging may put content beside calls, so it comes before they are fitted.
    messages = turns.without_repeated_roles(messages, support)
    return turns.in_accepted_order(CallFitter(support, write_calls).fit(messages), support)


def _render_with_tools(
    chat: ChatInput, tools: Sequence[Tool], support: TemplateSupport, tokenizer: Tokenizer, limit: TextLimit
) -> RenderedChat:
    """Some templates walk a tool's schema, and fail on whatever they do not expect. No probe could list all of that."""
    shown = tool_list.shown_tools(tools, support)
    try:
        return tokenizer.render(replace(chat, tools=shown), limit)
    except TemplateRefusedError:
        messages = [new_message("user", "")]
        trial = replace(chat, messages=messages, validated=messages, continue_final_message=False, variables={})

        def renders(*tools: Tool) -> bool:
            try:
                tokenizer.render(replace(trial, tools=tools), limit)
            except TemplateRefusedError:
                return False
            return True

        if renders(*shown):  # The messages or the variables are at fault.
            raise
    return tokenizer.render(replace(chat, tools=tool_list.repaired_tools(tools, support, renders)), limit)


def fitted_prompt(
    conversation: Conversation, template: str, tokenizer: Tokenizer, limit: TextLimit, write_calls: WriteCalls
) -> RenderedChat:
    """Validates and renders a conversation. `write_calls` writes tool calls in the model's syntax."""
    tools = (conversation.tools if conversation.callable_tools else None) or ()
    chat = ChatInput(
        messages=conversation.messages,
        tools=tools,
        template=template,
        add_generation_prompt=conversation.add_generation_prompt,
        continue_final_message=conversation.continue_final_message,
        variables=conversation.variables,
    )
    validated = validated_messages(template, chat, limit)
    support = template_support(template, tuple(tokenizer.named_tokens.items()), bool(tools))
    messages = _fitted_messages(validated, tools, support, template, write_calls)
    dropped = _ContentBeforeCalls(support.call_opening or "")
    for message in messages:
        if message["role"] == "assistant":
            is_continued = chat.continue_final_message and message is messages[-1]
            if support.call_opening and message["content"] and "tool_calls" in message and not is_continued:
                dropped.take(message)
            _fit_content(message, support, is_continued)
    chat = replace(chat, messages=messages, validated=validated, tools=[] if support.needs_tool_list else None)
    if tools and support.tools == "variable":
        return dropped.put_back(_render_with_tools(chat, tools, support, tokenizer, limit))
    return dropped.put_back(tokenizer.render(chat, limit))
