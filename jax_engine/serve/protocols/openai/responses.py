"""/v1/responses. Its output items are the answer's blocks."""

from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any

from jax_engine.core.events import Content, Event, Reasoning
from jax_engine.serve.protocols.blocks import Block, BlocksHandler
from jax_engine.serve.protocols.bodies import Body, Json
from jax_engine.serve.protocols.handler import BatchLine
from jax_engine.serve.protocols.openai.responses_body import ResponsesBody
from jax_engine.serve.protocols.openai.responses_input import packed_reasoning
from jax_engine.serve.protocols.openai.responses_tools import CustomTool, HostedTool, custom_input
from jax_engine.serve.protocols.refusals import RESPONSES_PATH, Refusal, error_object
from jax_engine.serve.protocols.writing import prewritten
from jax_engine.serve.service import Service

# For each type of item: what its events are called, and the key under which its whole text is sent.
_TEXT_NAMES = {
    "message": ("output_text", "text"),
    "reasoning": ("reasoning_text", "text"),
    "function_call": ("function_call_arguments", "arguments"),
    "custom_tool_call": ("custom_tool_call_input", "input"),
}
_STATUSES = {"stop": "completed", "length": "incomplete", "abort": "cancelled"}


def _as_sent(value: Any) -> Any:
    """A part of the body as JSON again. A schema inside it is shared, and not copied."""
    if isinstance(value, list):
        return list(map(_as_sent, value))
    if not isinstance(value, Body):
        return value
    fields = type(value).model_fields
    return {fields[name].alias or name: _as_sent(item) for name, item in vars(value).items() if item is not None}


def _part(block: Block, text: str) -> Json | None:
    """The one part in the `content` of a message or of reasoning."""
    if block.kind is Content:
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
    return {"type": "reasoning_text", "text": text} if block.kind is Reasoning else None


