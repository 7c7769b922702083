"""Runs a route handler's call, and sends its result as JSON or as server-sent events."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from jax_engine.core.updates import Update
from jax_engine.serve.call import Call
from jax_engine.serve.http.reading import while_connected
from jax_engine.serve.http.replies import events, send_json, send_text
from jax_engine.serve.protocols.bodies import Json
from jax_engine.serve.protocols.handler import RouteHandler
from jax_engine.serve.protocols.refusals import refusal
from jax_engine.serve.protocols.writing import fragments
from jax_engine.serve.quota import Ticket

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
        async with handler.service.call(self._ticket, handler.label, handler.raw_requests) as call:
            handler.requests = call.requests
            if handler.body.stream:
                return await self._stream(call, send)
            answers = await call.answers()
            transfer = {"kv_transfer_params": call.kv_transfer_params}
            return await send_json(lambda: handler.response(answers) | transfer, self._off_loop, send)

    async def _stream(self, call: Call, send: Send) -> None:
        handler = self._handler
        await send({"type": "http.response.start", "status": 200, "headers": list(_STREAM_HEADERS)})
        try:
            async for index, update in call.updates():
                if handler.is_slow(index, update):
                    await send_text(self._long_event(call, index, update), self._off_loop, send)
                else:
                    body = events([self._chunk(call, index, update)])
                    await send({"type": "http.response.body", "body": body, "more_body": True})
            last = events(handler.last_chunks())
        except Exception as error:
            call.abort()  # Its other choices must not run on while a slow reader holds up this last message.
            last = events([refusal(error)])
        await send({"type": "http.response.body", "body": last + b"data: [DONE]\n\n"})

    def _chunk(self, call: Call, index: int, update: Update) -> Json:
        chunk = self._handler.chunk(index, update)
        if update.finish_reason and (transfer := call.kv_transfer_params):
            chunk["kv_transfer_params"] = transfer
        return chunk

    def _long_event(self, call: Call, index: int, update: Update) -> Iterator[str]:
        yield "data: "
        yield from fragments(self._chunk(call, index, update))
        yield "\n\n"
