"""An HTTP port on the server's own event loop. It accepts the connections itself, and hands them to uvicorn."""

import asyncio
import errno
import socket
from asyncio import sslproto
from collections.abc import Coroutine
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any

import uvicorn
from starlette.types import ASGIApp

from jax_engine.serve.config import ServerConfig
from jax_engine.serve.http.connections import Connection, Connections, LimitedHttpProtocol
from jax_engine.serve.listening import SECONDS_FOR_FINAL_MESSAGES, address, cannot_listen

_BACKLOG = 4096
_ACCEPTED_AT_ONCE = 16
_SECONDS_BETWEEN_SWEEPS = 0.5
_TLS_BUFFER_BYTES = 2**15  # It holds a whole record. asyncio gives each connection 256 KiB, and has no option for it.


class _Uvicorn(uvicorn.Server):
    def capture_signals(self) -> Any:
        """The `serve` command handles signals, so that it can drain before it stops."""
        return nullcontext()


def _listen(host: str, port: int) -> list[socket.socket]:
    """Listens where gRPC does: on each of the host's addresses that this machine has, and on IPv4 too for `::`."""
    found = socket.getaddrinfo(host.strip("[]") or "0.0.0.0", port, type=socket.SOCK_STREAM)
    sockets: list[socket.socket] = []
    with ExitStack() as opened:
        for family, _, _, _, (ip, _, *scope) in dict.fromkeys(found):
            try:
                listening = socket.create_server(
                    (ip, port, *scope), family=family, backlog=_BACKLOG, dualstack_ipv6=ip == "::"
                )
            except OSError as error:
                if error.errno not in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT):
                    raise
                continue
            sockets.append(opened.enter_context(listening))
            listening.setblocking(False)
            listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Connections inherit it.
            port = listening.getsockname()[1]
        if not sockets:
            raise OSError(f"{host} is not an address of this machine")
        opened.pop_all()
    return sockets


class HttpListener:
    def __init__(self, app: ASGIApp, config: ServerConfig, port: int, secure: bool, connections: int) -> None:
        self._options = options = uvicorn.Config(
            app,
            http="httptools",
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            server_header=False,
            proxy_headers=False,
            timeout_keep_alive=config.keep_alive_timeout,
            timeout_graceful_shutdown=SECONDS_FOR_FINAL_MESSAGES,
            ssl_certfile=config.ssl_certfile if secure else None,
            ssl_keyfile=config.ssl_keyfile if secure else None,
        )
        options.load()
        try:
            self._sockets = _listen(config.host, port)
        except (OSError, ValueError) as error:  # The second is for `::` on a machine with no IPv6.
            raise cannot_listen(config.host, port) from error
        if options.is_ssl:
            sslproto.SSLProtocol.max_size = _TLS_BUFFER_BYTES
        self.url = f"http{'s' * options.is_ssl}://{address(config.host, self._sockets[0].getsockname()[1])}"
        self.connections = Connections(connections)
        self._uvicorn = _Uvicorn(options)
        self._tasks: set[asyncio.Task[None]] = set()

    async def start(self) -> None:
        self._serving = asyncio.create_task(self._uvicorn.serve([]))
        for work in (self._drop_late_connections(), *map(self._accept, self._sockets)):
            self._spawn(work)

    async def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        for listening in self._sockets:
            listening.close()
        self._uvicorn.should_exit = True
        await self._serving

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task

    async def _drop_late_connections(self) -> None:
        while True:
            await asyncio.sleep(_SECONDS_BETWEEN_SWEEPS)
            self.connections.drop_late()

    async def _accept(self, listening: socket.socket) -> None:
        while True:
            await _readable(listening)  # This also gives dropped connections time to close.
            for _ in range(_ACCEPTED_AT_ONCE):
                try:
                    accepted, _ = listening.accept()
                except BlockingIOError:
                    break
                except OSError:  # Its client has left, or the process has no file to spare.
                    await asyncio.sleep(0.01)
                    break
                self._admit(accepted)

    def _admit(self, accepted: socket.socket) -> None:
        if (connection := self.connections.add(accepted)) is None:
            accepted.close()
            return

        def ended(task: asyncio.Task[None]) -> None:
            if task.cancelled() or task.exception():  # It was dropped, or its TLS handshake failed.
                connection.closed()
                accepted.close()

        opening = self._spawn(self._open(connection))
        opening.add_done_callback(ended)
        connection.drop = opening.cancel

    async def _open(self, connection: Connection) -> None:
        """A connection gets its buffers only once its client has sent something."""
        await _readable(connection.socket)
        options = {"config": self._options, "server_state": self._uvicorn.server_state, "app_state": {}}
        protocol = partial(LimitedHttpProtocol, connection, **options)
        await asyncio.get_running_loop().connect_accepted_socket(protocol, connection.socket, ssl=self._options.ssl)


async def _readable(watched: socket.socket) -> None:
    loop = asyncio.get_running_loop()
    ready = asyncio.Event()
    loop.add_reader(watched, ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(watched)
