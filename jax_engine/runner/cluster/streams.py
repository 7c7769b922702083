"""Each other host holds one gRPC stream of bytes open to the first, and both ends ping."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from queue import SimpleQueue
from typing import Any

import grpc

from jax_engine.runner.cluster.hosts import in_background
from jax_engine.runner.cluster.link import SILENT_SECONDS, Link

_SERVICE = "jax_engine.Hosts"
_METHOD = "Follow"


def _options() -> list[tuple[str, int]]:
    """gRPC's own threads send and answer the pings, so a host that is busy in Python is not taken for lost."""
    ping_ms = 100 * SILENT_SECONDS
    return [
        ("grpc.keepalive_time_ms", ping_ms),
        ("grpc.keepalive_timeout_ms", 1000 * SILENT_SECONDS - ping_ms),
        ("grpc.http2.ping_timeout_ms", 1000 * SILENT_SECONDS - ping_ms),
        ("grpc.http2.max_pings_without_data", 0),
        ("grpc.http2.max_ping_strikes", 0),
        ("grpc.max_receive_message_length", -1),
        ("grpc.so_reuseport", 0),  # A port that is taken is an error.
        ("grpc.enable_http_proxy", 0),
        ("grpc.service_config_disable_resolution", 1),
        ("grpc.initial_reconnect_backoff_ms", 200),  # The first host may start later.
        ("grpc.max_reconnect_backoff_ms", 200),
    ]


class _DaemonExecutor(ThreadPoolExecutor):
    """Uses daemon threads. Python would wait for ordinary ones before running the exit handler that ends them."""

    def submit(self, work: Callable[..., Any], /, *arguments: Any, **named: Any) -> Future[Any]:
        done: Future[Any] = Future()
        in_background(lambda: done.set_result(work(*arguments, **named)))
        return done


def listen(address: str, arrive: Callable[[tuple[int, int, Link]], None]) -> Callable[[], None]:
    """Passes each arriving host's rank, host count and link to `arrive`.

    Returns a function that closes the port and leaves the links open.
    """

    def follow(incoming: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
        caller = dict(context.invocation_metadata())
        link = Link(incoming, SimpleQueue())
        arrive((int(caller["rank"]), int(caller["count"]), link))
        return iter(link.outgoing.get, None)

    handler = grpc.method_handlers_generic_handler(_SERVICE, {_METHOD: grpc.stream_stream_rpc_method_handler(follow)})
    server = grpc.server(_DaemonExecutor(), [handler], options=_options())
    try:
        server.add_insecure_port(address)
    except RuntimeError:
        raise OSError(f"master_addr and master_port, {address}, are taken or are not this host's") from None
    server.start()
    # `stop` starts a timer thread, which is a daemon only if the thread that calls it is.
    return lambda: in_background(server.stop, threading.TIMEOUT_MAX)


def connect(address: str, rank: int, count: int, seconds: int) -> Link:
    channel = grpc.insecure_channel(f"dns:///{address}", _options())
    try:
        grpc.channel_ready_future(channel).result(seconds)
    except grpc.FutureTimeoutError:
        channel.close()
        raise ConnectionError(f"host 0 did not answer at {address} within distributed_timeout_seconds") from None
    outgoing: SimpleQueue[bytes | None] = SimpleQueue()
    follow: grpc.StreamStreamMultiCallable[bytes, bytes] = channel.stream_stream(f"/{_SERVICE}/{_METHOD}")
    return Link(follow(iter(outgoing.get, None), metadata=(("rank", str(rank)), ("count", str(count)))), outgoing)
