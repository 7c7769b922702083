"""An HTTP port, served by uvicorn on the server's own event loop."""

import asyncio
import socket
from contextlib import nullcontext
from typing import Any

import uvicorn
from starlette.types import ASGIApp

from jax_engine.serve.config import ServerConfig
from jax_engine.serve.listening import SECONDS_FOR_FINAL_MESSAGES, address, cannot_listen


class _Uvicorn(uvicorn.Server):
    def capture_signals(self) -> Any:
        """The server handles them, and drains first."""
        return nullcontext()


class HttpListener:
    def __init__(self, app: ASGIApp, config: ServerConfig, port: int, secure: bool) -> None:
        options = uvicorn.Config(
            app,
            lifespan="off",
            log_config=None,
            access_log=False,
            server_header=False,
            proxy_headers=False,
            timeout_graceful_shutdown=SECONDS_FOR_FINAL_MESSAGES,
            ssl_certfile=config.ssl_certfile if secure else None,
            ssl_keyfile=config.ssl_keyfile if secure else None,
        )
        try:
            options.load()
        except OSError as error:
            raise ValueError(f"ssl_certfile and ssl_keyfile are not a PEM certificate and its key: {error}") from error
        family = socket.AF_INET6 if ":" in config.host else socket.AF_INET
        try:
            self._socket = socket.create_server((config.host.strip("[]"), port), family=family)
        except OSError as error:
            raise cannot_listen(config.host, port) from error
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Connections inherit it.
        self.url = f"http{'s' * options.is_ssl}://{address(config.host, self._socket.getsockname()[1])}"
        self._uvicorn = _Uvicorn(options)

    async def start(self) -> None:
        self._serving = asyncio.create_task(self._uvicorn.serve([self._socket]))

    async def stop(self) -> None:
        self._uvicorn.should_exit = True
        await self._serving
