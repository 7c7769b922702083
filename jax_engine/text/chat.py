"""The chat layer. It turns a conversation into a prompt, the grammar of its answer, and the parser of that answer."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

from jax_engine.core import checks
from jax_engine.core.checks import InvalidRequestError
from jax_engine.core.request.sampling import MAX_STOP_TOKENS, SamplingParams
from jax_engine.core.request.types import DetokenizerFactory
from jax_engine.text.chat_detokenizer import ChatDetokenizer
from jax_engine.text.chat_template import RenderedChat
from jax_engine.text.conversation import Conversation
from jax_engine.text.history.fitting import fitted_prompt
from jax_engine.text.messages import text_of
from jax_engine.text.prompt import PromptEncoder
from jax_engine.text.tokenizer import Tokenizer
from jax_engine.text.tools.answer_format import answer_format
from jax_engine.text.tools.formats import model_format
from jax_engine.text.tools.model_format import ModelFormat


@dataclass(frozen=True, kw_only=True)
class ChatSettings:
    """What an operator may choose in place of what the model's files say."""

    template: str | None = None
    tool_call_parser: str | None = None
    reasoning_parser: str | None = None
    variables: Mapping[str, Any] = field(default_factory=dict)  # A conversation's own overrule these.


class PreparedChat(NamedTuple):
    """What the engine needs to answer a conversation."""

    prompt: RenderedChat
    params: SamplingParams  # the caller's own object, unless the answer's format changed something
    detokenizer: DetokenizerFactory  # It adds events to the request's updates.


class ChatEncoder:
    """Prepares conversations for one model. Its methods may be slow, so they must not run on an event loop."""

    def __init__(self, tokenizer: Tokenizer, prompts: PromptEncoder, settings: ChatSettings) -> None:
        self._tokenizer = tokenizer
        self._prompts = prompts
        self._settings = settings

    def render(self, conversation: Conversation) -> RenderedChat:
        """The prompt alone, for a caller who only counts or reads its tokens."""
        return self._render(conversation, truncates=False)[0]

    def prepare(self, conversation: Conversation, params: SamplingParams, truncates: bool = False) -> PreparedChat:
        """`truncates` says that the prompt will be cut to fit, so that it need not be refused for its length."""
        prompt, format = self._render(conversation, truncates)
        begun = ""
        if conversation.continue_final_message and conversation.messages[-1]["role"] == "assistant":
            begun = text_of(conversation.messages[-1].get("content") or "", "messages")
        answer = answer_format(format, conversation, params.structured_outputs, prompt.text, begun, self._tokenizer)
        # A structured answer's text must satisfy the structure, so it cannot also hold the reasoning.
        text_is_content = params.structured_outputs is not None
        if answer.structure is not params.structured_outputs:
            params = replace(params, structured_outputs=answer.structure)
        if answer.turn_end_ids and not params.ignore_eos:
            given = () if params.stop_token_ids is None else params.stop_token_ids
            ids = checks.token_ids("stop_token_ids", given, checks.INT64_MAX, MAX_STOP_TOKENS)
            params = replace(params, stop_token_ids=[*ids, *answer.turn_end_ids])
        detokenizer = partial(ChatDetokenizer, self._tokenizer, answer, text_is_content)
        return PreparedChat(prompt.followed_by(answer.prefill), params, detokenizer)

    def _render(self, conversation: Conversation, truncates: bool) -> tuple[RenderedChat, ModelFormat]:
        settings = self._settings
        tokenizer = self._tokenizer
        template = settings.template or tokenizer.template_for(bool(conversation.callable_tools))
        if not template:
            raise InvalidRequestError(
                "messages",
                f"messages need a chat template, and {tokenizer.name_or_path} has no chat template; give one as "
                "--chat-template or chat_template, or use a plain prompt",
            )
        if settings.variables:
            conversation = replace(conversation, variables={**settings.variables, **conversation.variables})
        format = model_format(
            template, settings.tool_call_parser, settings.reasoning_parser, tokenizer.response_template
        )
        if not truncates:
            self._prompts.check_count(conversation.messages)
        prompts = self._prompts
        prompt = fitted_prompt(
            conversation, template, tokenizer, prompts.limit, format.tool_calls.write, prompts.images
        )
        return prompt, format
