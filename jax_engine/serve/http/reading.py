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

# Aborts, metrics and the schema may exceed the quota of connections by this factor, so generation cannot starve them.
CONTROL_SLACK = 1.05
_USUAL_ABORT_BYTES = 4096
_PARSED_BYTES_PER_BYTE = 4  # Python stores a whole string in four bytes a character if any one needs them.


def is_json(request: Request) -> bool:
    return request.headers.get("content-type", "").partition(";")[0].strip().lower() == "application/json"


async def read_body(request: Request, convert: Callable[[Json], T], is_abort: bool = False) -> T:
    """Reads and parses the JSON body, and returns `convert` of it. Both steps run off the event loop.

    An abort of the usual size skips every quota and queue, so that it works on a server that is full.
    """
    if not is_json(request):
        raise InvalidRequestError(None, "the request needs the header `Content-Type: application/json`")
    _check_size(float(request.headers.get("content-length", 0)))
    ticket: Ticket = request.state.ticket
    service: Service = request.app.state.service
    raw = bytearray()
    async for piece in request.stream():
        raw += piece
        _check_size(len(raw))
        if is_abort and len(raw) <= _USUAL_ABORT_BYTES:
            ticket.hold(_PARSED_BYTES_PER_BYTE * len(piece))
        else:
            ticket.reserve(_PARSED_BYTES_PER_BYTE * len(piece))
    ticket.body_bytes = len(raw)

    def parse() -> tuple[T, int]:
        fields, size = parse_and_measure(raw)
        raw.clear()
        return convert(fields), size

    if is_abort and len(raw) <= _USUAL_ABORT_BYTES:
        return parse()[0]
    if is_abort:  # It takes effect even if its caller disconnects.
        ticket.take(request.app.state.connections, CONTROL_SLACK)
        return (await service.off_loop(ticket, parse, "abort"))[0]
    service.check_room(ticket.tenant)
    ticket.take(request.app.state.connections)
    converted, size = await while_connected(service.off_loop(ticket, parse), request.receive)
    ticket.reserve(size)
    return converted


async def while_connected(work: Coroutine[Any, Any, T], receive: Receive) -> T:
    """Cancels the work if the caller leaves. The body must have been read."""
    working = asyncio.create_task(work)
    leaving = asyncio.create_task(_disconnection(receive))
    try:
        await asyncio.wait((working, leaving), return_when=asyncio.FIRST_COMPLETED)
    finally:
        leaving.cancel()
        working.cancel()
    await asyncio.wait([working])  # The work must end before its ticket is given back.
    if working.cancelled():
        raise ClientDisconnect
    return working.result()


async def _disconnection(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        continue


def _check_size(size: float) -> None:
    if size > MAX_REQUEST_BYTES:
        raise HTTPException(413, f"the body may have at most {MAX_REQUEST_BYTES} bytes")