class ResponsesHandler(BlocksHandler[ResponsesBody]):
    path = RESPONSES_PATH
    body_type = ResponsesBody
    id_prefix = "resp_"
    streams_too_long_error = True  # Codex recognises it only in `response.failed`.

    def __init__(self, body: ResponsesBody, service: Service, batch_line: BatchLine | None = None) -> None:
        super().__init__(body, service, batch_line)
        self._sequence_numbers = count()
        self._packs_reasoning = "reasoning.encrypted_content" in body.include
        self._error: Json | None = None
        echoed = {
            "instructions": body.instructions,
            "tools": [tool for tool in body.tools if not isinstance(tool, HostedTool)],
            "tool_choice": body.tool_choice,
            "parallel_tool_calls": body.parallel_tool_calls,
            "max_output_tokens": body.max_output_tokens,
            "temperature": self.defaults.get("temperature", 1.0) if body.temperature is None else body.temperature,
            "top_p": self.defaults.get("top_p", 1.0) if body.top_p is None else body.top_p,
            "reasoning": body.reasoning,
            "text": body.text,
            "metadata": body.metadata,
        }
        self._echoed = {name: prewritten(name, _as_sent(value)) for name, value in echoed.items()}

    def reply(self) -> Json:
        status = self._status()
        return {
            "id": self.id,
            "object": "response",
            "created_at": self.created,
            "model": self.model,
            "status": status,
            "error": self._error,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "output": [self._item(block) for block in self.blocks],
            "usage": self._usage() if self.last_update else None,
            "store": False,
            "previous_response_id": None,
            "truncation": "disabled",
            **self._echoed,
        }

    def first_chunks(self) -> Sequence[Json]:
        return [self._event(name, response=self.reply()) for name in ("created", "in_progress")]

    def idle_chunks(self) -> Sequence[Json]:
        """Codex counts only events as signs of life, and not comments. Neither of these changes a client's state."""
        if self.open_block:
            return [self.delta_chunk(self.open_block, "")]
        return [self._event("in_progress", response=self.reply())]

    def last_chunks(self) -> Sequence[Json]:
        """No event is named for a cancelled response."""
        return [self._event("completed" if self._status() == "completed" else "incomplete", response=self.reply())]

    def error_chunks(self, refused: Refusal) -> Sequence[Json]:
        """Codex does not try again after `invalid_prompt`."""
        code = error_object(refused, self.path)["error"]["code"] or "invalid_prompt"
        self._error = {"code": code, "message": refused.message}
        return [self._event("failed", response=self.reply())]

    def new_block(self, event: Event) -> tuple[Json, str]:
        if isinstance(event, Content):
            return {"type": "message", "id": self.ids.new("msg"), "role": "assistant"}, event.text
        if isinstance(event, Reasoning):
            return {"type": "reasoning", "id": self.ids.new("rs"), "summary": []}, event.text
        fields = {"call_id": self.ids.new("call"), "name": event.name}
        if offered := self.body.toolbox.offered.get(event.name):
            fields["name"] = offered.tool.name
            if offered.namespace:
                fields["namespace"] = offered.namespace.name
            if isinstance(offered.tool, CustomTool):
                return {"type": "custom_tool_call", "id": self.ids.new("ctc"), **fields}, custom_input(event.arguments)
        return {"type": "function_call", "id": self.ids.new("fc"), **fields}, event.arguments

    def start_chunks(self, block: Block) -> Iterator[Json]:
        part = _part(block, "")
        empty: Json = {"content": []} if part else {_TEXT_NAMES[block.fields["type"]][1]: ""}
        item = {**block.fields, "status": "in_progress", **empty}
        yield self._event("output_item.added", output_index=block.index, item=item)
        if part:
            yield self._item_event("content_part.added", block, part=part)

    def delta_chunk(self, block: Block, text: str) -> Json:
        return self._text_event("delta", block, delta=text)

    def end_chunks(self, block: Block) -> Iterator[Json]:
        text = block.text.getvalue()
        whole = {_TEXT_NAMES[block.fields["type"]][1]: text}
        if block.fields["type"] == "function_call":
            whole["name"] = block.fields["name"]
        yield self._text_event("done", block, **whole)
        if part := _part(block, text):
            yield self._item_event("content_part.done", block, part=part)
        yield self._event("output_item.done", output_index=block.index, item=self._item(block))

    def _status(self) -> str:
        if self._error:
            return "failed"
        finish_reason = self.last_update and self.last_update.finish_reason
        return _STATUSES[finish_reason] if finish_reason else "in_progress"

    def _usage(self) -> Json:
        return {
            "input_tokens": self.prompt_tokens,
            "input_tokens_details": {"cached_tokens": self.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": self.output_tokens,
            "output_tokens_details": {"reasoning_tokens": self.reasoning_tokens},
            "total_tokens": self.prompt_tokens + self.output_tokens,
        }

    def _item(self, block: Block) -> Json:
        text = block.text.getvalue()
        item = {**block.fields, "status": "incomplete" if block.is_cut else "completed"}
        if block.kind is Reasoning and self._packs_reasoning:
            item["encrypted_content"] = packed_reasoning(text)
        part = _part(block, text)
        return item | ({"content": [part]} if part else {_TEXT_NAMES[block.fields["type"]][1]: text})

    def _event(self, event_name: str, **fields: Any) -> Json:
        return {"type": f"response.{event_name}", "sequence_number": next(self._sequence_numbers), **fields}

    def _item_event(self, event_name: str, block: Block, **fields: Any) -> Json:
        if block.kind in (Content, Reasoning):
            fields["content_index"] = 0
        return self._event(event_name, item_id=block.fields["id"], output_index=block.index, **fields)

    def _text_event(self, stage: str, block: Block, **fields: Any) -> Json:
        if block.kind is Content:
            fields["logprobs"] = []
        return self._item_event(f"{_TEXT_NAMES[block.fields['type']][0]}.{stage}", block, **fields)
