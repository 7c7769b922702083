"""What an operator sets: the access log, the root path, and which listeners run."""

import asyncio
import json
import logging
import os
import re
import socket
import threading
from contextlib import contextmanager

import grpc
import pytest

from jax_engine.api.instance import show_log
from jax_engine.serve import background_log
from jax_engine.serve.config import ServerConfig
from jax_engine.serve.grpc import listener
from jax_engine.serve.server import Server
from tests.serve.http.web import CHAT, COMPLETIONS, MESSAGES, Web
from tests.serve.rig import PATIENCE, Client, answer, refusal, wait_until

KEY = "key-of-ann"
SECRET = "my secret"
FIELD = re.compile(r'(\w+)=("(?:[^"\\]|\\.)*"|\S+)')


@pytest.fixture
def logged(caplog):
    """Waits for this many lines of the access log, and returns the fields of each."""

    def lines():
        return [record.getMessage() for record in caplog.records if record.name == "jax_engine.access"]

    def logged(count):
        wait_until(lambda: len(lines()) >= count)
        assert all(line.isascii() and line.isprintable() for line in lines())
        fields = map(FIELD.findall, lines())
        return [{name: json.loads(text) if text[0] == '"' else text for name, text in line} for line in fields]

    caplog.set_level(logging.INFO, "jax_engine")
    return logged


def test_a_request_has_one_id_in_its_reply_its_header_and_the_log(make_rig, logged, caplog):
    body = {"prompt": SECRET, "stop": SECRET, "max_tokens": 2}
    with Web(make_rig(api_key=KEY, enable_log_requests=True).url, KEY) as web:
        assert web.get("/health").headers["x-request-id"]
        replies = [
            web.send_json(f"{COMPLETIONS}?key={KEY}", body),
            web.send_json(COMPLETIONS, body, headers={"x-request-id": "from-header"}),
            web.send_json(COMPLETIONS, body | {"request_id": "from-body"}),
        ]
        refused = web.send_json(COMPLETIONS, body, headers={"authorization": f"Bearer {SECRET}"})
    ids = [reply.headers["x-request-id"] for reply in replies]
    assert [reply.json()["id"] for reply in replies] == [f"cmpl-{id}" for id in ids]
    assert ids[1:] == ["from-header", "from-body"]
    expected = {(id, "200") for id in ids} | {(refused.headers["x-request-id"], "401")}
    assert {(line["id"], line["status"]) for line in logged(4)} == expected
    assert {(line["method"], line["path"]) for line in logged(4)} == {("POST", COMPLETIONS)}
    assert f'request id="from-body" prompts=1 prompt_tokens={len(SECRET)} n=1 max_tokens=2' in caplog.text
    assert KEY not in caplog.text and SECRET not in caplog.text


def test_a_callers_text_forges_no_line_field_or_header(rig, logged):
    id = 'a" status=500\r\nset-cookie: \x1b[2J\u2028é'
    with Web(rig.url) as web:
        reply = web.send_json(COMPLETIONS, {"prompt": "a", "max_tokens": 1, "request_id": id})
        logged(1)
        web.get("/x%0A%22%20status=200")
        logged(2)
    assert reply.status_code == 200 and "set-cookie" not in reply.headers
    answer(rig.generate(id=id))
    first, second, third = logged(3)
    assert (first["id"], first["status"]) == (id, "200")
    assert (second["path"], second["status"]) == ('/x\n" status=200', "404")
    assert (third["id"], third["status"]) == (id, "OK")


def test_an_rpc_is_logged_with_its_status_and_returns_its_id(rig, logged):
    rig.health()
    call = rig.generate(temperature=-1)
    refusal(call)
    (line,) = logged(1)
    assert (line["path"], line["status"]) == ("/vllm.grpc.engine.VllmEngine/Generate", "INVALID_ARGUMENT")
    assert line["id"] == dict(call.trailing_metadata())["x-request-id"]


def test_an_rpc_with_no_id_has_the_same_one_in_both_logs(make_rig, logged, caplog):
    answer(make_rig(enable_log_requests=True).generate())
    (line,) = logged(1)
    assert line["id"] and f'request id="{line["id"]}"' in caplog.text


def test_a_client_that_leaves_is_logged(rig, logged):
    rig.hold_after(0)
    with Web(rig.url) as web, web.raw(COMPLETIONS, b'{"prompt": "a"}'):
        rig.wait_for_calls(1)
    assert [(line["status"], line["complete"]) for line in logged(1)] == [("499", "false")]


def test_the_access_log_can_be_turned_off_or_thinned(make_rig, logged):
    for settings in ({"disable_uvicorn_access_log": True}, {"disable_access_log_for_endpoints": "/x, /version"}):
        with Web(make_rig(**settings).url) as web:
            web.get("/version")
            web.get("/v1/models")
    assert [line["path"] for line in logged(1)] == ["/v1/models"]


