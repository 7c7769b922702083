"""Runs a translation for one HTTP request, for as long as its caller is there."""

import asyncio
from functools import partial
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from jax_engine.core.updates import Update
from jax_engine.serve.call import Call
from jax_engine.serve.http.replies import events, reply
from jax_engine.serve.openai.refusals import STATUSES, refusal
from jax_engine.serve.openai.translation import Translation

_STREAM_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Or nginx would hold the tokens back.
)


class Generation(Response):
    """Nothing is sent until the engine has the request, so a refusal keeps its own status even for a stream."""

    def __init__(self, translation: Translation[Any], tenant: str) -> None:
        super().__init__()
        self._translation, self._tenant = translation, tenant
        self._off_loop = partial(translation.service.off_loop, tenant, refusable=False)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answering = asyncio.create_task(self._answer(scope, receive, send))
        leaving = asyncio.create_task(_disconnection(receive))
        try:
            await asyncio.wait((answering, leaving), return_when=asyncio.FIRST_COMPLETED)
        finally:
            leaving.cancel()
            answering.cancel()
        if answering.done():
            answering.result()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        translation = self._translation
        async with translation.service.call(self._tenant, translation.label, translation.asks) as call:
            translation.requests = call.requests
            if translation.body.stream:
                return await self._stream(call, send)
            answers = await call.answers()
            transfer = {"kv_transfer_params": call.kv_transfer_params}
            response = await self._off_loop(lambda: reply(translation.response(answers) | transfer))
            return await response(scope, receive, send)

    async def _stream(self, call: Call, send: Send) -> None:
        translation = self._translation
        await send({"type": "http.response.start", "status": 200, "headers": list(_STREAM_HEADERS)})
        try:
            async for index, update in call.updates():
                if translation.is_slow(index, update):
                    body = await self._off_loop(partial(self._event, call, index, update))
                else:
                    body = self._event(call, index, update)
                await send({"type": "http.response.body", "body": body, "more_body": True})
            last = events(translation.last_chunks())
        except tuple(STATUSES) as error:
            call.abort()  # Its other choices must not run on while a slow reader holds up this last message.
            last = events([refusal(error, {})])
        await send({"type": "http.response.body", "body": last + b"data: [DONE]\n\n"})

    def _event(self, call: Call, index: int, update: Update) -> bytes:
        chunk = self._translation.chunk(index, update)
        if update.finish_reason and (transfer := call.kv_transfer_params):
            chunk["kv_transfer_params"] = transfer
        return events([chunk])


async def _disconnection(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        continue
