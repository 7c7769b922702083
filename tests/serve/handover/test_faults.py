"""Whatever goes wrong, the answer is right or the refusal is clear, and every page comes back."""

import asyncio
import copy
import dataclasses
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import grpc
import jax
import numpy as np
import pytest

from jax_engine.runner import page_identity
from jax_engine.serve.config import ServerConfig
from jax_engine.serve.generated import handover_pb2 as pb
from jax_engine.serve.generated.handover_pb2_grpc import HandoverStub
from tests.serve.handover.pair import (
    FOR_PREFILL,
    LONG,
    PAGE,
    PULLED,
    SECRET,
    ask,
    fallbacks,
    held,
    hold,
    resume,
    wait_until_free,
)
from tests.serve.http.web import GENERATE, Web, body_for, error_of
from tests.serve.rig import PATIENCE, answer, served, solo, wait_until

KEYS = ("ann", "bob")
FIRST_CHUNK = 16 * PAGE
# The second chunk is asked for only once the first is written out, and the pause lets it reach the other side.
DIES_AFTER_A_CHUNK = """
import asyncio, os, signal
from jax_engine.serve.handover.holds import Holds
whole = Holds.chunks
async def chunks(*arguments):
    async for chunk in whole(*arguments):
        yield chunk
        await asyncio.sleep(0.3)
        os.kill(os.getpid(), signal.SIGKILL)
Holds.chunks = chunks
"""


def tamper(prefill, change):
    """`change` gives what is sent in place of each chunk."""
    holds = prefill.server.service.handover.holds

    async def chunks(*arguments):
        async for chunk in type(holds).chunks(holds, *arguments):
            yield await change(chunk)

    holds.chunks = chunks


def pause_after_a_chunk(prefill):
    gate = SimpleNamespace(paused=threading.Event(), opened=threading.Event(), sent=0)

    async def change(chunk):
        while gate.sent and not gate.opened.is_set():
            gate.paused.set()
            await asyncio.sleep(0.002)
        gate.sent += 1
        return chunk

    tamper(prefill, change)
    return gate


def abort(worker, id):
    with Web(worker.url) as web:
        web.post("/inference/v1/abort_requests", json={"request_ids": [id]}).raise_for_status()


