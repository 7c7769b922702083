"""One end of a stream between the first host and another. A message is JSON, a zero byte, then its arrays."""

import io
import json
from collections.abc import Iterator
from queue import SimpleQueue
from typing import Any, NamedTuple

import numpy as np

from jax_engine.core.plan import ROW

SILENT_SECONDS = 60  # A host that answers no ping for this long is lost.
_DTYPES = {"row": ROW} | {name: np.dtype(name) for name in ("bool", "int32", "int64", "uint32", "float32", "float64")}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}

Message = list[Any]  # its kind, then its arguments


def address_of(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def encode(message: Message) -> bytes:
    arrays = []

    def set_aside(array: np.ndarray) -> dict[str, Any]:
        arrays.append(array.tobytes())
        return {"$array": _NAMES[array.dtype], "bytes": array.nbytes, "shape": array.shape}

    text = json.dumps(message, default=set_aside).encode()
    return b"".join([text, b"\0", *arrays])


def decode(encoded: bytes) -> Message:
    text, _, rest = encoded.partition(b"\0")
    arrays = io.BytesIO(rest)

    def restore(value: dict[str, Any]) -> Any:
        if "$array" not in value:
            return value
        return np.frombuffer(arrays.read(value["bytes"]), _DTYPES[value["$array"]]).reshape(value["shape"])

    return json.loads(text, object_hook=restore)


class Link(NamedTuple):
    """The two directions of one stream, as encoded messages."""

    incoming: Iterator[bytes]  # It ends or raises once the other end has closed, died or fallen silent.
    outgoing: SimpleQueue[bytes | None]  # gRPC drains it, so sending never waits or raises. None closes this end.
