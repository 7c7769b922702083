"""Fits a conversation to a chat template, so that all of it reaches the prompt."""

from collections.abc import Mapping
from typing import Any

from jax_engine.text.chat_template import ChatInput
from jax_engine.text.conversation import Conversation
from jax_engine.text.tokenizer import Tokenizer
from jax_engine.text.tools.formats import ModelFormat


def _shown_tool(tool: Mapping[str, Any]) -> Mapping[str, Any]:
    if "function" not in tool:
        return tool
    return {**tool, "function": {key: value for key, value in tool["function"].items() if key != "strict"}}


def fitted(conversation: Conversation, template: str, tokenizer: Tokenizer, format: ModelFormat) -> ChatInput:
    return ChatInput(
        messages=conversation.messages,
        tools=list(map(_shown_tool, conversation.tools or ())) if conversation.callable_tools else None,
        template_may_omit_tools=conversation.must_call_tool,
        template=template,
        add_generation_prompt=conversation.add_generation_prompt,
        continue_final_message=conversation.continue_final_message,
        variables=conversation.variables,
    )
