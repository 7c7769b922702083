"""No connection can keep the server waiting, or keep another out."""

import json
import socket
import threading
from contextlib import ExitStack, suppress

import grpc
import pytest

from jax_engine.serve import server
from jax_engine.serve.http import connections
from jax_engine.serve.listening import ConnectionLimits
from jax_engine.serve.protocols.openai.completions import CompletionHandler
from tests.serve.http.web import COMPLETIONS, GENERATE, Web, body_for, error_of, strict
from tests.serve.rig import PATIENCE, served, wait_until

HEALTH = b"GET /health HTTP/1.1\r\nHost: test\r\n\r\n"


def post(body, length=None, headers=""):
    head = f"POST {GENERATE} HTTP/1.1\r\nContent-Type: application/json\r\nContent-Length: {length or len(body)}\r\n"
    return f"{head}{headers}\r\n{body}".encode()


OPENINGS = {
    "silent": b"",
    "half its headers": HEALTH[:-4],
    "half its second headers": HEALTH + HEALTH[:-4],
    "half its body": post("{", 100),
    "half a body that is not wanted": b"GET /health HTTP/1.1\r\nContent-Length: 9\r\n\r\n{",
}


def opened(url, data=b""):
    connection = socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2])), PATIENCE)
    connection.sendall(data)
    return connection


def until_closed(connection):
    received = b""
    with suppress(ConnectionResetError):
        while piece := connection.recv(2**20):
            received += piece
    return received


@pytest.fixture
def impatient(monkeypatch):
    for name in ("HEADER_SECONDS", "BODY_SECONDS", "UNREAD_SECONDS"):
        monkeypatch.setattr(connections, name, 0.5)


@pytest.fixture
def cramped(make_rig, monkeypatch):
    monkeypatch.setattr(server, "connection_limits", lambda: ConnectionLimits(http=10, grpc=10, metrics=1))
    return make_rig()


def test_client_that_stalls_is_dropped_but_one_that_waits_for_us_is_not(impatient, rig, web, healthy):
    rig.hold_after(0)
    with ExitStack() as stack:
        waiting = stack.enter_context(
            opened(rig.url, post(json.dumps(body_for(GENERATE)), None, "Connection: close\r\n"))
        )
        idle = stack.enter_context(opened(rig.url, HEALTH))
        assert idle.recv(2**10).startswith(b"HTTP/1.1 200")
        for connection in [stack.enter_context(opened(rig.url, data)) for data in OPENINGS.values()]:
            until_closed(connection)
        rig.release()
        assert strict(until_closed(waiting).partition(b"\r\n\r\n")[2])["choices"][0]["token_ids"] == healthy
        idle.sendall(HEALTH.replace(b"Host: test", b"Connection: close"))
        assert b"HTTP/1.1 200" in until_closed(idle)
    rig.wait_until_empty()


def test_client_that_never_reads_its_reply_is_dropped_and_gives_back_its_place(impatient, rig, web, monkeypatch):
    monkeypatch.setattr(CompletionHandler, "choice", lambda *_: {"text": "a" * 2**22})
    with web.raw(COMPLETIONS, json.dumps(body_for(COMPLETIONS, n=50, max_tokens=1)).encode()) as connection:
        assert connection.recv(12) == b"HTTP/1.1 200"
        rig.wait_until_empty()
        assert len(until_closed(connection)) < 50 * 2**22


def test_keep_alive_outlasts_a_balancers_minute_and_can_be_set(rig, make_rig):
    assert rig.server.http._options.timeout_keep_alive > 60
    with opened(make_rig(keep_alive_timeout=1).url, HEALTH) as connection:
        assert until_closed(connection).startswith(b"HTTP/1.1 200")


@pytest.mark.parametrize("opening", [*OPENINGS.values(), HEALTH], ids=[*OPENINGS, "idle"])
def test_connections_past_the_limit_push_out_the_stalled_and_never_the_served(cramped, connect, healthy, opening):
    web = connect(cramped.url)
    cramped.hold_after(0)
    stream = web.start(GENERATE, body_for(GENERATE))
    with ExitStack() as stack:
        for _ in range(40):
            stack.enter_context(opened(cramped.url, opening))
        assert connect(cramped.url).get("/health").status_code == 200
        assert len(cramped.server.http.connections.open) <= 10
        cramped.release()
        assert [id for chunk in web.finish(stream) for id in chunk["choices"][0]["token_ids"]] == healthy


