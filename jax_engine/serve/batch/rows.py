"""The output's rows, in OpenAI's form. Nothing in one depends on the clock, the load or chance, except its answer."""

import hashlib
import json
from typing import NamedTuple

from jax_engine.serve.batch.identity import Identity
from jax_engine.serve.batch.lines import Line
from jax_engine.serve.openai.bodies import Json

ROW_START = b'{"id":"batch_req_'


class Row(NamedTuple):
    line: Line
    custom_id: str | int | None
    body: Json  # what the server would have sent: a response, or an error object

    @property
    def error(self) -> Json | None:
        if (error := self.body.get("error")) is None:
            return None
        return {
            "code": error["type"],
            "message": f"line {self.line.number}: {error['message']}",
            "param": error["param"],
        }

    def encode(self, job: Identity) -> bytes:
        """In ASCII, so that no reader can take a character of an answer for the end of a line."""
        label, error = job.label(self.line.place), self.error
        status = self.body["error"]["code"] if error else 200
        row = {
            "id": f"batch_req_{label}",
            "custom_id": self.custom_id,
            "line": self.line.number,
            "response": {"status_code": status, "request_id": label, "body": self.body},
            "error": error,
        }
        if not self.line.place:
            row["job"] = job.as_json()
        return json.dumps(row, allow_nan=False, separators=(",", ":"), default=list).encode() + b"\n"


def opening(job: Identity, place: int) -> bytes:
    """The bytes that a row begins with, by which even a torn one is known."""
    return ROW_START + f'{job.label(place)}",'.encode()


def repeatable(response: Json, label: str) -> Json:
    """Changes what would differ between two runs: the time, the cache's hits and the random ids of tool calls."""
    response["created"] = 0
    response["choices"] = list(response["choices"])
    del response["usage"]["prompt_tokens_details"]
    calls = (call for choice in response["choices"] for call in choice.get("message", {}).get("tool_calls", ()))
    for index, call in enumerate(calls):
        call["id"] = hashlib.sha256(f"{label} {index}".encode()).hexdigest()[: len(call["id"])]
    return response
