"""Keys, what they separate, and what a web page may do."""

import copy
import ssl
import subprocess
from dataclasses import replace

import grpc
import httpx
import pytest
from fastapi.routing import iter_route_contexts

from jax_engine.serve.http.app import make_app
from tests.serve.http.web import CHAT, COMPLETIONS, GENERATE, body_for, error_of, streamed_ids
from tests.serve.rig import wait_until

ABORT = "/inference/v1/abort_requests"
ADMIN = {
    *("/sleep", "/wake_up", "/is_sleeping", "/update_weights", "/weight_info"),
    *("/v1/load_lora_adapter", "/v1/unload_lora_adapter"),
}
PAGE = "https://page.test"


@pytest.fixture
def keyed(make_rig, loaded):
    instance = copy.copy(loaded)
    instance.validator = replace(loaded.validator, cache_scope="key")
    return make_rig(instance, api_key=("ann", "bob"))


@pytest.fixture
def tenants(keyed, connect):
    return connect(keyed.url, "ann"), connect(keyed.url, "bob")


def cached(web, path=COMPLETIONS, **top):
    return web.ask(path, body_for(path, top=top))["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_stalled_uploads_shut_out_only_their_own_tenants_large_bodies(make_rig, connect):
    rig = make_rig(api_key=("ann", "bob"), max_queued_mib=1)
    ann, bob, memory = connect(rig.url, "ann"), connect(rig.url, "bob"), rig.server.service._memory

    def status(web, padding):
        return web.send_json("/tokenize", {"prompt": "a", "padding": " " * padding}).status_code

    with ann.raw(COMPLETIONS, b" " * 2**18, length=2**19):
        wait_until(lambda: memory.total == memory.limit)
        assert [status(ann, 100_000), status(ann, 1000), status(bob, 100_000)] == [429, 200, 200]
    wait_until(lambda: not memory.total)
    assert status(ann, 100_000) == 200


def test_requests_that_wait_count_against_their_tenants_memory_but_aborts_still_pass(make_rig, connect):
    rig = make_rig(api_key=("ann", "bob"), max_queued_mib=1)
    ann, bob = connect(rig.url, "ann"), connect(rig.url, "bob")
    rig.hold_after(0)
    many = ann.start(COMPLETIONS, body_for(COMPLETIONS, [[5] * 400] * 100, {"request_id": "many"}))
    assert "MiB of memory" in error_of(ann.send_json(COMPLETIONS, body_for(COMPLETIONS)))["message"]
    other = bob.start(COMPLETIONS, body_for(COMPLETIONS))
    ann.ask(ABORT, {"request_ids": ["many"]})
    rig.release()
    assert ann.finish(many)[-1]["choices"][0]["finish_reason"] == "abort"
    assert bob.finish(other)[-1]["choices"][0]["finish_reason"] == "length"
    rig.wait_until_empty()


def test_metrics_show_a_key_the_overall_load_and_only_its_own_requests(keyed, tenants):
    def seen(web):
        return {(sample.name, *sample.labels.values()): sample.value for sample in web.metrics()}

    ann, bob = tenants
    before = seen(bob)
    assert [cached(ann), cached(ann)] == [0, 32]
    keyed.wait_until_empty()
    changed = {name.removeprefix("vllm:") for name, *_ in dict(seen(bob).items() - before.items())}
    assert changed == {"prompt_tokens_total", "generation_tokens_total", "request_success_total"}
    assert seen(ann)["vllm:prefix_cache_hits_total", "0", "tiny"] == 32


def test_every_route_but_health_ping_and_version_needs_a_key(keyed, connect):
    routes = iter_route_contexts(make_app(keyed.server.service, None, 100).routes)
    table = {(method, route.path) for route in routes for method in route.methods}
    assert {("POST", "/invocations"), ("GET", "/metrics"), ("GET", "/openapi.json")} < table
    for key in (None, "eve", "ann bob"):
        web = connect(keyed.url, key)
        statuses = {(path, web.request(method, path).status_code) for method, path in table | {("GET", "/new")}}
        assert {path for path, status in statuses if status != 401} == {"/health", "/ping", "/version"} | ADMIN
        assert {status for path, status in statuses if path in ADMIN} == {403}
    web = connect(keyed.url, "bob")
    assert {web.request(method, path).status_code for method, path in table if path not in ADMIN} == {200, 400, 404}
    assert {web.request(method, path).status_code for method, path in table if path in ADMIN} == {403}


def test_key_is_checked_before_the_body_is_read(keyed, connect):
    web = connect(keyed.url)
    with web.raw("/invocations", length=1000) as connection:
        assert connection.recv(12) == b"HTTP/1.1 401"
    response = web.post(COMPLETIONS)
    assert (error_of(response)["type"], response.headers["www-authenticate"]) == ("AuthenticationError", "Bearer")


def test_server_without_keys_ignores_an_empty_bearer_token(shared):
    assert shared.get("/v1/models", headers={"authorization": "Bearer"}).status_code == 200


@pytest.mark.parametrize("path", [COMPLETIONS, CHAT, GENERATE])
def test_cached_prompt_is_a_hit_within_a_key_and_none_across_keys(tenants, path):
    ann, bob = tenants
    assert cached(ann, path) == 0 < cached(ann, path)
    assert cached(bob, path) == cached(ann, path, cache_salt="other") == 0


def test_flush_forgets_only_the_callers_prompts(tenants):
    assert list(map(cached, tenants)) == [0, 0]
    assert tenants[0].post("/reset_prefix_cache").json() == {"success": True}
    assert list(map(cached, tenants)) == [0, 32]


@pytest.mark.parametrize(("path", "id"), [(GENERATE, "same"), (COMPLETIONS, "cmpl-same"), (CHAT, "same")])
def test_abort_ends_only_the_callers_request_of_that_id(keyed, tenants, healthy, path, id):
    ann, bob = tenants
    keyed.hold_after(2)
    doomed = ann.start(path, body_for(path, top={"request_id": "same"}))
    spared = [(bob, "same"), (bob, "same"), (ann, "other")]
    streams = [web.start(GENERATE, body_for(GENERATE, top={"request_id": label})) for web, label in spared]
    ann.ask(ABORT, {"request_ids": [id, "unknown"]})
    keyed.release()
    assert ann.finish(doomed)[-1]["choices"][0]["finish_reason"] == "abort"
    assert [streamed_ids(ann.finish(stream)) for stream in streams] == [healthy] * 3
    keyed.wait_until_empty()


def test_web_page_cannot_use_a_server_without_keys(shared):
    assert error_of(shared.post("/reset_prefix_cache", headers={"origin": PAGE}))["code"] == 403
    as_a_form = shared.send_json(COMPLETIONS, body_for(COMPLETIONS), headers={"content-type": "text/plain"})
    assert "application/json" in error_of(as_a_form)["message"]


@pytest.mark.parametrize("key", [None, "ann"])
def test_allowed_origin_passes_preflight_and_may_read_replies(make_rig, connect, key):
    rig = make_rig(allowed_origins=(PAGE,), api_key=key)
    asking = {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}
    for origin, status, allowed in ((PAGE, 200, PAGE), ("https://other.test", 400, None)):
        preflight = connect(rig.url).options(COMPLETIONS, headers=asking | {"origin": origin})
        answer = connect(rig.url, key).send_json(COMPLETIONS, body_for(COMPLETIONS), headers={"origin": origin})
        assert (preflight.status_code, answer.headers.get("access-control-allow-origin")) == (status, allowed)
        assert answer.status_code == (200 if allowed or key else 403)


def test_metrics_port_takes_metrics_off_the_main_port_and_needs_no_key(make_rig, connect):
    rig = make_rig(api_key="ann", metrics_port=0)
    assert connect(rig.url, "ann").get("/metrics").status_code == 404
    connect(rig.url, "ann").ids()
    totals = {sample.name: sample.value for sample in connect(rig.server.metrics.url).metrics()}
    assert totals["vllm:prefix_cache_queries_total"] == 40


def test_tls_serves_a_client_that_trusts_the_certificate_and_no_plain_one(
    make_rig, connect, tmp_path, healthy, monkeypatch
):
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    options = ["-addext", "subjectAltName=IP:127.0.0.1", "-out", certificate, "-keyout", key]
    subprocess.run([*command.split(), *options], check=True, capture_output=True)
    trust = grpc.ssl_channel_credentials(certificate.read_bytes())  # The rig waits for its own gRPC channel.
    monkeypatch.setattr(grpc, "insecure_channel", lambda address, options: grpc.secure_channel(address, trust, options))
    rig = make_rig(ssl_certfile=certificate, ssl_keyfile=key)
    assert connect(rig.url, verify=ssl.create_default_context(cafile=certificate)).ids() == healthy
    with pytest.raises(httpx.TransportError):
        connect(rig.url.replace("https", "http")).get("/health")
