"""What the two transports' listeners have in common."""

MAX_REQUEST_BYTES = 32 * 2**20
SECONDS_FOR_FINAL_MESSAGES = 5


def address(host: str, port: int) -> str:
    return f"[{host.strip('[]')}]:{port}" if ":" in host else f"{host}:{port}"


def cannot_listen(host: str, port: int) -> OSError:
    reason = "the port is in use or reserved, or the host is not an address of this machine"
    return OSError(f"cannot listen on {address(host, port)}: {reason}")
