"""A request's body, read up to a limit and parsed off the event loop."""

from collections.abc import Callable
from typing import TypeVar

from starlette.exceptions import HTTPException
from starlette.requests import Request

from jax_engine.serve.errors import QueueFullError
from jax_engine.serve.listening import MAX_REQUEST_BYTES
from jax_engine.serve.openai.bodies import Json
from jax_engine.serve.openai.parsing import parse_object

T = TypeVar("T")

MAX_UNPARSED_BYTES = 16 * MAX_REQUEST_BYTES  # of all one tenant's bodies
_ALWAYS_READ = 2**16  # uvicorn buffers as much for any connection. So stalled uploads cannot shut out usual requests.


async def read(request: Request, use: Callable[[Json], T], refusable: bool = True) -> T:
    """What `use` makes of the body. It runs off the event loop too."""
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise ValueError("the request needs the header `Content-Type: application/json`")
    _check_size(int(request.headers.get("content-length", 0)))
    raw, tenant, service = bytearray(), request.state.tenant, request.app.state.service

    def parse() -> T:
        request.state.fields = fields = parse_object(raw)  # An error's `param` is looked for in them.
        used = use(fields)
        # A request may wait long in the queue, and what was ignored in it may be large.
        request.state.fields = dict.fromkeys(fields) | {"sampling_params": fields.get("sampling_params")}
        return used

    try:
        async for piece in request.stream():
            raw += piece
            service.unparsed_bytes[tenant] += len(piece)
            _check_size(len(raw))
            if len(raw) > _ALWAYS_READ and service.unparsed_bytes[tenant] > MAX_UNPARSED_BYTES:
                raise QueueFullError(f"over {MAX_UNPARSED_BYTES} bytes of bodies are being read; try again shortly")
        return await service.off_loop(tenant, parse, refusable)
    finally:
        service.unparsed_bytes[tenant] -= len(raw)


def _check_size(size: int) -> None:
    if size > MAX_REQUEST_BYTES:
        raise HTTPException(413, f"the body may have at most {MAX_REQUEST_BYTES} bytes")
