"""Keys, what they keep apart, and TLS."""

import copy
import dataclasses
import subprocess

import grpc
import pytest
from grpc import StatusCode
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from jax_engine.serve.generated.smg_common_pb2 import FlushCacheRequest
from jax_engine.serve.generated.vllm_engine_pb2 import GetLoadsRequest, GetServerInfoRequest
from tests.serve.grpc.clients import Caller, EngineCaller, tokens
from tests.serve.rig import PATIENCE, Client, refusal, solo, wait_until

both_protocols = pytest.mark.parametrize("kind", [EngineCaller, Caller])


@pytest.fixture
def keyed(make_rig, loaded):
    instance = copy.copy(loaded)
    instance.validator = dataclasses.replace(loaded.validator, cache_scope="key")
    return lambda **settings: make_rig(instance, api_key=("ann", "bob"), **settings)


def first_status(rig, method, authorization):
    """The status of a call with an empty request. A stream may never end, so its first response counts as OK."""
    metadata = [("authorization", authorization)] if authorization else []
    call = rig.channel.unary_stream(method)(b"", PATIENCE, metadata)
    try:
        next(call)
    except grpc.RpcError as error:
        return error.code()
    call.cancel()
    return StatusCode.OK


def test_every_registered_rpc_needs_a_key_except_health_and_reflection(keyed, monkeypatch):
    methods = []
    register = grpc.method_handlers_generic_handler

    def record(service, handlers):
        methods.extend(f"/{service}/{name}" for name in handlers)
        return register(service, handlers)

    monkeypatch.setattr(grpc, "method_handlers_generic_handler", record)
    rig = keyed(admin_key="k" * 16)
    reflected = ProtoReflectionDescriptorDatabase(rig.channel).get_services()
    assert {method.split("/")[1] for method in methods} == set(reflected)
    for wrong in (None, "Bearer", "Bearer anne", "Basic ann", "ann"):
        assert {method for method in methods if first_status(rig, method, wrong) != StatusCode.UNAUTHENTICATED} == {
            "/grpc.health.v1.Health/Check",
            "/grpc.health.v1.Health/List",
            "/grpc.health.v1.Health/Watch",
            "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo",
            "/vllm.grpc.engine.VllmEngine/HealthCheck",
        }
    statuses = {first_status(rig, method, "Bearer ann") for method in methods if method.startswith("/vllm.")}
    assert statuses == {StatusCode.OK, StatusCode.INVALID_ARGUMENT, StatusCode.UNAUTHENTICATED}
    assert first_status(rig, "/vllm.grpc.engine.VllmEngine/StartProfile", None) == StatusCode.UNIMPLEMENTED


@both_protocols
def test_cache_and_its_flush_belong_to_one_key(kind, keyed):
    rig = keyed()
    ann, bob = kind(rig, "ann"), kind(rig, "bob")

    def cached(*callers):
        return [caller.ending(caller.start())[1] for caller in callers]

    assert cached(ann, bob, ann, bob) == [0, 0, 32, 32]
    assert rig.stub.FlushCache(FlushCacheRequest(), **bob.options).success
    assert cached(ann, bob) == [32, 0]


@both_protocols
def test_abort_reaches_only_the_callers_own_request(kind, keyed):
    rig = keyed()
    ann, bob = kind(rig, "ann"), kind(rig, "bob")
    rig.hold_after(2)
    anns, bobs = ann.start("same"), bob.start("same")
    rig.wait_for_calls(2)
    bob.abort("same")
    rig.release()
    assert (ann.ending(anns)[0], bob.ending(bobs)[0]) == (False, True)


@both_protocols
def test_full_queue_refuses_the_key_that_filled_it_and_gives_another_its_share(kind, keyed):
    rig = keyed(max_num_queued_reqs=4)
    ann, bob = kind(rig, "ann"), kind(rig, "bob")
    rig.hold_after(0)
    admitted = []
    for caller, share in ((ann, 4), (bob, 2)):
        for _ in range(share):
            admitted.append(caller.start())
            rig.wait_for_calls(len(admitted))
        assert refusal(caller.start())[0] == StatusCode.RESOURCE_EXHAUSTED
    ann.abort("unknown")
    rig.release()
    assert [ann.ending(stream)[0] for stream in admitted] == [False] * 6
    rig.wait_until_empty()


def test_loads_count_every_keys_requests(keyed):
    rig = keyed()
    ann, bob = Caller(rig, "ann"), Caller(rig, "bob")
    rig.hold_after(0)
    streams = [ann.stream([id] * 5) for id in range(6)]
    rig.wait_for_calls(6)
    rig.hold_after(2)
    wait_until(lambda: rig.steps == 2 and rig.held)
    (load,) = rig.stub.GetLoads(GetLoadsRequest(), **bob.options).loads
    assert (load.num_running_reqs, load.num_waiting_reqs, load.num_total_reqs) == (4, 2, 6)
    assert (load.num_used_tokens, load.token_usage) == (4 * 16, pytest.approx(64 / load.max_total_num_tokens))
    assert rig.stub.GetServerInfo(GetServerInfoRequest(), **bob.options).active_requests == len(streams)


@pytest.mark.parametrize("one_file", [False, True])
def test_tls_serves_a_client_that_trusts_the_certificate_and_no_plain_one(one_file, make_rig, tiny_llm, tmp_path):
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    options = ["-addext", "subjectAltName=IP:127.0.0.1", "-out", certificate, "-keyout", key]
    subprocess.run([*command.split(), *options], check=True, capture_output=True)
    trust = grpc.ssl_channel_credentials(certificate.read_bytes())
    if one_file:
        certificate.write_text(key.read_text() + certificate.read_text())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(grpc, "insecure_channel", lambda address, options: grpc.secure_channel(address, trust, options))
        rig = make_rig(ssl_certfile=str(certificate), ssl_keyfile=None if one_file else str(key))
    assert tokens(Caller(rig).stream()) == solo(tiny_llm).outputs[0].token_ids
    plain = Client(rig.address)
    with plain.channel:
        assert refusal(plain.generate())[0] == StatusCode.UNAVAILABLE
