"""Renders a conversation so that all of it reaches the prompt, whatever the template has a place for.

A conversation that the template shows in full is passed to it unchanged, and renders as it does in transformers.
"""

from collections.abc import Sequence
from dataclasses import replace

from jax_engine.media.reader import ImageReader
from jax_engine.text.chat_template import ChatInput, RenderedChat, validated_messages
from jax_engine.text.conversation import Conversation
from jax_engine.text.history import tool_list, turns
from jax_engine.text.history.calls import CallFitter
from jax_engine.text.history.hidden import HiddenTexts
from jax_engine.text.history.images import TaggedImages
from jax_engine.text.history.probes import TemplateSupport, image_roles, template_support
from jax_engine.text.history.tool_list import Tool, WriteCalls
from jax_engine.text.image_parts import image_source
from jax_engine.text.messages import CheckedMessage, new_message
from jax_engine.text.template_program import TemplateRefusedError, TextLimit
from jax_engine.text.tokenizer import Tokenizer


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
    if not tools or support.tools != "variable":
        return tokenizer.render(replace(chat, tools=[] if support.needs_tool_list else None), limit)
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
    conversation: Conversation,
    template: str,
    tokenizer: Tokenizer,
    limit: TextLimit,
    write_calls: WriteCalls,
    reader: ImageReader,
) -> RenderedChat:
    """Validates and renders a conversation. `write_calls` writes tool calls in the model's syntax."""
    tools = (conversation.tools if conversation.callable_tools else None) or ()
    tagged = TaggedImages(conversation.messages)
    markers = reader.require_processor(tagged.parts[0][1]).markers if tagged.parts else None
    sources = [image_source(part, field) for part, field in tagged.parts]
    reader.check_count(sources)
    chat = ChatInput(
        messages=tagged.messages,
        tools=tools,
        template=template,
        add_generation_prompt=conversation.add_generation_prompt,
        continue_final_message=conversation.continue_final_message,
        variables=conversation.variables,
    )
    validated = validated_messages(template, chat, limit)
    named_tokens = tuple(tokenizer.named_tokens.items())
    support = template_support(template, named_tokens, bool(tools))
    messages = _fitted_messages(validated, tools, support, template, write_calls)
    hidden = HiddenTexts()
    for message in messages:
        if message["role"] == "assistant":
            is_continued = chat.continue_final_message and message is messages[-1]
            if support.call_opening and message["content"] and "tool_calls" in message and not is_continued:
                hidden.move_before_calls(message, support.call_opening)
            _fit_content(message, support, is_continued)
    if markers:
        tagged.give_to_template(messages, image_roles(template, named_tokens, markers.placeholder))
    chat = replace(chat, messages=messages, validated=validated)
    try:
        prompt = _render_with_tools(chat, tools, support, tokenizer, limit)
    except TemplateRefusedError:
        if not hidden.hide_spelt_markers(messages):
            raise
        prompt = _render_with_tools(chat, tools, support, tokenizer, limit)
    prompt = hidden.put_back(prompt)
    if not markers:
        return prompt
    prompt, order = tagged.placed(prompt, markers)
    return replace(prompt, images=tuple(reader.open([sources[index] for index in order])))
