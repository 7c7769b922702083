"""Limits how many messages are received at once, since gRPC reveals a message's size only once it is all in memory."""

import asyncio
from typing import Any

import grpc

from jax_engine.core.checks import InvalidRequestError
from jax_engine.serve.errors import QueueFullError
from jax_engine.serve.listening import BODY_SECONDS

READS_AT_ONCE = 24


class ReadLimiter:
    """Lets `READS_AT_ONCE` calls read at a time. One that takes over `grace_seconds` is refused if others are waiting.

    The newest waiting call goes first, so any number of stalled calls delay it by only one grace period.
    """

    def __init__(self, grace_seconds: float) -> None:
        self._grace_seconds = grace_seconds
        self._free = READS_AT_ONCE
        self._waiting: dict[asyncio.Future[None], None] = {}

    async def read(self, context: grpc.aio.ServicerContext[Any, Any]) -> bytes | None:
        """The call's next message, or None if it has no more."""
        try:
            async with asyncio.timeout(BODY_SECONDS):
                await self._take_turn()
                reading = asyncio.create_task(context.read())
                try:
                    while not reading.done():
                        await asyncio.wait([reading], timeout=self._grace_seconds)
                        if self._waiting and not reading.done():
                            raise QueueFullError(f"{READS_AT_ONCE} requests are arriving slowly; try again shortly")
                finally:
                    reading.cancel()
                    self._pass_turn()
        except TimeoutError:
            raise InvalidRequestError(None, f"the call sent no request within {BODY_SECONDS} s") from None
        data = reading.result()
        return data if isinstance(data, bytes) else None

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
