"""What the bodies of /v1/responses and /v1/messages share."""

import logging
from abc import abstractmethod
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any, ClassVar

from pydantic import Field

from jax_engine.core.checks import shown
from jax_engine.core.request.sampling import SamplingParams
from jax_engine.serve.protocols.bodies import CallFields, Json, SamplingFields, Unsupported
from jax_engine.serve.protocols.openai.chat_bodies import check_variables
from jax_engine.serve.protocols.transcript import Transcript
from jax_engine.text.conversation import Conversation

logger = logging.getLogger(__name__)


def function_tool(name: str, description: str | None, parameters: Json | None, strict: bool | None) -> Json:
    """A tool in the shape that `Conversation` takes."""
    function = {"name": name, "description": description, "parameters": parameters, "strict": strict}
    return {"type": "function", "function": {key: value for key, value in function.items() if value is not None}}


def log_left_out(tool_types: Iterable[str]) -> None:
    """An agent sends the same tools on every turn, so each set of them is logged once."""
    if types := sorted(set(tool_types)):
        _log_once(shown(types))


@lru_cache(maxsize=256)
def _log_once(tool_types: str) -> None:
    logger.warning(
        "A request has tools of the types %s, which this server lacks; the model is not shown them", tool_types
    )


class BlocksBody(CallFields, SamplingFields):
    """A conversation with one answer. vLLM's sampling fields may be sent beside the protocol's own."""

    unsupported: ClassVar[Unsupported] = {
        **CallFields.unsupported,
        **SamplingFields.unsupported,
        "n": (1,),
        "prompt_logprobs": (),
        "return_token_ids": (False,),
        "kv_transfer_params": ({},),
        "ec_transfer_params": ({},),
        "chat_template": (),
        # A body that was moved from chat completions may still have these, and would get another answer without them.
        "response_format": ({"type": "text"},),
        "max_completion_tokens": (),
        "reasoning_effort": (),
        "documents": ([],),
        "add_generation_prompt": (True,),
        "continue_final_message": (False,),
    }
    prompt_field: ClassVar[str]
    format_field: ClassVar[str]  # the field that gives the answer's structure

    chat_template_kwargs: Json = Field(default_factory=dict)

    @abstractmethod
    def transcript(self) -> Transcript: ...

    @abstractmethod
    def own_conversation(self, messages: list[Json]) -> Conversation:
        """The conversation that the protocol's own fields describe."""

    @abstractmethod
    def own_sampling(self) -> Json:
        """The fields of `SamplingParams` that the protocol has other names for. None means that one was not sent."""

    @abstractmethod
    def answer_structure(self) -> Json | None:
        """`format_field`, as arguments of `StructuredOutputsParams`."""

    @abstractmethod
    def cache_key(self) -> str | None:
        """The caller's name for the conversation or its user."""

    def conversation(self, transcript: Transcript, named_tokens: Collection[str]) -> Conversation:
        check_variables(self.chat_template_kwargs, named_tokens)
        conversation = self.own_conversation(transcript.messages(self.prompt_field))
        return replace(conversation, variables={**conversation.variables, **self.chat_template_kwargs})

    def sampling_params(self, defaults: Mapping[str, Any]) -> SamplingParams:
        """Without a limit, the answer may fill the context."""
        sent = {name: value for name, value in self.own_sampling().items() if value is not None}
        return self.params({"max_tokens": None, **defaults}, **sent)

    def structure(self) -> Json | None:
        return self.structure_with(self.answer_structure(), self.format_field)
