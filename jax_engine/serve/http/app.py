"""The HTTP application: CORS, then the gate, then the routes, with every error in one shape."""

import time
from importlib.metadata import version

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect

from jax_engine.serve.http.gate import Gate
from jax_engine.serve.http.replies import error_reply
from jax_engine.serve.http.routes import metrics_router, router
from jax_engine.serve.openai.refusals import STATUSES, error_object, refusal
from jax_engine.serve.service import Service


async def _refuse(request: Request, error: Exception) -> Response:
    return error_reply(refusal(error, getattr(request.state, "fields", {})))


async def _refuse_as_http(_: Request, error: HTTPException) -> Response:
    return error_reply(error_object(error.status_code, error.detail), error.headers)


async def _drop(*_: object) -> Response:
    """The caller left while sending its body. Nobody reads this reply, but it keeps a traceback out of the log."""
    return Response(status_code=400)


async def _fail(*_: object) -> Response:
    return error_reply(error_object(500, "the server failed; its log has the cause"))


def make_app(service: Service) -> FastAPI:
    app = FastAPI(
        title="jax-engine",
        version=version("jax-engine"),
        openapi_url=None,  # Ours is a route. This also removes the docs pages, which load scripts from a CDN.
        redirect_slashes=False,
        exception_handlers={
            **dict.fromkeys(STATUSES, _refuse),
            HTTPException: _refuse_as_http,
            ClientDisconnect: _drop,
            Exception: _fail,
        },
    )
    app.state.service, app.state.created = service, int(time.time())
    app.include_router(router)
    if service.config.metrics_port is None:
        app.include_router(metrics_router)
    app.add_middleware(Gate, service)
    if origins := service.config.allowed_origins:
        app.add_middleware(CORSMiddleware, origins, allow_methods=("GET", "POST"), allow_headers=("*",))
    return app
