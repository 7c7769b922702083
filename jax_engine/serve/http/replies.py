"""Sends JSON as HTTP responses. A long body is sent in pieces."""

from collections.abc import Awaitable, Callable, Iterator, Mapping
from functools import partial

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import Scope, Send

from jax_engine.serve.protocols.bodies import Json
from jax_engine.serve.protocols.refusals import MESSAGES_PATH, Refusal, error_object
from jax_engine.serve.protocols.writing import as_json, fragments

OffLoop = Callable[[Callable[[], bytes]], Awaitable[bytes]]

_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_PIECE_BYTES = 2**18


def reply(body: Json, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """A response for a small body, which is written on the event loop."""
    return Response(as_json(body), status, headers, "application/json")


def error_reply(refused: Refusal, scope: Scope, headers: Mapping[str, str] | None = None) -> Response:
    """The error has the shape of the route's protocol. Clients of every protocol list the models."""
    path = scope["path"]
    if path.startswith("/v1/models") and "anthropic-version" in Headers(scope=scope):
        path = MESSAGES_PATH
    return reply(error_object(refused, path), refused.status, headers or _ERROR_HEADERS.get(refused.status))


def _next_piece(text: Iterator[str]) -> bytes:
    """The next piece of the text. Only the last piece is shorter than `_PIECE_BYTES`."""
    piece = bytearray()
    for fragment in text:
        piece += fragment.encode()
        if len(piece) >= _PIECE_BYTES:
            break
    return bytes(piece)


async def send_text(text: Iterator[str], off_loop: OffLoop, send: Send) -> None:
    """Adds to a response that has begun. The next piece is made only when the caller has taken the last."""
    while piece := await off_loop(partial(_next_piece, text)):
        await send({"type": "http.response.body", "body": piece, "more_body": True})
        if len(piece) < _PIECE_BYTES:
            return


async def send_json(build: Callable[[], Json], off_loop: OffLoop, send: Send) -> None:
    """Sends a whole response of any size. `build` runs off the event loop."""

    def written() -> Iterator[str]:
        yield from fragments(build())

    text = written()
    first = await off_loop(partial(_next_piece, text))
    is_whole = len(first) < _PIECE_BYTES
    headers = [(b"content-type", b"application/json")]
    if is_whole:
        headers.append((b"content-length", b"%d" % len(first)))
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await send({"type": "http.response.body", "body": first, "more_body": not is_whole})
    if not is_whole:
        await send_text(text, off_loop, send)
        await send({"type": "http.response.body"})


class LongJsonResponse(Response):
    """The reply of a route whose JSON may be large."""

    def __init__(self, build: Callable[[], Json], off_loop: OffLoop) -> None:
        super().__init__()
        self._build = build
        self._off_loop = off_loop

    async def __call__(self, scope: object, receive: object, send: Send) -> None:
        await send_json(self._build, self._off_loop, send)
