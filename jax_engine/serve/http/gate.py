"""Who may call. It stands before the router, so no route can be left outside it, and before any body is read."""

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from jax_engine.core import checks
from jax_engine.serve.errors import UnauthenticatedError
from jax_engine.serve.http.replies import error_reply
from jax_engine.serve.openai.refusals import error_object, refusal
from jax_engine.serve.service import Service

OPEN_PATHS = frozenset({"/health", "/ping", "/version"})


class Gate:
    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app, self._keys = app, service.keys
        self._origins = service.config.allowed_origins or ()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = self._app if scope["path"] in OPEN_PATHS else self._admit(scope)
        await answer(scope, receive, send)

    def _admit(self, scope: Scope) -> ASGIApp:
        headers = Headers(scope=scope)
        try:
            scope["state"]["tenant"] = self._keys.tenant(headers.get("authorization"))
        except UnauthenticatedError as error:
            return error_reply(refusal(error, {}))
        # Any web page can reach a loopback port, and CORS only hides the reply. Browsers name the page on every POST.
        origin = headers.get("origin")
        if origin and not self._keys.tenants and origin not in self._origins and "*" not in self._origins:
            message = f"pages from {checks.shown(origin)} may not call this server; see --allowed-origins"
            return error_reply(error_object(403, message))
        return self._app
