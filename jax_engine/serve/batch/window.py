"""The lines that are with the engine: enough to keep it busy, and no more.

They take the server's translation, but not its event loop, which would wake for every token.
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
from jax_engine.serve.batch.rows import Row, repeatable
from jax_engine.serve.config import ServerConfig
from jax_engine.serve.cost import check_collected
from jax_engine.serve.preprocessor import RawRequest
from jax_engine.serve.protocols.bodies import Json
from jax_engine.serve.protocols.openai.chat_bodies import Conversation
from jax_engine.serve.protocols.refusals import refusal
from jax_engine.serve.protocols.translation import Translation
from jax_engine.serve.service import Service

MAX_OPEN_BYTES = 2**28  # of the lines themselves
_SEQUENCES_A_SEAT = 4  # Two steps may be in flight and end all of theirs, while the next lines are tokenised.


@dataclass
class _Open:
    line: Line
    custom_id: str | int | None
    label: str
    translation: Translation[Any]
    sequences: int
    first: RawRequest
    ids: list[int]
    collector: ChoiceCollector = field(default_factory=lambda: ChoiceCollector(compact=True))
    refusal: InvalidRequestError | None = None  # if its answers outgrew the limit


async def _service(instance: ModelInstance, config: ServerConfig) -> Service:
    """A translation finds the tokenizer, limits and settings in a `Service`, which must be made on an event loop."""
    service = Service(config, instance.config.model)
    service.start(instance)
    instance.engine.on_failure = lambda: None  # It would call the event loop, which ends with this function.
    return service


class Window:
    def __init__(
        self,
        instance: ModelInstance,
        config: ServerConfig,
        defaults: Mapping[str, Any],
        seed: int | None,
        date: str | None,
    ) -> None:
        """`date` is what a chat template takes for today, so that the day of the run changes no prompt."""
        instance.validator.request([0], SamplingParams(**defaults), spare_seed=0)  # A wrong flag would fail every line.
        self._engine, self._service = instance.engine, asyncio.run(_service(instance, config))
        self._defaults, self._seed = defaults, seed
        self._simple_tokens = instance.sampling_defaults.get("max_tokens", SIMPLE_PROMPT_TOKENS)
        self._clock = {"strftime_now": datetime.fromisoformat(date).strftime} if date else {}
        self._most_sequences = _SEQUENCES_A_SEAT * instance.limits.max_num_seqs
        self._open: dict[int, _Open] = {}  # by the engine's ids
        self._ended: SimpleQueue[_Open | Row] = SimpleQueue()
        self.lines = self._sequences = self._bytes = 0

    @property
    def is_full(self) -> bool:
        return self._sequences >= self._most_sequences or self._bytes >= MAX_OPEN_BYTES

    @property
    def has_row(self) -> bool:
        return not self._ended.empty()

    def start(self, line: Line, label: str) -> None:
        self.lines += 1
        id = None
        try:
            body = line.fields()
            id = custom_id(body)
            kind, body = route(body, {"request_id": label, **self._defaults}, self._simple_tokens)
            translation = kind(kind.body_type.read(body), self._service)
            if translation.body.stream:
                raise InvalidRequestError("stream", "stream cannot be true in a batch file; leave it out")
            if isinstance(chat := translation.body, Conversation):
                chat.chat_template_kwargs = self._clock | chat.chat_template_kwargs
            # A line that others could overtake would hold up all their rows.
            asks = [replace(ask, priority=0) for ask in translation.asks()]
            translation.requests = requests = self._requests(asks, line)
        except Exception as error:
            self._ended.put(Row(line, id, refusal(error)))
            return
        ids = self._engine.new_ids(len(requests))
        opened = _Open(line, id, label, translation, sum(request.sampling.n for request in requests), asks[0], ids)
        self._sequences, self._bytes = self._sequences + opened.sequences, self._bytes + len(line.raw)
        self._open.update(dict.fromkeys(ids, opened))
        self._engine.submit(ids, requests, self._receive)

    def next_row(self) -> Row:
        """Waits for any line to end."""
        ended = self._ended.get()
        self.lines -= 1
        if isinstance(ended, Row):
            return ended
        self._sequences, self._bytes = self._sequences - ended.sequences, self._bytes - len(ended.line.raw)
        choices = ended.collector.choices()
        for id in ended.ids:
            del self._open[id]
        body = self._body(ended, choices)
        cut_short = 0 if "error" in body else sum(choice.finish_reason == "length" for choice in choices)
        return Row(ended.line, ended.custom_id, body, cut_short)

    def _requests(self, asks: list[RawRequest], line: Line) -> list[Request]:
        """A seed follows from the line's place, not from how many lines this run has seen."""
        seeds = []
        if self._seed is not None:
            digests = (hashlib.sha256(f"{self._seed} {line.place} {index}".encode()) for index in range(len(asks)))
            seeds = [int.from_bytes(digest.digest()[:8], "little") >> 1 for digest in digests]
        return self._service.preparer.requests("", asks, seeds=seeds)

    def _receive(self, updates: list[Update]) -> None:
        """The sink, on the engine's thread."""
        for update in updates:
            opened = self._open[update.request_id]
            opened.collector.add(update)
            try:
                check_collected(opened.collector)
            except InvalidRequestError as error:
                opened.refusal = error
                self._engine.abort(opened.ids)
            if update.finish_reason and opened.collector.num_finished == opened.sequences:
                self._ended.put(opened)

    def _body(self, ended: _Open, choices: list[Update]) -> Json:
        if ended.refusal:
            return refusal(ended.refusal)
        for choice in choices:
            if choice.finish_reason in ("error", "abort"):
                self._engine.check_running()  # What the engine's own failure ended has no answer yet, and gets no row.
                return refusal(ended.first.failure(choice))
        try:
            return repeatable(ended.translation.response(ended.collector.choices_by_request()), ended.label)
        except Exception as error:
            return refusal(error)
