"""A request's body, read up to a limit and parsed off the event loop."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive

from jax_engine.core.checks import InvalidRequestError
from jax_engine.serve.listening import MAX_REQUEST_BYTES
from jax_engine.serve.protocols.bodies import Json
from jax_engine.serve.protocols.parsing import parse_and_measure
from jax_engine.serve.quota import Ticket
from jax_engine.serve.service import Service

T = TypeVar("T")

SLACK = 1.05  # Aborts and metrics still find connections when requests to generate have taken all of theirs.
_USUAL_ABORT_BYTES = 4096
_PARSED_BYTES_A_BYTE = 4  # Python stores a whole string in four bytes a character if any one needs them.


async def read(request: Request, use: Callable[[Json], T], is_abort: bool = False) -> T:
    """What `use` makes of the body. It runs off the event loop too. A usual abort waits for nothing at all."""
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise InvalidRequestError(None, "the request needs the header `Content-Type: application/json`")
    _check_size(float(request.headers.get("content-length", 0)))
    ticket: Ticket = request.state.ticket
    service: Service = request.app.state.service
    raw = bytearray()
    async for piece in request.stream():
        raw += piece
        _check_size(len(raw))
        count = ticket.hold if is_abort and len(raw) <= _USUAL_ABORT_BYTES else ticket.reserve
        count(_PARSED_BYTES_A_BYTE * len(piece))
    ticket.body_bytes = len(raw)

    def parse() -> tuple[T, int]:
        fields, size = parse_and_measure(raw)
        raw.clear()
        return use(fields), size

    if is_abort and len(raw) <= _USUAL_ABORT_BYTES:
        return parse()[0]
    if is_abort:  # It counts even if its caller does not wait for the reply.
        ticket.take(request.app.state.connections, SLACK)
        return (await service.off_loop(ticket, parse, "abort"))[0]
    service.check_room(ticket.tenant)
    ticket.take(request.app.state.connections)
    used, size = await while_connected(service.off_loop(ticket, parse), request.receive)
    ticket.reserve(size)
    return used


async def while_connected(work: Coroutine[Any, Any, T], receive: Receive) -> T:
    """Cancels the work if the caller leaves. The body must have been read."""
    working = asyncio.create_task(work)
    leaving = asyncio.create_task(_disconnection(receive))
    try:
        await asyncio.wait((working, leaving), return_when=asyncio.FIRST_COMPLETED)
    finally:
        leaving.cancel()
        working.cancel()
    await asyncio.wait([working])  # Its ticket must outlast it.
    if working.cancelled():
        raise ClientDisconnect
    return working.result()


async def _disconnection(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        continue


def _check_size(size: float) -> None:
    if size > MAX_REQUEST_BYTES:
        raise HTTPException(413, f"the body may have at most {MAX_REQUEST_BYTES} bytes")
