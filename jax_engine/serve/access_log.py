"""The access log of HTTP and gRPC, and the log of requests. Neither ever holds a prompt, an answer or a key."""

import json
import logging
import secrets
import time
from dataclasses import dataclass, field
from datetime import UTC, datetime
from urllib.parse import quote

from jax_engine.serve.call import Call
from jax_engine.serve.config import ServerConfig
from jax_engine.serve.quota import Ticket

access_logger = logging.getLogger("jax_engine.access")
request_logger = logging.getLogger("jax_engine.requests")

ID_HEADER = "x-request-id"
_LONGEST_LOGGED = 256
_LONGEST_HEADER = 1024
_PRINTABLE = "".join(map(chr, range(0x20, 0x7F)))
_LOGGED_SAMPLING = ("n", "max_tokens", "temperature", "top_p", "top_k", "min_p", "repetition_penalty")


def quoted(text: str) -> str:
    """A caller's text as a JSON string in ASCII, so that it can neither end its field nor begin a line."""
    return json.dumps(text[:_LONGEST_LOGGED])


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


@dataclass
class Access:
    """One HTTP request or RPC, from its arrival to its line in the log."""

    config: ServerConfig
    sent_id: str | None  # its x-request-id
    ticket: Ticket | None = None
    spare_id: str = field(default_factory=lambda: secrets.token_hex(16))
    start: float = field(default_factory=time.perf_counter)

    @property
    def id(self) -> str:
        """The id by which the call can be aborted, which a body may have given. Failing that, the header's, or ours."""
        return (self.ticket and self.ticket.request_id) or self.sent_id or self.spare_id

    @property
    def header_id(self) -> str:
        """The id as a header can carry it. Anything but printable ASCII is percent-encoded."""
        return quote(self.id, _PRINTABLE, errors="replace")[:_LONGEST_HEADER].strip()

    def log(self, client: str, method: str, path: str, status: object, is_probe: bool, is_whole: bool = True) -> None:
        """Probes come every few seconds, so they are logged only at the level debug."""
        level = logging.DEBUG if is_probe or path in self.config.unlogged_paths else logging.INFO
        if self.config.disable_uvicorn_access_log or not access_logger.isEnabledFor(level):
            return
        milliseconds = 1000 * (time.perf_counter() - self.start)
        request = f"client={quoted(client)} method={method} path={quoted(path)}"
        outcome = f"status={status} ms={milliseconds:.1f}" + ("" if is_whole else " complete=false")
        access_logger.log(level, "%s access id=%s %s %s", _now(), quoted(self.id), request, outcome)


def log_request(id: str, call: Call) -> None:
    """Logs the size and the numeric options of a call that the engine has accepted."""
    sampling = call.requests[0].sampling
    tokens = sum(len(request.prompt) for request in call.requests)
    options = " ".join(f"{name}={getattr(sampling, name)}" for name in _LOGGED_SAMPLING)
    if pooling := call.requests[0].pooling:
        options = f"pooling={pooling.mode}"
    if call.adapter_name:
        options += f" adapter={quoted(call.adapter_name)}"
    message = "%s request id=%s prompts=%d prompt_tokens=%d %s"
    request_logger.info(message, _now(), quoted(id), len(call.requests), tokens, options)
