"""A request's body, read up to a limit and parsed off the event loop."""

from collections.abc import Callable
from typing import TypeVar

from starlette.exceptions import HTTPException
from starlette.requests import Request

from jax_engine.serve.listening import MAX_REQUEST_BYTES
from jax_engine.serve.openai.bodies import Json
from jax_engine.serve.openai.parsing import parse_object

T = TypeVar("T")


async def read(request: Request, use: Callable[[Json], T], refusable: bool = True) -> T:
    """What `use` makes of the body. It runs off the event loop too."""
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise ValueError("the request needs the header `Content-Type: application/json`")
    _check_size(int(request.headers.get("content-length", 0)))
    raw = bytearray()
    async for piece in request.stream():
        raw += piece
        _check_size(len(raw))

    def parse() -> T:
        request.state.fields = fields = parse_object(raw)  # An error's `param` is looked for in them.
        used = use(fields)
        # A request may wait long in the queue, and what was ignored in it may be large.
        request.state.fields = dict.fromkeys(fields) | {"sampling_params": fields.get("sampling_params")}
        return used

    return await request.app.state.service.off_loop(request.state.tenant, parse, refusable)


def _check_size(size: int) -> None:
    if size > MAX_REQUEST_BYTES:
        raise HTTPException(413, f"the body may have at most {MAX_REQUEST_BYTES} bytes")
