"""Bounds the messages that are being received. gRPC tells a message's size only once all of it is in memory."""

import asyncio
from typing import Any

import grpc

from jax_engine.core.checks import InvalidRequestError
from jax_engine.serve.errors import QueueFullError
from jax_engine.serve.listening import BODY_SECONDS

READS_AT_ONCE = 24


class Readers:
    """A slow sender gives up its turn to one who waits. The newest goes first, so stalled calls delay it only once."""

    def __init__(self, patience: float) -> None:
        self._patience = patience  # in seconds
        self._free = READS_AT_ONCE
        self._waiting: dict[asyncio.Future[None], None] = {}

    async def read(self, context: grpc.aio.ServicerContext[Any, Any]) -> bytes | None:
        """The call's next message, or None if it has no more."""
        try:
            async with asyncio.timeout(BODY_SECONDS):
                await self._take_turn()
                reading = asyncio.create_task(context.read())
                try:
                    while not (await asyncio.wait([reading], timeout=self._patience))[0]:
                        if self._waiting:
                            raise QueueFullError(f"{READS_AT_ONCE} requests are arriving slowly; try again shortly")
                finally:
                    reading.cancel()
                    self._pass_turn()
        except TimeoutError:
            raise InvalidRequestError(None, f"the call sent no request within {BODY_SECONDS} s") from None
        return data if isinstance(data := reading.result(), bytes) else None

    async def _take_turn(self) -> None:
        if self._free:
            self._free -= 1
            return
        turn: asyncio.Future[None] = asyncio.Future()
        self._waiting[turn] = None
        try:
            await turn
        except asyncio.CancelledError:
            self._waiting.pop(turn, None)
            if not turn.cancelled():
                self._pass_turn()
            raise

    def _pass_turn(self) -> None:
        while self._waiting:
            turn, _ = self._waiting.popitem()
            if not turn.cancelled():
                turn.set_result(None)
                return
        self._free += 1
