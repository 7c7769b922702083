"""The output's rows, in OpenAI's format. Only a row's answer may depend on chance, and nothing on time or load."""

import hashlib
from collections.abc import Iterator
from itertools import count
from tempfile import SpooledTemporaryFile
from typing import IO, NamedTuple

from jax_engine.serve.batch.identity import JobIdentity
from jax_engine.serve.batch.lines import Line
from jax_engine.serve.protocols.bodies import Json
from jax_engine.serve.protocols.writing import fragments

ROW_START = b'{"id":"batch_req_'
_BYTES_IN_MEMORY = 2**24


class Row(NamedTuple):
    """The result of one input line."""

    line: Line
    custom_id: str | int | None
    body: Json  # what the server would have sent: a response, or an error object
    cut_short: int = 0  # the choices that ended at their limit of tokens

    @property
    def error(self) -> Json | None:
        if (error := self.body.get("error")) is None:
            return None
        return {
            "code": error["type"],
            "message": f"line {self.line.number}: {error['message']}",
            "param": error["param"],
        }

    def encode(self, job: JobIdentity) -> IO[bytes]:
        """Its JSON in a temporary file, positioned at the end. A long row goes to disk, since it can be very large."""
        label = job.label(self.line.position)
        error = self.error
        status = self.body["error"]["code"] if error else 200
        row = {
            "id": f"batch_req_{label}",
            "custom_id": self.custom_id,
            "line": self.line.number,
            "response": {"status_code": status, "request_id": label, "body": self.body},
            "error": error,
        }
        if not self.line.position:
            row["job"] = job.as_json()
        file = SpooledTemporaryFile(_BYTES_IN_MEMORY)  # noqa: SIM115
        for fragment in fragments(row):
            file.write(fragment.encode())
        file.write(b"\n")
        return file


def row_prefix(job: JobIdentity, position: int) -> bytes:
    """The bytes that a row begins with, which identify even a partly written one."""
    return ROW_START + f'{job.label(position)}",'.encode()


def make_repeatable(response: Json, label: str) -> Json:
    """Changes what would differ between two runs: the time, the cache's hits and the random ids of tool calls."""

    def with_repeatable_ids(originals: Iterator[Json]) -> Iterator[Json]:
        numbers = count()
        for choice in originals:
            for tool_call in choice.get("message", {}).get("tool_calls", ()):
                tool_call["id"] = hashlib.sha256(f"{label} {next(numbers)}".encode()).hexdigest()[
                    : len(tool_call["id"])
                ]
            yield choice

    del response["usage"]["prompt_tokens_details"]
    return response | {"created": 0, "choices": with_repeatable_ids(response["choices"])}
