"""Writes an upload of weights to the disk as it arrives. It is one safetensors file, or several end to end."""

import asyncio
import json
from collections.abc import AsyncIterator
from pathlib import Path

from starlette.exceptions import HTTPException

from jax_engine.core.checks import InvalidRequestError

MAX_FILES = 1024
MAX_HEADER_BYTES = 100_000_000  # the limit of the safetensors library
_LENGTH_BYTES = 8  # A file begins with its header's length.
_PIECE_BYTES = 2**22


class _Body:
    """A request's body, which can be read by lengths."""

    def __init__(self, stream: AsyncIterator[bytes], limit: int) -> None:
        self._stream = stream
        self._limit = limit
        self._received = 0
        self._buffer = bytearray()

    async def has(self, length: int) -> bool:
        while len(self._buffer) < length and (piece := await anext(self._stream, None)) is not None:
            self._buffer += piece
            self._received += len(piece)
            if self._received > self._limit:
                raise HTTPException(413, f"the upload has over {self._limit} bytes, which this model cannot need")
        return len(self._buffer) >= length

    async def read(self, length: int) -> bytearray:
        if not await self.has(length):
            raise InvalidRequestError(None, f"the upload ends after {self._received} bytes, inside a safetensors file")
        piece = self._buffer[:length]
        del self._buffer[:length]
        return piece


def _not_safetensors() -> InvalidRequestError:
    return InvalidRequestError(None, "the body must be the bytes of a safetensors file, or of several end to end")


def _data_length(header: bytearray) -> int:
    """Only this is needed to find where a file ends. The library checks the rest."""
    try:
        entries = json.loads(header)
        ends = [int(entry["data_offsets"][1]) for name, entry in entries.items() if name != "__metadata__"]
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError, OverflowError):
        raise _not_safetensors() from None
    return max(ends, default=0)


async def _save_file(body: _Body, path: Path) -> None:
    prefix = await body.read(_LENGTH_BYTES)
    if (header_length := int.from_bytes(prefix, "little")) > MAX_HEADER_BYTES:
        raise _not_safetensors()
    header = await body.read(header_length)
    length = await asyncio.to_thread(_data_length, header)
    with path.open("wb") as file:
        await asyncio.to_thread(file.write, prefix + header)
        for start in range(0, length, _PIECE_BYTES):
            await asyncio.to_thread(file.write, await body.read(min(_PIECE_BYTES, length - start)))


async def save_upload(stream: AsyncIterator[bytes], folder: Path, limit: int) -> list[Path]:
    """Returns the files. `limit` is the most bytes that they may have together."""
    body = _Body(stream, limit)
    files: list[Path] = []
    while await body.has(1):
        if len(files) == MAX_FILES:
            raise InvalidRequestError(None, f"an upload may hold at most {MAX_FILES} safetensors files")
        files.append(folder / f"upload-{len(files) + 1}.safetensors")
        await _save_file(body, files[-1])
    if not files:
        raise _not_safetensors()
    return files
