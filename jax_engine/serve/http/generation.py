"""Runs a route handler's call, and sends its result as JSON or as server-sent events."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Iterator
from functools import partial
from typing import Any

from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from jax_engine.core.checks import PromptTooLongError
from jax_engine.serve.call import Call
from jax_engine.serve.cost import ANSWER_TOKEN_BYTES
from jax_engine.serve.http.reading import while_connected
from jax_engine.serve.http.replies import OffLoop, send_json, send_text
from jax_engine.serve.protocols.bodies import Json
from jax_engine.serve.protocols.handler import RouteHandler
from jax_engine.serve.protocols.refusals import refusal
from jax_engine.serve.protocols.writing import as_json, fragments
from jax_engine.serve.quota import Ticket

# A stream that has `idle_chunks` is never silent for more than twice this. Proxies commonly give up after 60 s, and
# Codex after 300.
KEEP_ALIVE_SECONDS = 10

_DONE = b"data: [DONE]\n\n"
_STREAM_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Or nginx would hold the tokens back.
)


class GenerationResponse(Response):
    """It sends nothing until the engine has the request, so even a refused stream gets its error's HTTP status."""

    def __init__(self, handler: RouteHandler[Any], ticket: Ticket) -> None:
        super().__init__()
        self._handler = handler
        self._ticket = ticket
        self._off_loop = partial(handler.service.off_loop, ticket, kind="reply")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await while_connected(self._answer(send), receive)

    async def _answer(self, send: Send) -> None:
        handler = self._handler
        stream = _EventStream(handler, self._ticket, self._off_loop, send)
        try:
            async with handler.service.call(
                self._ticket, handler.label, handler.raw_requests, handler.images, handler.body.stream
            ) as call:
                handler.requests = call.requests
                handler.call = call
                if handler.body.stream:
                    return await stream.answer(call)
                answers = await call.answers()
                return await send_json(partial(handler.response, answers), self._off_loop, send)
        except PromptTooLongError as error:
            if not (handler.body.stream and handler.streams_too_long_error):
                raise
            await stream.refuse(error)


class _EventStream:
    """Writes a handler's chunks as server-sent events."""

    def __init__(self, handler: RouteHandler[Any], ticket: Ticket, off_loop: OffLoop, send: Send) -> None:
        self._handler = handler
        self._ticket = ticket
        self._off_loop = off_loop
        self._send = send
        self._is_silent = False
        # A long event is sent in pieces, and no other may come between them. It also guards the handler's state.
        self._writing = asyncio.Lock()

    async def answer(self, call: Call) -> None:
        handler = self._handler
        await self._start()
        keeping_alive = asyncio.create_task(self._keep_alive())
        try:
            async for index, update in call.updates():
                if handler.keeps_streamed_answer:
                    self._ticket.hold(len(update.token_ids) * ANSWER_TOKEN_BYTES)
                await self._write(partial(handler.chunks, index, update), handler.is_slow(index, update))
            await self._write(handler.last_chunks, handler.keeps_streamed_answer)
        except Exception as error:
            call.abort()  # Its other choices must not run on while a slow reader holds up this last message.
            await self._write(partial(handler.error_chunks, refusal(error)), handler.keeps_streamed_answer)
        finally:
            keeping_alive.cancel()
        await self._end()

    async def refuse(self, error: Exception) -> None:
        """Sends a whole stream that holds only this error."""
        handler = self._handler
        await self._start()
        await self._write(partial(handler.error_chunks, refusal(error)), handler.keeps_streamed_answer)
        await self._end()

    async def _start(self) -> None:
        await self._send({"type": "http.response.start", "status": 200, "headers": list(_STREAM_HEADERS)})
        await self._write(self._handler.first_chunks, self._handler.keeps_streamed_answer)

    async def _end(self) -> None:
        await self._send({"type": "http.response.body", "body": b"" if self._handler.names_events else _DONE})

    async def _keep_alive(self) -> None:
        """A long prompt, a full queue or a tool call that the parser holds back can each silence it for minutes."""
        while True:
            self._is_silent = True
            await asyncio.sleep(KEEP_ALIVE_SECONDS)
            if self._is_silent and not self._writing.locked():
                await self._write(self._handler.idle_chunks, self._handler.keeps_streamed_answer)

    async def _write(self, chunks: Callable[[], Iterable[Json]], is_slow: bool) -> None:
        async with self._writing:
            if is_slow:
                await send_text(self._long_events(chunks), self._off_loop, self._send_and_note)
            elif text := "".join([f"{self._head(chunk)}{as_json(chunk)}\n\n" for chunk in chunks()]):
                await self._send_and_note({"type": "http.response.body", "body": text.encode(), "more_body": True})

    def _send_and_note(self, message: Message) -> Awaitable[None]:
        self._is_silent = False
        return self._send(message)

    def _long_events(self, chunks: Callable[[], Iterable[Json]]) -> Iterator[str]:
        for chunk in chunks():
            yield self._head(chunk)
            yield from fragments(chunk)
            yield "\n\n"

    def _head(self, chunk: Json) -> str:
        return f"event: {chunk['type']}\ndata: " if self._handler.names_events else "data: "
