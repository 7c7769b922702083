"""One caller's requests, from before they are checked until their last update is read."""

import asyncio
from collections.abc import AsyncIterator, Callable
from typing import Any

from jax_engine.core.engine import Engine, EngineStoppedError
from jax_engine.core.request.types import Request
from jax_engine.core.updates import ChoiceCollector, Update
from jax_engine.serve.cost import MAX_CALL_BYTES, check_collected
from jax_engine.serve.errors import EngineUnavailableError, SlowReaderError
from jax_engine.serve.preprocessor import RawRequest
from jax_engine.serve.quota import Ticket

MAX_UNREAD_TOKENS = 16384
_UPDATE_BYTES = 400
_ALTERNATIVE_BYTES = 120


class Call:
    def __init__(self, engine: Engine, ticket: Ticket, label: str) -> None:
        self.tenant, self.label = ticket.tenant, label
        self.ask: RawRequest | None = None  # its first
        self.requests: list[Request] = []
        self.ids: list[int] = []  # the engine's, which are consecutive
        self.aborted = self.failed = False
        self.on_abort: Callable[[], object] = lambda: None
        self.kv_transfer_params: dict[str, Any] | None = None  # for its answer, if the prompts' pages are held
        self.seconds_pulling = 0.0
        self.places = 0  # in the queue: one for each choice that has not ended, and the last until it is closed
        self.collector = ChoiceCollector(compact=True)  # the updates that were passed to `collect`
        self._engine = engine
        self._ticket = ticket
        self._unread_bytes = 0
        self._late_tokens = 0  # of the unread ones, those that came while it was the caller's turn and not ours
        self._answered = 0  # choices
        self._unread: list[Update] | None = []  # None once it has overflowed
        self._filled = asyncio.Event()

    @property
    def is_answered(self) -> bool:
        return self._answered == sum(request.sampling.n for request in self.requests)

    def abort(self) -> None:
        """Each choice that has not ended gets a last update that says so."""
        self.aborted = True
        self.kv_transfer_params = None
        self.on_abort()
        self._engine.abort(self.ids)

    def receive(self, update: Update) -> None:
        if update.finish_reason:
            self._answered += update.finish_reason in ("stop", "length")
            self.failed |= update.finish_reason == "error" and not update.refusal
        if self._unread is not None:
            self._unread.append(update)
            size = _UPDATE_BYTES + (len(update.logprobs[0].top) * _ALTERNATIVE_BYTES if update.logprobs else 0)
            self._unread_bytes += size
            self._ticket.hold(size)
            self._late_tokens += not self._ticket.is_with_workers
            if self._late_tokens > MAX_UNREAD_TOKENS or self._unread_bytes > MAX_CALL_BYTES:
                self._unread = None
                self.abort()
        self._filled.set()

    async def updates(self) -> AsyncIterator[tuple[int, Update]]:
        """What is new in a choice since it was last read, with the index of its request."""
        open_choices = sum(request.sampling.n for request in self.requests)
        while open_choices:
            await self._filled.wait()
            self._filled.clear()
            if self._unread is None:
                raise SlowReaderError(f"the stream was aborted with too many tokens unread; {MAX_UNREAD_TOKENS} may be")
            unread, self._unread = self._unread, []
            self._ticket.hold(-self._unread_bytes)
            self._unread_bytes = self._late_tokens = 0
            for update in unread if len(unread) == 1 else ChoiceCollector.join(unread):
                if update.finish_reason == "error":
                    self._raise(update)
                open_choices -= update.finish_reason is not None
                yield update.request_id - self.ids[0], update
                if (
                    len(update.logprobs) > 1
                ):  # A backlog of logprobs is slow to write, and must not hold the event loop.
                    await asyncio.sleep(0)

    def collect(self, update: Update) -> None:
        """Adds an update to `collector`, and counts its memory against the tenant's quota and the call's limit."""
        bytes_before = self.collector.bytes
        self.collector.add(update)
        self._ticket.hold(self.collector.bytes - bytes_before)
        check_collected(self.collector)

    async def answers(self) -> list[list[Update]]:
        """Waits for the call to finish, and returns each request's whole choices."""
        async for _, update in self.updates():
            self.collect(update)
        return self.collector.choices_by_request()

    def _raise(self, update: Update) -> None:
        try:
            self._engine.check_running()
        except EngineStoppedError as error:
            raise EngineUnavailableError from error
        assert self.ask, "it was submitted"
        raise self.ask.failure(update)