def test_requests_cannot_take_every_connection(cramped, connect):
    web = connect(cramped.url)
    cramped.hold_after(0)
    streams = [web.start(GENERATE, body_for(GENERATE)) for _ in range(9)]
    assert error_of(web.send_json(GENERATE, body_for(GENERATE)))["code"] == 429
    assert web.get("/health").status_code == 200
    cramped.release()
    assert all(web.finish(stream) for stream in streams)


def test_server_with_few_files_raises_its_limit_and_outlasts_more_silent_connections(tiny_folder, cache, healthy):
    prelude = "import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (128, 400))"
    with served(tiny_folder, cache, prelude=prelude) as (process, client, _), ExitStack() as stack:
        assert "400" in next(line for line in open(f"/proc/{process.pid}/limits") if "files" in line).split()[3]  # noqa: SIM115
        for _ in range(400):
            stack.enter_context(opened(client.url))
            stack.enter_context(opened(client.address))
        assert stack.enter_context(Web(client.url)).ids() == healthy


def test_pipelined_requests_are_answered_in_order_up_to_a_limit_and_freed_by_a_disconnect(rig):
    with opened(rig.url, HEALTH * 3 + b"GET /none HTTP/1.1\r\nConnection: close\r\n\r\n") as connection:
        assert [reply[:3] for reply in until_closed(connection).split(b"HTTP/1.1 ")[1:]] == [b"200"] * 3 + [b"404"]
    rig.hold_after(0)
    with opened(rig.url, post(json.dumps(body_for(GENERATE, max_tokens=400))) + HEALTH * 1000) as connection:
        assert until_closed(connection).startswith(b"HTTP/1.1 400")
    wait_until(lambda: not rig.server.http._uvicorn.server_state.tasks)
    rig.release()
    rig.wait_until_empty()
    assert rig.steps < 10


def test_offer_of_http_2_is_declined_and_the_body_is_still_read(rig, healthy):
    offer = "Connection: Upgrade, HTTP2-Settings, close\r\nUpgrade: h2c\r\nHTTP2-Settings: AAEAAEAA\r\n"
    with opened(rig.url, post(json.dumps(body_for(GENERATE)), headers=offer)) as connection:
        assert strict(until_closed(connection).partition(b"\r\n\r\n")[2])["choices"][0]["token_ids"] == healthy


@pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="the machine has no IPv6")
def test_ipv6_wildcard_answers_ipv4_clients_on_both_transports(make_rig, connect, monkeypatch):
    channel = grpc.insecure_channel
    monkeypatch.setattr(grpc, "insecure_channel", lambda at, options: channel(at.replace("[::]", "127.0.0.1"), options))
    rig = make_rig(host="::", api_key="ann")
    assert rig.health()[1]
    assert connect(rig.url.replace("[::]", "127.0.0.1")).get("/health").status_code == 200


def test_too_many_headers_or_tiny_chunks_are_refused(rig):
    chunked = b"GET /health HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n"
    for data in (HEALTH[:-2] + b"a: b\r\n" * 200 + b"\r\n", chunked + b"1\r\na\r\n" * (2**15 + 1)):
        with opened(rig.url, data) as connection:
            assert b"HTTP/1.1 400" in until_closed(connection)


def test_length_with_thousands_of_zeros_is_read(rig):
    with opened(rig.url, post("{}", "0" * 5000 + "2", "Connection: close\r\n")) as connection:
        assert b"token_ids" in until_closed(connection)


def test_readers_of_metrics_cannot_take_every_connection(cramped, connect, monkeypatch):
    may_go = threading.Event()
    service = cramped.server.service
    monkeypatch.setattr(service.metrics, "writer", lambda _: lambda: b"" * may_go.wait(PATIENCE))
    monkeypatch.setattr("jax_engine.serve.http.routes.CONTROL_SLACK", 1)  # A twentieth of ten connections is none.
    with ExitStack() as stack:
        stack.callback(may_go.set)
        for _ in range(9):
            stack.enter_context(opened(cramped.url, HEALTH.replace(b"health", b"metrics")))
        wait_until(lambda: service._queued.total == 9)
        assert [connect(cramped.url).get(path).status_code for path in ("/metrics", "/health")] == [429, 200]
