"""The limits and addresses that the HTTP and gRPC listeners share."""

import ssl
from contextlib import suppress
from typing import NamedTuple

from jax_engine.serve.config import ServerConfig

MAX_REQUEST_BYTES = 32 * 2**20
SECONDS_FOR_FINAL_MESSAGES = 5
# How long a client may take to shake hands and send its headers, to send its body, and to read more of its reply.
HEADER_SECONDS = 10
BODY_SECONDS = 60
UNREAD_SECONDS = 300

_MAX_FILES = 2**15
_RESERVED_FILES = 192  # for the model, pipes, peers, and connections that are about to close
_METRICS_CONNECTIONS = 32


class ConnectionLimits(NamedTuple):
    """The most connections that each port keeps open."""

    http: int
    grpc: int
    metrics: int


def connection_limits() -> ConnectionLimits:
    """Raises the process's limit of open files, and divides it among the ports so that none can starve another.

    gRPC gets more, since it cannot close an idle connection to make room for a new one.
    """
    import resource  # It exists only on Unix. Batch jobs import this module, but never call this function.

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _MAX_FILES if hard == resource.RLIM_INFINITY else min(hard, _MAX_FILES)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        with suppress(ValueError):  # macOS has a lower limit than the hard one that it reports.
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    files = min(resource.getrlimit(resource.RLIMIT_NOFILE)[0] % 2**64, _MAX_FILES)  # Infinity may be -1.
    shared = max(files - _RESERVED_FILES - _METRICS_CONNECTIONS, 32)
    return ConnectionLimits(http=shared * 2 // 5, grpc=shared * 3 // 5, metrics=_METRICS_CONNECTIONS)


def check_certificate(config: ServerConfig) -> None:
    """gRPC would report a bad certificate as a port that it cannot listen on."""
    try:
        if config.ssl_certfile:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(config.ssl_certfile, config.ssl_keyfile)
    except OSError as error:
        raise ValueError(f"ssl_certfile and ssl_keyfile are not a PEM certificate and its key: {error}") from error


def address(host: str, port: int) -> str:
    return f"[{host.strip('[]')}]:{port}" if ":" in host else f"{host}:{port}"


def cannot_listen(host: str, port: int) -> OSError:
    reason = "the port is in use or reserved, or the host is not an address of this machine"
    return OSError(f"cannot listen on {address(host, port)}: {reason}")