def test_real_prefill_worker_refuses_wrong_handles_and_its_death_in_mid_transfer_costs_no_answer(
    worker, tiny_folder, cache, right, tiny_llm
):
    flags = ["--kv-transfer-secret", SECRET, "--api-key", *KEYS]
    with served(tiny_folder, cache, *flags, prelude=DIES_AFTER_A_CHUNK) as (process, prefill, log):
        decode = worker(prefill, api_key=KEYS)
        transfer = hold(prefill, key="ann")
        assert resume(decode, transfer, key="bob") == (right, 0)
        assert resume(decode, transfer | {"remote_request_id": "0" * 64}, key="ann") == (right, 0)
        assert fallbacks(decode, "ann") == fallbacks(decode, "bob") == {"unknown_handle": 1}

        other = [*LONG[:-1], 1]
        assert resume(decode, hold(prefill, key="ann"), other, "ann") == (solo(tiny_llm, other).outputs[0].token_ids, 0)
        wait_until(lambda: held(prefill, "ann") == PULLED // PAGE)  # The first is still its owner's.

        spare = hold(prefill, key="ann")
        assert resume(decode, transfer, key="ann") == (right, FIRST_CHUNK)
        assert process.wait(PATIENCE) == -9
        assert resume(decode, spare, key="ann") == (right, 0)
        assert fallbacks(decode, "ann") == {"unknown_handle": 1, "mismatch": 1, "peer_failed": 2}
        assert SECRET not in log.read_text()
    wait_until_free(decode)


def test_handle_is_good_once_and_expires(worker, prefill, decode, right):
    transfer = hold(prefill)
    assert resume(decode, transfer) == (right, PULLED)
    wait_until_free(prefill)
    assert resume(decode, transfer) == (right, 0)
    brief = worker(kv_transfer_timeout=0.01)
    decode = worker(prefill, brief)
    transfer = hold(brief)
    wait_until_free(brief)
    assert resume(decode, transfer) == (right, 0)
    assert fallbacks(decode) == {"unknown_handle": 1}
    wait_until_free(decode)


def test_address_in_a_request_is_never_dialled(worker, prefill, decode, right):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        host, port = listener.getsockname()
        there = {"remote_host": host, "remote_port": port}
        assert resume(decode, hold(prefill) | there) == (right, PULLED)
        assert resume(decode, hold(worker()) | there) == (right, 0)
        assert resume(decode, hold(prefill) | there | {"remote_engine_id": f"{host}:{port}"}) == (right, 0)
        assert fallbacks(decode) == {"unknown_peer": 2}
        wait_until_free(decode)
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_pages_go_only_to_a_worker_with_the_secret(worker, rig, right):
    prefill = worker(api_key=KEYS)
    stranger = worker(prefill, api_key=KEYS, kv_transfer_secret="another secret entirely")
    assert resume(stranger, hold(prefill, key="ann"), key="ann") == (right, 0)
    assert held(prefill, "ann") == PULLED // PAGE
    cases = [(prefill, "", "UNAUTHENTICATED"), (prefill, "ann", "UNAUTHENTICATED"), (rig, SECRET, "UNIMPLEMENTED")]
    for server, key, status in cases:
        stub = HandoverStub(server.channel)
        metadata = [("authorization", f"Bearer {key}")]
        for call in (stub.Identify.future, stub.Pull, stub.Release.future):
            assert call(pb.IdentifyRequest(), metadata=metadata, timeout=PATIENCE).code() == grpc.StatusCode[status]
    with Web(prefill.url, SECRET) as web:
        assert web.get("/v1/models").status_code == 401


def test_worker_with_other_weights_computes_the_prompt_itself(worker, prefill, loaded, right, caplog):
    tuned = copy.copy(loaded)
    tuned.runners = [runner := copy.copy(loaded.runner)]
    *kept, last = runner.weights
    changed = np.array(last)
    changed.reshape(-1).view(np.uint8)[-1] ^= 1
    runner.weights = [*kept, jax.device_put(changed, last.sharding)]
    other = worker(like=tuned)
    decode = worker(other, prefill)
    assert resume(decode, hold(other)) == (right, 0)
    assert "differ in weights" in caplog.text
    assert fallbacks(decode) == {"mismatch": 1}
    wait_until_free(other, prefill, decode)


def test_worker_that_rounds_otherwise_computes_the_prompt_itself(worker, loaded, right, caplog, monkeypatch):
    older = copy.copy(loaded)
    older.runners = [runner := copy.copy(loaded.runner)]
    runner.programs = copy.copy(runner.programs)
    runner.programs.backend = dataclasses.replace(runner.programs.backend, instruction_set="another")
    others = {"JAX_ENGINE_CPU_ISA": worker(like=older)}
    monkeypatch.setattr(page_identity, "source_hash", lambda: "another")
    others["the native kernels' source"] = worker()
    monkeypatch.undo()
    decode = worker(*others.values())
    for difference, other in others.items():
        assert resume(decode, hold(other)) == (right, 0)
        assert f"differ in {difference}: another" in caplog.text


def test_flush_drops_its_own_tenants_held_pages_though_no_request_may_share_them(worker, loaded, right):
    uncached = copy.copy(loaded)
    uncached.validator = dataclasses.replace(loaded.validator, cache_scope="off")
    prefill = worker(like=uncached, api_key=KEYS)
    decode = worker(prefill, api_key=KEYS)
    transfers = {key: hold(prefill, key=key) for key in KEYS}
    wait_until(lambda: len(prefill.loop.cache.full.pool._claims) == len(KEYS))
    with Web(prefill.url, "ann") as web:
        web.post("/reset_prefix_cache").raise_for_status()
    assert [resume(decode, transfers[key], key=key) for key in KEYS] == [(right, 0), (right, PULLED)]
    assert fallbacks(decode, "ann") == {"evicted": 1}
    wait_until_free(prefill, decode)


def test_chunks_of_a_wrong_size_are_not_written(prefill, decode, right):
    changes = [lambda chunk: chunk[:-1], lambda chunk: b"", lambda chunk: chunk * 2]
    for change in changes:
        tamper(prefill, lambda chunk, change=change: asyncio.sleep(0, change(chunk)))
        assert resume(decode, hold(prefill)) == (right, 0)
    tamper(prefill, lambda chunk: asyncio.sleep(0, chunk * 2))  # It fits in a chunk, but not in the prompt.
    assert resume(decode, hold(prefill, prompt=LONG[:40]), LONG[:40])[1] == 0
    assert fallbacks(decode) == {"peer_failed": 4}
    wait_until_free(prefill, decode)


def test_pages_that_are_not_finite_fail_their_request_and_leave_the_cache(prefill, decode, right):
    tamper(prefill, lambda chunk: asyncio.sleep(0, b"\xff" * len(chunk)))
    body = body_for(GENERATE, LONG, {"kv_transfer_params": hold(prefill), "cache_salt": "a"})
    with Web(decode.url) as web:
        assert "not finite" in error_of(web.send_json(GENERATE, body))["message"]
    wait_until_free(prefill, decode)
    assert resume(decode, None, top={"cache_salt": "a"}) == (right, 0)


def test_slow_pull_stalls_no_other_request_and_is_given_up(worker, prefill, right):
    decode = worker(prefill)
    gate = pause_after_a_chunk(prefill)
    with ThreadPoolExecutor(1) as threads:
        pulling = threads.submit(resume, decode, hold(prefill))
        assert gate.paused.wait(PATIENCE)
        assert answer(decode.generate(LONG)) == right
        gate.opened.set()
        assert pulling.result() == (right, PULLED)
    impatient = worker(prefill, kv_transfer_timeout=0.2)
    _ = pause_after_a_chunk(prefill)
    assert resume(impatient, hold(prefill))[0] == right
    assert fallbacks(impatient) == {"timeout": 1}
    wait_until_free(prefill, decode, impatient)


def test_abort_or_disconnection_in_mid_pull_frees_both_workers(prefill, decode):
    def body():
        return body_for(GENERATE, LONG, {"kv_transfer_params": hold(prefill), "request_id": "mine"})

    gate = pause_after_a_chunk(prefill)
    with ThreadPoolExecutor(1) as threads:
        pulling = threads.submit(ask, decode, GENERATE, body())
        assert gate.paused.wait(PATIENCE)
        abort(decode, "mine")
        assert pulling.result()["choices"][0]["finish_reason"] == "abort"
    wait_until_free(prefill, decode)
    gate = pause_after_a_chunk(prefill)
    with Web(decode.url) as web, web.raw(GENERATE, web.build_request("POST", GENERATE, json=body()).content):
        assert gate.paused.wait(PATIENCE)
    wait_until_free(prefill, decode)


def test_abort_on_the_prefill_worker_frees_its_pages_at_any_stage(prefill, decode, right):
    named = {"request_id": "mine"}
    prefill.hold_after(2)
    with ThreadPoolExecutor(1) as threads:
        computing = threads.submit(hold, prefill, top=named)
        wait_until(lambda: prefill.held)
        abort(prefill, "mine")
        prefill.release()
        assert computing.result() is None
    wait_until_free(prefill)
    transfer = hold(prefill, top=named)
    abort(prefill, "mine")
    wait_until_free(prefill)
    assert resume(decode, transfer) == (right, 0)
    wait_until_free(decode)


def test_request_that_the_decode_worker_refuses_frees_the_prefill_workers_pages(prefill, decode):
    with Web(decode.url) as web:
        body = body_for(GENERATE, LONG, {"kv_transfer_params": hold(prefill)}, top_p=7)
        assert error_of(web.send_json(GENERATE, body))["param"] == "top_p"
        wait_until_free(prefill, decode)
        pull = {"do_remote_prefill": True, "remote_engine_id": "a"}
        for wrong in (pull, pull | {"remote_request_id": "\ud800"}, {"do_remote_decode": 1}, {"remote_host": "a"}):
            error = error_of(web.send_json(GENERATE, body_for(GENERATE, top={"kv_transfer_params": wrong})))
            assert (error["code"], error["param"]) == (400, "kv_transfer_params")


def test_held_pages_give_way_to_running_requests_and_handles_are_bounded(worker, right):
    prefill = worker(max_num_queued_reqs=9)
    decode = worker(prefill)
    transfers = [hold(prefill) for _ in range(10)]
    assert held(prefill) == 9 * PULLED // PAGE > prefill.instance.limits.pages
    assert [resume(decode, transfers[at]) for at in (0, 1, -1)] == [(right, 0), (right, 0), (right, PULLED)]
    assert fallbacks(decode) == {"unknown_handle": 1, "evicted": 1}
    wait_until(lambda: held(prefill) == 7 * PULLED // PAGE)


def test_burst_larger_than_the_decode_pool_waits_its_turn_and_loses_no_page(worker, right):
    prefills = [worker(), worker()]
    decode = worker(*prefills, overlap=True)
    transfers = [hold(prefill) for prefill in prefills for _ in range(5)]
    assert len(transfers) * PULLED // PAGE > decode.instance.limits.pages
    with ThreadPoolExecutor(len(transfers)) as threads:
        assert list(threads.map(lambda each: resume(decode, each), transfers)) == [(right, PULLED)] * len(transfers)
    wait_until_free(decode, *prefills)


def test_stopping_prefill_worker_waits_for_its_pages_to_be_pulled(worker, right):
    prefill = worker(shutdown_timeout=PATIENCE)
    decode = worker(prefill)
    transfer = hold(prefill)
    prefill.stop()
    wait_until(lambda: prefill.server.service.state == "stopping")
    assert resume(decode, transfer) == (right, PULLED)
    prefill.ended.result(PATIENCE / 2)


def test_server_without_a_secret_names_the_flag(rig):
    with Web(rig.url) as web:
        response = web.send_json(GENERATE, body_for(GENERATE, top={"kv_transfer_params": FOR_PREFILL}))
    assert "--kv-transfer-secret" in error_of(response)["message"]


@pytest.mark.parametrize(
    ("complaint", "settings"),
    [
        ("needs kv_transfer_secret", {"kv_transfer_peers": ["127.0.0.1:1"]}),
        ("at least 16", {"kv_transfer_secret": "short"}),
        ("must not be an api_key", {"kv_transfer_secret": SECRET, "api_key": [SECRET]}),
        *(("HOST:GRPC_PORT", {"kv_transfer_peers": [each]}) for each in ("a", "http://a:1", "a:0", "a:65536")),
    ],
)
def test_wrong_settings_are_refused_at_start(complaint, settings):
    with pytest.raises(ValueError, match=complaint):
        ServerConfig(**settings)
