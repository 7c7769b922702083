"""An HTTP port, served by uvicorn on the server's own event loop."""

import asyncio
import socket
from contextlib import nullcontext
from typing import Any

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from jax_engine.serve.config import ServerConfig
from jax_engine.serve.listening import SECONDS_FOR_FINAL_MESSAGES, address, cannot_listen

MAX_HEADER_BYTES = 64 * 2**10


class _BoundedHeaders(HttpToolsProtocol):
    """httptools keeps headers of any length, and they come before the key is checked."""

    _bytes_since_progress = 0

    def data_received(self, data: bytes) -> None:
        self._bytes_since_progress += len(data)
        super().data_received(data)
        if self._bytes_since_progress > MAX_HEADER_BYTES:
            self.send_400_response(f"The headers may have at most {MAX_HEADER_BYTES} bytes.")

    def on_headers_complete(self) -> None:
        self._bytes_since_progress = 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._bytes_since_progress = 0
        super().on_body(body)


class _Uvicorn(uvicorn.Server):
    def capture_signals(self) -> Any:
        """The server handles them, and drains first."""
        return nullcontext()


class HttpListener:
    def __init__(self, app: ASGIApp, config: ServerConfig, port: int, secure: bool) -> None:
        options = uvicorn.Config(
            app,
            http=_BoundedHeaders,
            ws="none",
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
