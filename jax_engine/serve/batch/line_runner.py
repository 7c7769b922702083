"""Submits a job's lines to the engine, enough at a time to keep it busy, and returns their rows.

The lines go through the server's route handlers, but not through its event loop, which would wake for every token.
"""

import asyncio
import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime
from queue import SimpleQueue
from typing import Any

from jax_engine.api.instance import ModelInstance
from jax_engine.core.checks import InvalidRequestError
from jax_engine.core.request.sampling import SamplingParams
from jax_engine.core.request.types import Request
from jax_engine.core.updates import ChoiceCollector, Update
from jax_engine.serve.batch.lines import SIMPLE_PROMPT_TOKENS, Line, custom_id, route
from jax_engine.serve.batch.rows import Row
from jax_engine.serve.config import ServerConfig
from jax_engine.serve.cost import check_collected, pending_bytes
from jax_engine.serve.images import CallImages
from jax_engine.serve.preprocessor import RawRequest
from jax_engine.serve.protocols.bodies import Json
from jax_engine.serve.protocols.handler import BatchLine, RouteHandler
from jax_engine.serve.protocols.refusals import Refusal, refusal
from jax_engine.serve.service import Service

MAX_OPEN_BYTES = 2**28  # the total size of the lines that are in the engine, with their images
# How many times max_num_seqs to submit. Two steps in flight may each finish all their sequences while the next lines
# are being tokenised.
OVERSUBSCRIPTION = 4


@dataclass
class _OpenLine:
    """A line whose requests are in the engine."""

    line: Line
    custom_id: str | int | None
    handler: RouteHandler[Any]
    sequences: int
    first_raw_request: RawRequest
    ids: list[int]
    bytes: int
    collector: ChoiceCollector = field(default_factory=lambda: ChoiceCollector(compact=True))
    refusal: InvalidRequestError | None = None  # if its answers outgrew the limit


def spare_seed(seed: int, position: int, index: int) -> int:
    """The seed of a line's prompt. It depends on the line's position in the file, so a resumed job gets the same."""
    return int.from_bytes(hashlib.sha256(f"{seed} {position} {index}".encode()).digest()[:8], "little") >> 1


def clock(date: str | None) -> dict[str, Any]:
    """The variables with which a chat template takes `date` for today, so that the day of the run changes no prompt."""
    return {"strftime_now": datetime.fromisoformat(date).strftime} if date else {}


async def _make_service(instance: ModelInstance, config: ServerConfig) -> Service:
    """A handler finds the tokenizer, limits and settings in a `Service`, which must be made on an event loop."""
    service = Service(config, instance.config.model)
    service.start(instance)
    instance.engine.on_failure = lambda: None  # It would call the event loop, which ends with this function.
    return service


class LineRunner:
    """The lines that have been started and whose rows have not been taken yet."""

    def __init__(
        self,
        instance: ModelInstance,
        config: ServerConfig,
        defaults: Mapping[str, Any],
        seed: int | None,
        date: str | None,
    ) -> None:
        if not instance.pooler:  # Otherwise a bad flag would fail every line.
            sampling = {name: value for name, value in defaults.items() if name != "model"}
            instance.validator.request([0], SamplingParams(**sampling), spare_seed=0)
        self._engine = instance.engine
        self._service = asyncio.run(_make_service(instance, config))
        self._defaults = defaults
        self._seed = seed
        self._simple_tokens = instance.sampling_defaults.get("max_tokens", SIMPLE_PROMPT_TOKENS)
        self._clock = clock(date)
        self._max_sequences = OVERSUBSCRIPTION * instance.limits.max_num_seqs
        self._open: dict[int, _OpenLine] = {}  # by the engine's ids
        self._ended: SimpleQueue[_OpenLine | Row] = SimpleQueue()
        self.pending_lines = 0
        self._sequences = 0
        self._bytes = 0

    @property
    def is_full(self) -> bool:
        return self._sequences >= self._max_sequences or self._bytes >= MAX_OPEN_BYTES

    @property
    def has_row(self) -> bool:
        return not self._ended.empty()

    def start(self, line: Line, label: str) -> None:
        """Submits a line. One that is refused has its error row at once."""
        self.pending_lines += 1
        id = None
        path = ""
        try:
            body = line.fields()
            id = custom_id(body)
            handler_type, body = route(body, {"request_id": label, **self._defaults}, self._simple_tokens)
            path = handler_type.path
            handler = handler_type(handler_type.body_type.read(body), self._service, BatchLine(label, self._clock))
            if handler.body.stream:
                raise InvalidRequestError("stream", "stream cannot be true in a batch file; leave it out")
            images = CallImages(self._service.instance.images, handler.images(), transfers=False)
            images.open()
            # Rows are written in order, so a line of low priority would hold up all the rows after it.
            raw_requests = [replace(raw_request, priority=0) for raw_request in handler.raw_requests()]
            handler.requests = requests = self._requests(raw_requests, images, line)
        except Exception as error:
            self._ended.put(Row(line, id, path, refusal(error)))
            return
        ids = self._engine.new_ids(len(requests))
        sequences = sum(request.sampling.n for request in requests)
        size = len(line.raw) + images.file_bytes + pending_bytes(images.pending)
        open_line = _OpenLine(line, id, handler, sequences, raw_requests[0], ids, size)
        self._sequences += open_line.sequences
        self._bytes += open_line.bytes
        self._open.update(dict.fromkeys(ids, open_line))
        self._engine.submit(ids, requests, self._receive)

    def next_row(self) -> Row:
        """Waits for any line to end."""
        ended = self._ended.get()
        self.pending_lines -= 1
        if isinstance(ended, Row):
            return ended
        self._sequences -= ended.sequences
        self._bytes -= ended.bytes
        choices = ended.collector.choices()
        for id in ended.ids:
            del self._open[id]
        result = self._result(ended, choices)
        cut_short = 0 if isinstance(result, Refusal) else sum(choice.finish_reason == "length" for choice in choices)
        return Row(ended.line, ended.custom_id, ended.handler.path, result, cut_short)

    def _requests(self, raw_requests: list[RawRequest], images: CallImages, line: Line) -> list[Request]:
        seeds = []
        if self._seed is not None:
            seeds = [spare_seed(self._seed, line.position, index) for index in range(len(raw_requests))]
        return self._service.preprocessor.requests("", raw_requests, seeds=seeds, images=images.pending)

    def _receive(self, updates: list[Update]) -> None:
        """The engine's sink, which runs on the engine's thread."""
        for update in updates:
            open_line = self._open[update.request_id]
            open_line.collector.add(update)
            try:
                check_collected(open_line.collector)
            except InvalidRequestError as error:
                open_line.refusal = error
                self._engine.abort(open_line.ids)
            if update.finish_reason and open_line.collector.num_finished == open_line.sequences:
                self._ended.put(open_line)

    def _result(self, ended: _OpenLine, choices: list[Update]) -> Json | Refusal:
        if ended.refusal:
            return refusal(ended.refusal)
        for choice in choices:
            if choice.finish_reason in ("error", "abort"):
                self._engine.check_running()  # If the engine itself failed, the line gets no row, and is run again.
                return refusal(ended.first_raw_request.failure(choice))
        try:
            return ended.handler.response(ended.collector.choices_by_request())
        except Exception as error:
            return refusal(error)
