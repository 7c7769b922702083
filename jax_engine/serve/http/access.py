"""The outermost layers of the HTTP application: the access log with its request ids, and the root path."""

from collections.abc import Awaitable

from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.routing import Match
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from jax_engine.serve.access_log import ID_HEADER, Access
from jax_engine.serve.config import ServerConfig
from jax_engine.serve.listening import address

REPLY_ID_HEADERS = (ID_HEADER, "request-id")  # OpenAI's clients read the first, and Anthropic's the second.
_PROBES = ("/health", "/ping", "/metrics")
_CLIENT_LEFT = 499  # nginx's status for a request whose client left before any reply


class AccessLogMiddleware:
    """Gives every request an id, returns it in the reply's headers, and logs the request when it ends."""

    def __init__(self, app: ASGIApp, config: ServerConfig) -> None:
        self._app = app
        self._config = config

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        access = Access(self._config, Headers(scope=scope).get(ID_HEADER))
        if not access.sent_id:  # The routes make the id of a response from this header.
            scope["headers"] = [(ID_HEADER.encode(), access.spare_id.encode()), *scope["headers"]]
        state = scope["state"]
        status = _CLIENT_LEFT
        is_whole = False

        def send_and_note(message: Message) -> Awaitable[None]:
            nonlocal status, is_whole
            if message["type"] == "http.response.start":
                status = message["status"]
                access.ticket = state.get("ticket")
                ids = [(name.encode(), access.header_id.encode()) for name in REPLY_ID_HEADERS]
                message = {**message, "headers": [*message.get("headers", ()), *ids]}
            else:
                is_whole = not message.get("more_body")
            return send(message)

        try:
            await self._app(scope, receive, send_and_note)
        finally:
            access.ticket = state.get("ticket")
            client = address(*scope["client"]) if scope.get("client") else ""
            is_probe = scope["path"] in _PROBES and status != 401
            access.log(client, scope["method"], scope["path"], status, is_probe, is_whole)


class RootPathMiddleware:
    """Removes the root path from a request whose proxy has left it on.

    The layers inside then see one path, so the key check and the router cannot disagree about what is being called.
    """

    def __init__(self, app: Starlette, root_path: str) -> None:
        self._app = app
        self._root_path = root_path

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # Under the root path /v1, the path /v1/models has already lost its prefix.
        if scope["path"].startswith(f"{self._root_path}/") and not self._is_route(scope):
            scope["path"] = scope["path"].removeprefix(self._root_path)
        await self._app(scope, receive, send)

    def _is_route(self, scope: Scope) -> bool:
        return any(route.matches(dict(scope))[0] != Match.NONE for route in self._app.routes)