def test_a_log_that_nobody_reads_blocks_nothing_and_counts_what_it_drops(monkeypatch):
    monkeypatch.setattr(background_log, "MAX_WAITING_LINES", 10)
    reading, writing = os.pipe()
    handler = background_log.BackgroundHandler(writing)
    for _ in range(100):  # This is far more than a pipe holds.
        handler.handle(logging.makeLogRecord({"msg": "x" * 2**16}))
    monkeypatch.setattr(background_log, "_SECONDS_TO_FLUSH", 0)
    handler.close()
    written = dropped = 0
    with open(reading) as pipe:
        while written + dropped < 100:
            line = pipe.readline()
            written += line == "x" * 2**16 + "\n"
            dropped += int(line.split()[0]) if "dropped" in line else 0
    os.close(writing)
    assert written + dropped == 100 and 10 <= written < 50


@pytest.mark.parametrize("root", ["/llm/a", "/v1", "/health"])
def test_routes_and_keys_hold_behind_a_root_path(root, make_rig):
    url = make_rig(api_key=KEY, root_path=root).url
    with Web(url, KEY) as keyed, Web(url) as keyless:
        for prefix in ("", root):
            assert keyless.get(f"{prefix}/health").status_code == 200
            assert keyless.get(f"{prefix}/v1/models").status_code == 401
            assert keyed.get(f"{prefix}/v1/models").status_code == 200
        assert keyed.get(f"{root}x/version").status_code == 404
        assert keyed.get(f"{root}/openapi.json").json()["servers"] == [{"url": root}]


def test_a_requests_template_variables_overrule_the_servers(make_rig):
    template = "{{ messages[0].content }}{{ a }}{{ b }}"
    rig = make_rig(chat_template=template, default_chat_template_kwargs={"a": "xx", "b": "yyyy"})
    with Web(rig.url) as web:
        usage = web.ask(CHAT, {"messages": MESSAGES, "max_tokens": 1, "chat_template_kwargs": {"b": "z"}})["usage"]
    assert usage["prompt_tokens"] == len("Helloxxz")


@pytest.fixture
def listening(server_loop):
    """Runs a server whose model never loads."""

    @contextmanager
    def listening(**settings):
        async def make():
            return Server(ServerConfig(port=0, **settings), "tiny")

        server = asyncio.run_coroutine_threadsafe(make(), server_loop).result(PATIENCE)
        ended = asyncio.run_coroutine_threadsafe(server.run(lambda: ended_loading.wait(PATIENCE)), server_loop)
        try:
            yield server
        finally:
            server_loop.call_soon_threadsafe(server.stopping.set)
            ended.result(PATIENCE)

    ended_loading = threading.Event()
    yield listening
    ended_loading.set()


def is_live(server):
    client = Client(server.grpc.address)
    with client.channel:
        grpc.channel_ready_future(client.channel).result(PATIENCE)
        return client.health()[0] == {"liveness"}


def test_either_listener_runs_without_the_other(listening):
    with listening(grpc=False) as server, Web(server.http.url) as web:
        assert server.grpc is None and web.get("/health").status_code == 503
    with listening(http=False, grpc_port=0) as server:
        assert server.http is None and is_live(server)
    with pytest.raises(ValueError, match="nothing to serve"):
        ServerConfig(http=False, grpc=False)


def test_only_the_default_grpc_port_gives_way_to_another_server(listening, monkeypatch, caplog):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        monkeypatch.setattr(listener, "DEFAULT_GRPC_PORT", port)
        with listening() as server:
            assert is_live(server) and f"Port {port} is in use" in caplog.text
        for needs_it in ({"grpc_port": port}, {"http": False}, {"kv_transfer_secret": "s" * 16}):
            with pytest.raises(OSError, match=f"cannot listen on 127.0.0.1:{port}"), listening(**needs_it):
                pass


@pytest.mark.parametrize(
    ("variable", "flag", "uvicorn", "expected"),
    [
        (None, None, None, ["engine", "access"]),
        ("WARNING", None, None, []),
        ("ERROR", "debug", None, ["engine", "access", "probe"]),
        (None, None, "warning", ["engine"]),
        (None, "error", "info", ["access"]),
    ],
)
def test_the_levels_choose_what_reaches_standard_error(variable, flag, uvicorn, expected, monkeypatch, capfd):
    engine, access, library = map(logging.getLogger, ("jax_engine", "jax_engine.access", "uvicorn"))
    monkeypatch.setenv("VLLM_LOGGING_LEVEL", variable or "")
    with monkeypatch.context() as unconfigured:
        for logger in (logging.root, engine):
            unconfigured.setattr(logger, "handlers", [])
        for logger in (engine, access, library):
            unconfigured.setattr(logger, "level", logging.NOTSET)
        show_log(flag)
        with background_log.background_log(ServerConfig(uvicorn_log_level=uvicorn)):
            engine.info("engine")
            access.info("access")
            access.debug("probe")
    engine.setLevel(engine.level)  # This clears the levels that the loggers have cached.
    assert capfd.readouterr().err.split() == expected
