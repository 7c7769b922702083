"""Authentication and error replies. They come before the router, so no route can be left outside them."""

from collections.abc import Awaitable

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from jax_engine.core import checks
from jax_engine.serve.errors import drop_frames
from jax_engine.serve.http.replies import error_reply
from jax_engine.serve.protocols.refusals import Refusal, refusal
from jax_engine.serve.service import Service

KEYLESS_PATHS = frozenset({"/health", "/ping", "/version"})
ADMIN_PATHS = frozenset(
    {
        *("/sleep", "/wake_up", "/is_sleeping", "/update_weights", "/weight_info"),
        *("/v1/load_lora_adapter", "/v1/unload_lora_adapter"),
    }
)


class AuthMiddleware:
    """Checks a request's key and origin, gives it a ticket, and turns any exception into an error reply."""

    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app = app
        self._service = service
        self._origins = service.config.allowed_origins or ()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        has_begun = False

        def send_and_note(message: Message) -> Awaitable[None]:
            nonlocal has_begun
            has_begun = True
            return send(message)

        try:
            await (self._app if scope["path"] in KEYLESS_PATHS else self._admit)(scope, receive, send_and_note)
        except ClientDisconnect as error:
            drop_frames(error)
        except Exception as error:
            reply = error_reply(refusal(error), scope)
            if not has_begun:  # Otherwise uvicorn closes the connection, which shows that the reply is not whole.
                await reply(scope, receive, send)

    async def _admit(self, scope: Scope, receive: Receive, send: Send) -> None:
        """It runs before any of the body is read."""
        headers = Headers(scope=scope)
        keys = self._service.admin_keys if scope["path"] in ADMIN_PATHS else self._service.keys
        tenant = keys.tenant(headers.get("authorization"), headers.get("x-api-key"))
        # Any web page can reach a loopback port, and CORS only hides the reply. Browsers name the page on every POST.
        origin = headers.get("origin")
        if origin and not keys.tenants and origin not in self._origins and "*" not in self._origins:
            message = f"pages from {checks.shown(origin)} may not call this server; see --allowed-origins"
            await error_reply(Refusal(403, message), scope)(scope, receive, send)
            return
        with self._service.ticket(tenant) as ticket:
            scope["state"]["ticket"] = ticket
            await self._app(scope, receive, send)
