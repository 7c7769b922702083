"""Strict JSON on the wire, in ASCII, so that no character of a model's can end a line of a stream."""

import io
import json
from collections.abc import Iterable, Mapping

from starlette.responses import Response

from jax_engine.serve.openai.bodies import Json

_ENCODER = json.JSONEncoder(allow_nan=False, check_circular=False, separators=(",", ":"))
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


def events(chunks: Iterable[Json]) -> bytes:
    return "".join([f"data: {_ENCODER.encode(chunk)}\n\n" for chunk in chunks]).encode()


def reply(body: Json, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """Written piece by piece: `encode` is one call into C, during which no other thread could run."""
    text = io.StringIO()
    text.writelines(_ENCODER.iterencode(body))
    return Response(text.getvalue(), status, headers, "application/json")


def error_reply(body: Json, headers: Mapping[str, str] | None = None) -> Response:
    status = body["error"]["code"]
    return reply(body, status, headers or _ERROR_HEADERS.get(status))
