"""Turns the arguments of `LLM.chat` and `LLM.stream` into conversations for the chat layer, and those into prompts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

from jax_engine.api.instance import ModelInstance
from jax_engine.api.prompts import Tokenization, TokenizedPrompt
from jax_engine.core import checks
from jax_engine.core.checks import InvalidRequestError
from jax_engine.core.request.sampling import checked_params
from jax_engine.core.settings import one_of
from jax_engine.text.chat import ChatEncoder, ChatSettings
from jax_engine.text.conversation import Conversation, NamedTool, ToolChoice
from jax_engine.text.tools.formats import REASONING_PARSERS, TOOL_PARSERS

# As in vLLM, one of these among the template's variables overrules the argument.
_ALSO_VARIABLES = ("chat_template", "tools", "add_generation_prompt", "continue_final_message")


@dataclass(frozen=True, kw_only=True)
class ChatOptions:
    """The keywords that `chat` and `stream` share. They have not been validated."""

    chat_template: str | None = None
    chat_template_kwargs: Mapping[str, Any] | None = None
    tools: Sequence[Mapping[str, Any]] | None = None
    tool_choice: str | Mapping[str, Any] | None = "auto"
    parallel_tool_calls: bool = True
    add_generation_prompt: bool = True
    continue_final_message: bool = False


def chat_settings(tool_call_parser: str | None, reasoning_parser: str | None) -> ChatSettings:
    """Checks the names of the parsers. vLLM has two more ways to leave the second unset."""
    if reasoning_parser in ("", "none"):
        reasoning_parser = None
    if tool_call_parser is not None:
        one_of(*TOOL_PARSERS)("tool_call_parser", tool_call_parser)
    if reasoning_parser is not None:
        one_of(*REASONING_PARSERS)("reasoning_parser", reasoning_parser)
    return ChatSettings(tool_call_parser=tool_call_parser, reasoning_parser=reasoning_parser)


def listed_conversations(messages: object) -> list[Any]:
    listed = checks.items("messages", messages, checks.INT64_MAX)
    return listed if listed and isinstance(listed[0], list | tuple) else [listed]


def _tool_choice(choice: object) -> ToolChoice:
    match choice:
        case None:
            return "auto"
        case "auto" | "none" | "required":
            return cast(ToolChoice, choice)
        case {"function": {"name": str(name)}}:
            return NamedTool(name)
    forms = "'auto', 'none', 'required' or {'type': 'function', 'function': {'name': ...}}"
    raise InvalidRequestError("tool_choice", f"tool_choice must be {forms}, not {checks.shown(choice)}")


class ChatReader:
    """Reads each conversation of one call."""

    def __init__(
        self, instance: ModelInstance, settings: ChatSettings, options: ChatOptions, tokenization: Tokenization
    ) -> None:
        if not isinstance(options.chat_template_kwargs, Mapping | None):
            message = f"chat_template_kwargs must be a dict, not {checks.shown(options.chat_template_kwargs)}"
            raise InvalidRequestError("chat_template_kwargs", message)
        variables = dict(options.chat_template_kwargs or {})
        options = replace(options, **{name: variables.pop(name) for name in _ALSO_VARIABLES if name in variables})
        self._tokenization = tokenization
        self._prompts = instance.prompt_encoder
        self._chats = ChatEncoder(instance.tokenizer, self._prompts, replace(settings, template=options.chat_template))
        self._empty = Conversation(
            messages=(),
            tools=options.tools,
            tool_choice=_tool_choice(options.tool_choice),
            parallel_tool_calls=checks.flag("parallel_tool_calls", options.parallel_tool_calls),
            add_generation_prompt=options.add_generation_prompt,
            continue_final_message=options.continue_final_message,
            variables=variables,
        )

    def __call__(self, messages: Any, unchecked_params: object) -> TokenizedPrompt:
        params = checked_params(unchecked_params)
        conversation = replace(self._empty, messages=messages)
        if conversation.must_call_tool and params.structured_outputs:
            message = "structured_outputs cannot be used with a tool_choice that forces a call"
            raise InvalidRequestError("structured_outputs", message)
        keep = self._tokenization.keep(params, self._prompts)
        chat = self._chats.prepare(conversation, params, keep is not None)
        tokens = self._prompts.encode(chat.prompt, "messages", bool(self._tokenization.add_special_tokens), keep)
        sources = []
        if chat.params.structured_outputs is not params.structured_outputs:
            sources += ["structured_outputs.json"] if params.structured_outputs else []
            sources += ["tools"] if conversation.callable_tools else []
        return TokenizedPrompt(
            "messages",
            chat.prompt.text,
            tokens,
            chat.params,
            detokenizer=chat.detokenizer,
            structure_field=" with ".join(sources),
            images=self._prompts.images.load(chat.prompt.images, tokens),
        )
