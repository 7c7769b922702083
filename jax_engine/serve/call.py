"""One caller's requests, from before they are checked until their last update is read."""

import asyncio
from collections.abc import AsyncIterator, Callable
from typing import Any

from jax_engine.core.engine import Engine, EngineStoppedError
from jax_engine.core.request import Request
from jax_engine.core.updates import Update, join, join_by_choice
from jax_engine.serve.errors import RequestFailedError, SlowReaderError, UnavailableError

MAX_UNREAD_TOKENS = 16384


class Call:
    def __init__(self, engine: Engine, tenant: str, label: str) -> None:
        self.tenant, self.label = tenant, label
        self.requests: list[Request] = []
        self.ids: list[int] = []  # the engine's, which are consecutive
        self.aborted = self.closed = self.failed = False
        self.on_abort: Callable[[], object] = lambda: None
        self.kv_transfer_params: dict[str, Any] | None = None  # for its answer, if the prompts' pages are held
        self.seconds_pulling = 0.0
        self.places = 0  # in the queue: one for each choice that has not ended, and the last until it is closed
        self._engine = engine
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
            if len(self._unread) > MAX_UNREAD_TOKENS:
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
                raise SlowReaderError(f"the stream was aborted with more than {MAX_UNREAD_TOKENS} tokens unread")
            unread, self._unread = self._unread, []
            for update in unread if len(unread) == 1 else join_by_choice(unread):
                if update.finish_reason == "error":
                    self._raise(update)
                open_choices -= update.finish_reason is not None
                yield update.request_id - self.ids[0], update

    async def answers(self) -> list[list[Update]]:
        """For each request, each of its choices whole."""
        parts: list[list[list[Update]]] = [[[] for _ in range(request.sampling.n)] for request in self.requests]
        async for index, update in self.updates():
            parts[index][update.choice].append(update)
        return [list(map(join, choices)) for choices in parts]

    def _raise(self, update: Update) -> None:
        try:
            self._engine.check_running()
        except EngineStoppedError as error:
            raise UnavailableError(str(error)) from error
        raise update.refusal or RequestFailedError(update.stop_reason)
