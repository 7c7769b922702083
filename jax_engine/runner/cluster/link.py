"""A connection between the first host and another. A message is JSON, followed by the bytes of its flat arrays."""

import io
import json
import socket
import struct
import threading
from contextlib import suppress
from typing import Any

import numpy as np

from jax_engine.core.plan import ROW

SILENT_SECONDS = 60  # A host may go this long without a heartbeat, as when it reads a large tensor from a slow disk.
_MOST_BYTES = 2**30
_SIZES = struct.Struct("<4sII")  # the mark, then the lengths of the JSON and of the arrays
_MARK = b"jxe1"
_DTYPES = {"row": ROW} | {name: np.dtype(name) for name in ("bool", "int32", "int64", "uint32", "float32", "float64")}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}

Message = list[Any]  # its kind, then its arguments


def encode(message: Message) -> bytes:
    arrays = []

    def set_aside(array: np.ndarray) -> dict[str, Any]:
        arrays.append(array.tobytes())
        return {"$array": _NAMES[array.dtype], "bytes": array.nbytes}

    text = json.dumps(message, default=set_aside).encode()
    return b"".join([_SIZES.pack(_MARK, len(text), sum(map(len, arrays))), text, *arrays])


def _decode(text: bytes, arrays: io.BytesIO) -> Message:
    def restore(value: dict[str, Any]) -> Any:
        return np.frombuffer(arrays.read(value["bytes"]), _DTYPES[value["$array"]]) if "$array" in value else value

    return json.loads(text, object_hook=restore)


class Link:
    """Any thread may send, and one receives."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        connection.settimeout(SILENT_SECONDS)
        self._connection, self._reader = connection, connection.makefile("rb")
        self._sending, self._closed = threading.Lock(), threading.Event()

    def send(self, encoded: bytes) -> None:
        """It never raises. A link that cannot send is shut, so that its receiver reports the loss."""
        with self._sending:
            try:
                self._connection.sendall(encoded)
            except OSError:
                with suppress(OSError):
                    self._connection.shutdown(socket.SHUT_RDWR)

    def beat(self) -> None:
        """Sends heartbeats, which are empty messages, until it is closed."""
        while not self._closed.wait(SILENT_SECONDS / 10):
            self.send(encode([]))

    def receive(self) -> Message:
        """It raises if the other end has gone, is silent or is no host."""
        while True:
            mark, text, arrays = _SIZES.unpack(self._read(_SIZES.size))
            if mark != _MARK or text + arrays > _MOST_BYTES:
                raise ConnectionError("it does not speak jax-engine's protocol")
            if message := _decode(self._read(text), io.BytesIO(self._read(arrays))):
                return message

    def close(self) -> None:
        self._closed.set()
        self._reader.close()
        self._connection.close()

    def _read(self, count: int) -> bytes:
        if len(data := self._reader.read(count)) < count:
            raise ConnectionError("its connection closed")
        return data
