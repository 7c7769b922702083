"""Each other host holds one gRPC stream of bytes open to the first, and both ends ping."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from queue import SimpleQueue
from typing import Any

import grpc

from jax_engine.runner.cluster.hosts import in_background
from jax_engine.runner.cluster.link import SILENT_SECONDS, Link

_SERVICE, _METHOD = "jax_engine.Hosts", "Follow"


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


class _Background(ThreadPoolExecutor):
    """Python would wait for a pool's own threads before it ran the exit handler that ends their streams."""

    def submit(self, work: Callable[..., Any], /, *arguments: Any, **named: Any) -> Future[Any]:
        done: Future[Any] = Future()
        in_background(lambda: done.set_result(work(*arguments, **named)))
        return done


def listen(address: str, arrive: Callable[[tuple[int, int, Link]], None]) -> Callable[[], None]:
    """Passes on each caller's rank, count of hosts and link. Returns what closes the port, but not the links."""

    def follow(incoming: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
        caller, link = dict(context.invocation_metadata()), Link(incoming, SimpleQueue())
        arrive((int(caller["rank"]), int(caller["count"]), link))
        return iter(link.outgoing.get, None)

    handler = grpc.method_handlers_generic_handler(_SERVICE, {_METHOD: grpc.stream_stream_rpc_method_handler(follow)})
    server = grpc.server(_Background(), [handler], options=_options())
    try:
        server.add_insecure_port(address)
    except RuntimeError:
        raise OSError(f"master_addr and master_port, {address}, are taken or are not this host's") from None
    server.start()
    return lambda: in_background(server.stop, threading.TIMEOUT_MAX)  # Its timer is a daemon only if its caller is.


def call(address: str, rank: int, count: int, seconds: int) -> Link:
    channel = grpc.insecure_channel(f"dns:///{address}", _options())
    try:
        grpc.channel_ready_future(channel).result(seconds)
    except grpc.FutureTimeoutError:
        channel.close()
        raise ConnectionError(f"host 0 did not answer at {address} within distributed_timeout_seconds") from None
    outgoing: SimpleQueue[bytes | None] = SimpleQueue()
    follow: grpc.StreamStreamMultiCallable[bytes, bytes] = channel.stream_stream(f"/{_SERVICE}/{_METHOD}")
    return Link(follow(iter(outgoing.get, None), metadata=(("rank", str(rank)), ("count", str(count)))), outgoing)
