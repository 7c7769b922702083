"""Starts a server on free loopback ports. It needs only the standard library, so any engine's Python can run it."""

import http.client
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import IO, NamedTuple

HOST = "127.0.0.1"
MAIN = "import sys; from jax_engine.cli.main import main; sys.exit(main())"
SECONDS_TO_START = 600


class Server(NamedTuple):
    """A server process that has become healthy."""

    pid: int
    url: str
    grpc_address: str
    seconds_to_ready: float
    log: IO[str]


def our_command(model, *flags):
    ports = ["--host", HOST, "--port", "{port}", "--grpc-port", "{grpc_port}"]
    return [sys.executable, "-c", MAIN, "serve", str(model), *ports, *map(str, flags)]


def free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server((HOST, 0))).getsockname()[1] for _ in range(count)]


def is_healthy(port):
    with suppress(OSError), closing(http.client.HTTPConnection(HOST, port, timeout=10)) as connection:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    return False


@contextmanager
def running(command):
    """Fills in {port} and {grpc_port}, and waits for /health. The server's log is shown if anything fails."""
    port, grpc_port = free_ports(2)
    words = [word.replace("{port}", str(port)).replace("{grpc_port}", str(grpc_port)) for word in command]
    with tempfile.TemporaryFile("a+", errors="replace") as log:
        start = time.perf_counter()
        process = subprocess.Popen(words, stdout=log, stderr=log)
        try:
            while not is_healthy(port):
                if process.poll() is not None or time.perf_counter() > start + SECONDS_TO_START:
                    sys.exit("the server did not become ready")
                time.sleep(0.05)
            seconds = time.perf_counter() - start
            yield Server(process.pid, f"http://{HOST}:{port}", f"{HOST}:{grpc_port}", seconds, log)
        except BaseException:
            log.seek(0)
            print(log.read()[-4000:], file=sys.stderr)
            raise
        finally:
            process.terminate()
            process.wait()
