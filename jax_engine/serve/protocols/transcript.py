"""What the bodies of /v1/responses and /v1/messages share. Each holds its history in pieces, which become messages."""

import logging
from abc import abstractmethod
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, ClassVar

from pydantic import Field

from jax_engine.core.checks import InvalidRequestError, shown
from jax_engine.core.pacing import pause
from jax_engine.core.request.sampling import SamplingParams
from jax_engine.serve.protocols.bodies import CallFields, Json, SamplingFields, Unsupported
from jax_engine.serve.protocols.openai.chat_bodies import check_variables
from jax_engine.text.conversation import MAX_MESSAGES, MAX_TOOLS, Conversation

logger = logging.getLogger(__name__)

MAX_PIECES = 4 * MAX_MESSAGES  # A turn may be several items or blocks.


@dataclass
class _Turn:
    role: str
    texts: list[str] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    tool_calls: list[Json] = field(default_factory=list)
    tool_call_id: str = ""

    def message(self) -> Json:
        """Templates test whether a key is present, so empty values are left out."""
        pause()
        reasoning = "\n".join(self.reasoning)
        optional = {"tool_calls": self.tool_calls, "tool_call_id": self.tool_call_id}
        optional |= {"reasoning": reasoning, "reasoning_content": reasoning}
        content = ("\n\n" if self.role == "system" else "\n").join(self.texts)
        return {"role": self.role, "content": content, **{key: value for key, value in optional.items() if value}}


class Transcript:
    """Builds chat messages. Neighbouring pieces from the assistant are one turn, as are the leading instructions."""

    def __init__(self) -> None:
        self.ids: list[str] = []  # those in the history that this server may have issued, oldest first
        self._turns: list[_Turn] = []

    def add_text(self, role: str, text: str) -> None:
        is_instruction = role in ("system", "developer")
        if not text and role != "user":
            return
        if role == "assistant":
            self._assistant().texts.append(text)
        elif is_instruction and not self._turns:
            self._turns.append(_Turn("system", [text]))
        elif is_instruction and len(self._turns) == 1 and self._turns[0].role == "system":
            self._turns[0].texts.append(text)
        else:
            self._turns.append(_Turn(role, [text]))

    def add_reasoning(self, text: str) -> None:
        if text:
            self._assistant().reasoning.append(text)

    def add_call(self, id: str, name: str, arguments: str | Json) -> None:
        self.ids.append(id)
        function = {"name": name, "arguments": arguments}
        self._assistant().tool_calls.append({"id": id, "type": "function", "function": function})

    def add_result(self, call_id: str, text: str) -> None:
        self._turns.append(_Turn("tool", [text], tool_call_id=call_id))

    def messages(self, field: str) -> list[Json]:
        """`field` is the protocol's name for the history."""
        if not 0 < len(self._turns) <= MAX_MESSAGES:
            raise InvalidRequestError(field, f"{field} must make 1 to {MAX_MESSAGES} messages, not {len(self._turns)}")
        if any(len(turn.tool_calls) > MAX_TOOLS for turn in self._turns):
            raise InvalidRequestError(field, f"{field} may have at most {MAX_TOOLS} tool calls in one turn")
        return [turn.message() for turn in self._turns]

    def _assistant(self) -> _Turn:
        if not self._turns or self._turns[-1].role != "assistant":
            self._turns.append(_Turn("assistant"))
        return self._turns[-1]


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
        "response_format": ({"type": "text"},),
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
