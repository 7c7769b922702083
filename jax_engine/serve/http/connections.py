"""HTTP connections, bounded in number and in how long each may keep the server waiting."""

import asyncio
import socket
import time
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from jax_engine.serve.listening import BODY_SECONDS, HEADER_SECONDS, UNREAD_SECONDS

MAX_HEADER_BYTES = 64 * 2**10
MAX_HEADERS = 128
MAX_PIPELINED = 16
MAX_TINY_CHUNKS = 2**15  # Each chunk of a body takes the event loop's time, however little it holds.
_TINY_BYTES = 64
BODY_RATE = 2**13  # A body's deadline moves one second later whenever this many bytes have arrived.


class Connection:
    """One accepted socket. It has a deadline whenever the server is waiting for its client."""

    def __init__(self, connections: "Connections", accepted: socket.socket) -> None:
        self.socket = accepted
        self.drop: Callable[[], object] = lambda: None
        self._connections = connections

    def wait(self, seconds: float) -> None:
        """Starts waiting for the client, which has `seconds` to send or read something."""
        self.stop_waiting()
        if self in self._connections.open:
            self._connections.deadlines[self] = time.monotonic() + seconds

    def extend(self, seconds: float) -> None:
        if deadline := self._connections.deadlines.pop(self, None):
            self._connections.deadlines[self] = deadline + seconds

    def stop_waiting(self) -> None:
        self._connections.deadlines.pop(self, None)

    def closed(self) -> None:
        self.stop_waiting()
        self._connections.open.discard(self)


class Connections:
    """A port's connections. At the limit, a new one replaces the one whose client has been silent for longest."""

    def __init__(self, limit: int) -> None:
        self.open: set[Connection] = set()
        self.deadlines: OrderedDict[Connection, float] = OrderedDict()  # of those that wait for their clients
        self._limit = limit

    def add(self, accepted: socket.socket) -> Connection | None:
        if len(self.open) >= self._limit:
            if not self.deadlines:
                return None
            self._drop(next(iter(self.deadlines)))
        self.open.add(connection := Connection(self, accepted))
        connection.wait(HEADER_SECONDS)
        return connection

    def drop_late(self) -> None:
        now = time.monotonic()
        for connection in [connection for connection, deadline in self.deadlines.items() if deadline < now]:
            self._drop(connection)

    def _drop(self, connection: Connection) -> None:
        connection.closed()
        connection.drop()


class LimitedHttpProtocol(HttpToolsProtocol):
    """uvicorn's protocol with limits. Alone, it waits for ever and buffers any amount of headers and requests."""

    def __init__(self, connection: Connection, **options: Any) -> None:
        super().__init__(**options)
        self._connection = connection
        self._header_bytes = self._tiny_chunks = 0
        self._is_new = True
        self._is_receiving = False
        self._unanswered: list[RequestResponseCycle] = []

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._connection.drop = transport.abort

    def connection_lost(self, error: Exception | None) -> None:
        for cycle in self._unanswered:  # uvicorn notifies only the last of the pipelined requests.
            cycle.disconnected = True
            cycle.message_event.set()
        self._connection.closed()
        super().connection_lost(error)

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        self._header_bytes += len(data)
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self._decline_upgrade(data[upgrade.args[0] :])
        except httptools.HttpParserError:
            self.send_400_response("The request is not valid HTTP, or has too many headers, chunks or successors.")
        if self._header_bytes > MAX_HEADER_BYTES:
            self.send_400_response(f"The headers may have at most {MAX_HEADER_BYTES} bytes.")

    def on_message_begin(self) -> None:
        if len(self._unanswered) > MAX_PIPELINED:
            raise httptools.HttpParserError
        super().on_message_begin()
        self._is_receiving = True
        self._tiny_chunks = 0
        if not (self._is_new or self._unanswered):
            self._connection.wait(HEADER_SECONDS)
        self._is_new = False

    def on_header(self, name: bytes, value: bytes) -> None:
        if len(self.headers) == MAX_HEADERS:
            raise httptools.HttpParserError
        super().on_header(name, value)

    def on_headers_complete(self) -> None:
        if self.parser.should_upgrade():
            return
        self._header_bytes = 0
        super().on_headers_complete()
        self._unanswered.append(self.cycle)
        if len(self._unanswered) == 1:
            self._connection.wait(BODY_SECONDS)

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        self._tiny_chunks += len(body) < _TINY_BYTES
        if self._tiny_chunks > MAX_TINY_CHUNKS:
            raise httptools.HttpParserError
        if self._unanswered:
            self._connection.extend(len(body) / BODY_RATE)
        super().on_body(body)

    def on_message_complete(self) -> None:
        if self.parser.should_upgrade():
            return
        super().on_message_complete()
        self._is_receiving = False
        self._update_deadline()

    def on_response_complete(self) -> None:
        del self._unanswered[0]
        super().on_response_complete()
        self._update_deadline()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._update_deadline()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._update_deadline()

    def _update_deadline(self) -> None:
        """Sets the deadline for whatever the client must do next."""
        if self.flow.write_paused:
            self._connection.wait(UNREAD_SECONDS)
        elif len(self._unanswered) > self._is_receiving:  # A whole request is waiting for the server.
            self._connection.stop_waiting()
        elif self._is_receiving:  # The rest of a refused body is read only so that the reply gets through.
            self._connection.wait(BODY_SECONDS if self._unanswered else HEADER_SECONDS)
        else:
            self._connection.wait(self.timeout_keep_alive)

    def _decline_upgrade(self, rest: bytes) -> None:
        """Java's client offers HTTP/2 in a header, and httptools then skips the body, so it is parsed again."""
        if (method := self.parser.get_method()) == b"CONNECT":
            self.send_400_response("This server is not a proxy.")
            return
        lines = [b"%s %s HTTP/%s" % (method, self.url, self.parser.get_http_version().encode())]
        lines += [b"%s: %s" % header for header in self.headers if header[0] != b"upgrade"]
        self.parser = httptools.HttpRequestParser(self)
        self._header_bytes = 0
        self.data_received(b"\r\n".join([*lines, b"", rest]))
