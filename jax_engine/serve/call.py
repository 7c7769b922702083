"""The requests of one HTTP request or RPC, from before they are validated until their last update is read."""

import asyncio
from collections.abc import AsyncIterator, Callable
from typing import Any

import numpy as np

from jax_engine.core.engine import Engine, EngineStoppedError
from jax_engine.core.request.types import Request
from jax_engine.core.updates import ChoiceCollector, Update
from jax_engine.serve.cost import MAX_CALL_BYTES, check_collected
from jax_engine.serve.errors import EngineUnavailableError, SlowReaderError
from jax_engine.serve.preprocessor import RawRequest
from jax_engine.serve.quota import Ticket

MAX_UNREAD_TOKENS = 16384
# Estimates of the memory of an unread update, and of each alternative in its logprobs.
_UPDATE_BYTES = 400
_ALTERNATIVE_BYTES = 120


class Call:
    """A call's requests, and the buffer in which their updates wait for the transport to read them."""

    def __init__(self, engine: Engine, ticket: Ticket, label: str) -> None:
        self.tenant = ticket.tenant
        self.label = label  # the caller's request id, by which it can abort; it need not be unique
        self.first_raw_request: RawRequest | None = None
        self.requests: list[Request] = []
        self.ids: list[int] = []  # the engine's ids of the requests, which are consecutive
        self.aborted = False
        self.failed = False  # whether a choice ended with an error that is not the caller's
        self.on_abort: Callable[[], object] = lambda: None
        self.kv_transfer_params: dict[str, Any] | None = None  # for the reply, if pages are held for a decode worker
        self.ec_transfer_params: dict[str, Any] | None = None  # for the reply of an encoder worker
        self.on_pooled: Callable[[np.ndarray], object] = lambda _: None
        self.seconds_pulling = 0.0  # spent fetching the prompts' pages from a prefill worker
        # What counts against max_num_queued_reqs: the unfinished choices, and at least 1 until the call is closed.
        self.queued_sequences = 0
        self.collector = ChoiceCollector(compact=True)  # the updates that were passed to `collect`
        self._engine = engine
        self._ticket = ticket
        self._answered_choices = 0
        self._buffer: list[Update] | None = []  # None once it has overflowed
        self._buffer_bytes = 0
        self._unread_tokens = 0  # It leaves out those that arrived while the server itself was holding up the reader.
        self._has_updates = asyncio.Event()

    @property
    def is_answered(self) -> bool:
        """Whether every choice has finished, with no abort or error."""
        return self._answered_choices == sum(request.sampling.n for request in self.requests)

    @property
    def adapter_name(self) -> str | None:
        return self.first_raw_request.model if self.first_raw_request and self.requests[0].adapter else None

    def abort(self) -> None:
        """Each unfinished choice gets a last update, whose finish reason is "abort"."""
        self.aborted = True
        self.kv_transfer_params = None
        self.on_abort()
        self._engine.abort(self.ids)

    def receive(self, update: Update) -> None:
        """Buffers an update from the engine, and aborts the call if its reader has fallen too far behind."""
        if update.finish_reason:
            self._answered_choices += update.finish_reason in ("stop", "length")
            self.failed |= update.finish_reason == "error" and not update.refusal
        if update.pooled is not None:
            self.on_pooled(update.pooled)
        if self._buffer is not None:
            self._buffer.append(update)
            size = _UPDATE_BYTES + (len(update.logprobs[0].top) * _ALTERNATIVE_BYTES if update.logprobs else 0)
            self._buffer_bytes += size
            self._ticket.hold(size)
            self._unread_tokens += not self._ticket.is_off_loop
            if self._unread_tokens > MAX_UNREAD_TOKENS or self._buffer_bytes > MAX_CALL_BYTES:
                self._buffer = None
                self.abort()
        self._has_updates.set()

    async def updates(self) -> AsyncIterator[tuple[int, Update]]:
        """Yields a request's index and an update. Updates of one choice that have piled up are joined into one."""
        open_choices = sum(request.sampling.n for request in self.requests)
        while open_choices:
            await self._has_updates.wait()
            self._has_updates.clear()
            if self._buffer is None:
                raise SlowReaderError(f"the stream was aborted with too many tokens unread; {MAX_UNREAD_TOKENS} may be")
            backlog = self._buffer
            self._buffer = []
            self._ticket.hold(-self._buffer_bytes)
            self._buffer_bytes = self._unread_tokens = 0
            for update in backlog if len(backlog) == 1 else ChoiceCollector.join(backlog):
                if update.finish_reason == "error":
                    self._raise(update)
                open_choices -= update.finish_reason is not None
                yield update.request_id - self.ids[0], update
                # Many logprobs are slow to write, so other calls get the event loop between two choices.
                if len(update.logprobs) > 1:
                    await asyncio.sleep(0)

    def collect(self, update: Update) -> None:
        """Adds an update to `collector`, and counts its memory against the tenant's quota and the call's limit."""
        bytes_before = self.collector.bytes
        self.collector.add(update)
        pooled_bytes = 0 if update.pooled is None else update.pooled.nbytes
        self._ticket.hold(self.collector.bytes - bytes_before + pooled_bytes)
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
        assert self.first_raw_request, "only a call that was submitted has updates"
        raise self.first_raw_request.failure(update)
