"""/v1/messages and /v1/messages/count_tokens."""

import json
from collections.abc import Iterator, Sequence

from jax_engine.core.checks import InvalidRequestError
from jax_engine.core.events import Content, Event, Reasoning, ToolCall
from jax_engine.serve.protocols.anthropic.body import CountTokensBody, MessagesBody
from jax_engine.serve.protocols.blocks import Block, BlocksHandler
from jax_engine.serve.protocols.bodies import Json
from jax_engine.serve.protocols.refusals import MESSAGES_PATH
from jax_engine.serve.protocols.vllm.tokens import Counting, conversation_tokens
from jax_engine.serve.service import Service

# For each kind of block: the type of its deltas, and the key of their text.
_DELTAS: dict[type[Event], tuple[str, str]] = {
    Content: ("text_delta", "text"),
    Reasoning: ("thinking_delta", "thinking"),
    ToolCall: ("input_json_delta", "partial_json"),
}


def count_tokens(body: CountTokensBody, service: Service) -> Counting:
    """It may be slow, so it runs off the event loop."""
    service.check_model(body.model)
    transcript = body.transcript()

    def answer() -> Json:
        conversation = body.conversation(transcript, service.instance.tokenizer.named_tokens)
        return {"input_tokens": len(conversation_tokens(conversation, service, add_special_tokens=False))}

    return Counting(transcript.images(body.prompt_field), answer)


def _content_block(block: Block, text: str) -> Json:
    if block.kind is ToolCall:
        return {**block.fields, "input": json.loads(text or "{}")}
    return {**block.fields, _DELTAS[block.kind][1]: text}


def _delta(block: Block, delta: Json) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": delta}


class MessagesHandler(BlocksHandler[MessagesBody]):
    path = MESSAGES_PATH
    body_type = MessagesBody
    id_prefix = "msg_"

    _has_started = False

    def reply(self) -> Json:
        return {
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": [_content_block(block, block.text.getvalue()) for block in self.blocks],
            **self._stop(),
            "usage": self._usage(),
        }

    def opening_chunks(self) -> Iterator[Json]:
        """The message starts with the first token, since only then is it known how much of the prompt was cached."""
        if not self._has_started:
            self._has_started = True
            usage = self._prompt_usage() | {"output_tokens": 0}
            yield {"type": "message_start", "message": self.reply() | {"usage": usage}}

    def idle_chunks(self) -> Sequence[Json]:
        """The SDKs hide a ping from their callers, whose own timers see only a delta."""
        return [self.delta_chunk(self.open_block, "") if self.open_block else {"type": "ping"}]

    def last_chunks(self) -> Sequence[Json]:
        return [{"type": "message_delta", "delta": self._stop(), "usage": self._usage()}, {"type": "message_stop"}]

    def new_block(self, event: Event) -> tuple[Json, str]:
        if isinstance(event, Content):
            return {"type": "text"}, event.text
        if isinstance(event, Reasoning):
            return {"type": "thinking", "signature": self.ids.new("sig")}, event.text
        return {"type": "tool_use", "id": self.ids.new("toolu"), "name": event.name}, event.arguments

    def start_chunks(self, block: Block) -> Iterator[Json]:
        empty = _content_block(block, "")
        if block.kind is Reasoning:
            empty["signature"] = ""
        yield {"type": "content_block_start", "index": block.index, "content_block": empty}

    def delta_chunk(self, block: Block, text: str) -> Json:
        delta_type, key = _DELTAS[block.kind]
        return _delta(block, {"type": delta_type, key: text})

    def end_chunks(self, block: Block) -> Iterator[Json]:
        if block.kind is Reasoning:
            yield _delta(block, {"type": "signature_delta", "signature": block.fields["signature"]})
        yield {"type": "content_block_stop", "index": block.index}

    def _stop(self) -> Json:
        """An abort is an error, since the protocol has no stop reason for it and part of an answer is not the whole."""
        last = self.last_update
        if last is None:
            return {"stop_reason": None, "stop_sequence": None}
        if last.finish_reason == "abort":
            raise InvalidRequestError(None, "the request was aborted")
        if last.finish_reason == "length":
            # The server may have a lower limit on answers than the request's.
            is_full = self.prompt_tokens + self.output_tokens >= self.service.instance.limits.max_model_len
            has_tokens_left = self.output_tokens < self.body.max_tokens
            reason = "model_context_window_exceeded" if is_full and has_tokens_left else "max_tokens"
        elif any(block.kind is ToolCall for block in self.blocks):
            reason = "tool_use"
        else:
            reason = "stop_sequence" if isinstance(last.stop_reason, str) else "end_turn"
        return {"stop_reason": reason, "stop_sequence": last.stop_reason if reason == "stop_sequence" else None}

    def _prompt_usage(self) -> Json:
        """The three counts add up to the prompt."""
        return {
            "input_tokens": self.prompt_tokens - self.cached_tokens,
            "cache_read_input_tokens": self.cached_tokens,
            "cache_creation_input_tokens": 0,
        }

    def _usage(self) -> Json:
        details = {"thinking_tokens": self.reasoning_tokens}
        return self._prompt_usage() | {"output_tokens": self.output_tokens, "output_tokens_details": details}
