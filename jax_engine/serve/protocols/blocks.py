"""The base of the routes whose answer is a list of blocks: /v1/responses and /v1/messages.

A block is a run of reasoning, a run of text, or one tool call. A stream starts, extends and ends each in turn, and an
unstreamed reply is what is left at the end of that stream.
"""

import json
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from io import StringIO
from typing import TypeVar

from jax_engine.core.events import Event, ToolCall
from jax_engine.core.pacing import pause
from jax_engine.core.updates import Update
from jax_engine.serve.images import ImageFields
from jax_engine.serve.preprocessor import RawRequest
from jax_engine.serve.protocols.blocks_body import BlocksBody
from jax_engine.serve.protocols.bodies import Json
from jax_engine.serve.protocols.chat_requests import chat_request
from jax_engine.serve.protocols.handler import BatchLine, RouteHandler
from jax_engine.serve.protocols.issued_ids import IdIssuer
from jax_engine.serve.service import Service

B = TypeVar("B", bound=BlocksBody)


@dataclass
class Block:
    """One part of an answer."""

    index: int
    kind: type[Event]
    fields: Json  # its type, ids and whatever else is known at its start, under the protocol's names
    text: StringIO = field(default_factory=StringIO)  # For a tool call, this is its input.
    is_cut: bool = False  # whether the answer was cut off inside it


def _in_valid_unicode(call: ToolCall) -> ToolCall:
    """A model may escape half of a surrogate pair. Once decoded, neither an SDK nor our own history would take it."""
    if "\\ud" not in call.arguments:
        return call
    decoded = json.dumps(json.loads(call.arguments), ensure_ascii=False)
    return ToolCall(call.name, decoded.encode("utf-16", "surrogatepass").decode("utf-16", "replace"))


class BlocksHandler(RouteHandler[B]):
    """Divides one answer into blocks, and counts its tokens. A subclass says how its protocol writes them."""

    names_events = True
    keeps_streamed_answer = True

    def __init__(self, body: B, service: Service, batch_line: BatchLine | None = None) -> None:
        super().__init__(body, service, batch_line)
        self.ids = IdIssuer()  # `raw_requests` replaces it with the conversation's.
        self._transcript = body.transcript()
        self.blocks: list[Block] = []  # those that have ended
        self.open_block: Block | None = None
        self.last_update: Update | None = None
        self.cached_tokens = 0
        self.output_tokens = 0
        self.reasoning_tokens = 0

    @abstractmethod
    def new_block(self, event: Event) -> tuple[Json, str]:
        """The `fields` and the first text of the block that this event starts."""

    @abstractmethod
    def start_chunks(self, block: Block) -> Iterable[Json]: ...

    @abstractmethod
    def delta_chunk(self, block: Block, text: str) -> Json: ...

    @abstractmethod
    def end_chunks(self, block: Block) -> Iterable[Json]: ...

    @abstractmethod
    def reply(self) -> Json:
        """The whole reply, as far as it has got."""

    @property
    def prompt_tokens(self) -> int:
        return len(self.requests[0].prompt)

    def images(self) -> ImageFields:
        return self._transcript.images(self.body.prompt_field)

    def raw_requests(self) -> Sequence[RawRequest]:
        body = self.body
        transcript = self._transcript
        conversation = body.conversation(transcript, self.tokenizer.named_tokens)
        raw_request, self.ids = chat_request(
            self,
            conversation,
            body.sampling_params(self.defaults),
            prompt_field=body.prompt_field,
            structure_field=body.format_field if body.answer_structure() else "structured_outputs",
            cache_key=body.cache_key(),
            past_ids=reversed(transcript.ids),
        )
        return [raw_request]

    def response(self, answers: Sequence[Sequence[Update]]) -> Json:
        for _ in self.chunks(0, answers[0][0]):
            pause()
        return self.reply()

    def chunks(self, index: int, update: Update) -> Iterator[Json]:
        if update.finish_reason == "abort":
            self.service.check_ready()  # If the server is stopping or asleep, clients try again after this error.
        if not (self.output_tokens or self.batch_line):
            self.cached_tokens = update.cached_tokens
        self.output_tokens += len(update.token_ids)
        self.reasoning_tokens = update.reasoning_tokens
        yield from self.opening_chunks()
        for event in update.events:
            yield from self._add(_in_valid_unicode(event) if isinstance(event, ToolCall) else event)
        if update.finish_reason:
            self.last_update = update
            yield from self._end_block(is_cut=update.finish_reason != "stop")

    def opening_chunks(self) -> Iterable[Json]:
        """What goes before an update's blocks, once its tokens have been counted."""
        return ()

    def is_slow(self, index: int, update: Update) -> bool:
        """A tool call comes whole, and the end of any block may repeat all its text."""
        kinds = {type(event) for event in update.events}
        if self.open_block:
            kinds.add(self.open_block.kind)
        return len(kinds) > 1 or ToolCall in kinds or update.finish_reason is not None

    def _add(self, event: Event) -> Iterator[Json]:
        if self.open_block and not isinstance(event, self.open_block.kind):
            yield from self._end_block()
        if self.open_block and not isinstance(event, ToolCall):
            text = event.text
        else:
            fields, text = self.new_block(event)
            self.open_block = Block(len(self.blocks), type(event), fields)
            yield from self.start_chunks(self.open_block)
        self.open_block.text.write(text)
        yield self.delta_chunk(self.open_block, text)
        if isinstance(event, ToolCall):
            yield from self._end_block()

    def _end_block(self, is_cut: bool = False) -> Iterator[Json]:
        if block := self.open_block:
            block.is_cut = is_cut
            self.open_block = None
            self.blocks.append(block)
            yield from self.end_chunks(block)
