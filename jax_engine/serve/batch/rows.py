"""The output's rows, in OpenAI's format. Only a row's answer may depend on chance, and nothing on time or load."""

from tempfile import SpooledTemporaryFile
from typing import IO, NamedTuple

from jax_engine.serve.batch.identity import JobIdentity
from jax_engine.serve.batch.lines import Line
from jax_engine.serve.protocols.bodies import Json
from jax_engine.serve.protocols.refusals import Refusal, error_object
from jax_engine.serve.protocols.writing import fragments

ROW_START = b'{"id":"batch_req_'
_BYTES_IN_MEMORY = 2**24


class Row(NamedTuple):
    """The result of one input line."""

    line: Line
    custom_id: str | int | None
    path: str  # of the line's route, or empty if it names none
    result: Json | Refusal
    cut_short: int = 0  # the choices that ended at their limit of tokens

    @property
    def error(self) -> Json | None:
        """It has one shape, whatever the line's protocol."""
        if not isinstance(refused := self.result, Refusal):
            return None
        message = f"line {self.line.number}: {refused.message}"
        return {"code": refused.names.vllm_type, "message": message, "param": refused.param}

    @property
    def tokens(self) -> dict[str, int]:
        """The counts of prompt and completion tokens, which the newer protocols call input and output."""
        usage = {} if isinstance(self.result, Refusal) else self.result["usage"]
        names = {"prompt_tokens": "input_tokens", "completion_tokens": "output_tokens"}
        return {name: usage.get(name, usage.get(other_name, 0)) for name, other_name in names.items()}

    def encode(self, job: JobIdentity) -> IO[bytes]:
        """Its JSON in a temporary file, positioned at the end. A long row goes to disk, since it can be very large."""
        label = job.label(self.line.position)
        result = self.result
        status, body = (
            (result.status, error_object(result, self.path)) if isinstance(result, Refusal) else (200, result)
        )
        row = {
            "id": f"batch_req_{label}",
            "custom_id": self.custom_id,
            "line": self.line.number,
            "response": {"status_code": status, "request_id": label, "body": body},
            "error": self.error,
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
