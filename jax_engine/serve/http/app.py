"""The HTTP application: the access log, CORS, authentication, then the routes."""

import asyncio
import time

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from jax_engine import __version__
from jax_engine.serve.admin import Admin
from jax_engine.serve.config import ServerConfig
from jax_engine.serve.errors import drop_frames
from jax_engine.serve.http.access import REPLY_ID_HEADERS, AccessLogMiddleware, RootPathMiddleware
from jax_engine.serve.http.admin_routes import admin_router
from jax_engine.serve.http.middleware import AuthMiddleware
from jax_engine.serve.http.replies import error_reply
from jax_engine.serve.http.routes import METRICS_TYPE, metrics_router, router
from jax_engine.serve.protocols.refusals import Refusal
from jax_engine.serve.quota import Quota
from jax_engine.serve.service import Service


async def _http_exception_reply(request: Request, error: HTTPException) -> Response:
    drop_frames(error)
    return error_reply(Refusal(error.status_code, error.detail), request.scope, error.headers)


def _busy_connections(connections: int, tenants: int) -> Quota:
    """The quota of connections that are being answered.

    Tenants can together hold `2 - 1 / tenants` times a quota's limit. Even then, a tenth of the connections must stay
    free for probes and aborts.
    """
    limit = int(0.9 * connections / (2 - 1 / max(tenants, 1)))
    return Quota(limit, tenants, f"the server is answering on {limit} connections, which is all that it has files for")


def make_app(service: Service, admin: Admin, connections: int) -> FastAPI:
    app = FastAPI(
        title="jax-engine",
        version=__version__,
        openapi_url=None,  # A route serves it. This also removes the docs pages, which load scripts from a CDN.
        servers=[{"url": service.config.root_path}] if service.config.root_path else None,
        redirect_slashes=False,
        exception_handlers={HTTPException: _http_exception_reply},
    )
    app.state.service = service
    app.state.admin = admin
    app.state.created = int(time.time())
    app.state.connections = _busy_connections(connections, len(service.keys.tenants))
    app.include_router(router)
    app.include_router(admin_router)
    if service.config.metrics_port is None:
        app.include_router(metrics_router)
    app.add_middleware(AuthMiddleware, service)
    if origins := service.config.allowed_origins:
        app.add_middleware(
            CORSMiddleware,
            origins,
            allow_methods=("GET", "POST"),
            allow_headers=("*",),
            expose_headers=REPLY_ID_HEADERS,
        )
    return app


def with_outer_layers(app: FastAPI, config: ServerConfig) -> ASGIApp:
    """These wrap the whole application, so that even a reply to an unexpected error has an id and is logged."""
    return AccessLogMiddleware(RootPathMiddleware(app, config.root_path) if config.root_path else app, config)


def make_metrics_app(service: Service) -> ASGIApp:
    """The application of `metrics_port`, which serves all tenants' metrics with no key."""

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        text = await asyncio.to_thread(service.metrics.writer(""))
        await Response(text, media_type=METRICS_TYPE)(scope, receive, send)

    return app
