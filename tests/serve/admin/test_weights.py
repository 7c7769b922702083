"""A trainer in another process puts a server to sleep, gives it weights and wakes it."""

import errno
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from safetensors.numpy import save, save_file
from scipy.special import log_softmax

from jax_engine.runner.weight_backup import WeightBackup
from jax_engine.serve.http import admin_routes
from tests import tiny
from tests.answers import dense_logits
from tests.compilation import no_compilation
from tests.oracle import cases
from tests.serve.admin.support import KEY, logprobs, refused, rpc_status, upload
from tests.serve.grpc.clients import Caller
from tests.serve.http.web import GENERATE, body_for, streamed_ids
from tests.serve.rig import PATIENCE, wait_until
from tests.weights.adapters.support import peft_logprobs

OLD = tiny.llama_tensors()
NEW = {name: tiny.random_tensor(f"new {name}", tensor.shape) for name, tensor in OLD.items()}
QUERIES = "model.layers.0.self_attn.q_proj.weight"


@pytest.fixture(scope="module")
def new_logprobs(tmp_path_factory):
    """From the dense model, which has no cache and is loaded afresh."""
    logits = dense_logits(tiny.write_model(tmp_path_factory.mktemp("new"), tensors=NEW), cases.TOKENS)
    return log_softmax(logits[:-1], axis=-1)[np.arange(len(logits) - 1), cases.TOKENS[1:]]


def halves(tensors):
    names = sorted(tensors, key=lambda name: "layers.1" in name)
    return [{name: tensors[name] for name in part} for part in (names[:-9], names[-9:])]


def cached_tokens(web):
    return web.ask(GENERATE, body_for(GENERATE))["usage"]["prompt_tokens_details"]["cached_tokens"]


def version(admin):
    return admin.get("/weight_info").json()["weight_version"]


def changes_asked_for(rig, monkeypatch):
    """Returns a list that gains each change that begins to wait for the running requests."""
    asked = []
    call_when_idle = rig.instance.engine.call_when_idle

    def watched(work):
        asked.append(call_when_idle(work))
        return asked[-1]

    monkeypatch.setattr(rig.instance.engine, "call_when_idle", watched)
    return asked


def test_uploads_serve_their_weights_drop_the_cache_and_compile_nothing(web, admin, new_logprobs):
    old = logprobs(web)
    assert [cached_tokens(web), cached_tokens(web)] == [0, 32]
    with no_compilation():
        assert upload(admin, b"".join(map(save, halves(NEW)))).json() == {"weight_version": "1"}
        assert cached_tokens(web) == 0
        np.testing.assert_allclose(logprobs(web), new_logprobs, atol=1e-4)
        upload(admin, save({name: OLD[name] for name in OLD if name != QUERIES})).raise_for_status()
        assert np.abs(logprobs(web) - old).max() > 0.01
        upload(admin, save({QUERIES: OLD[QUERIES].astype(np.float64)})).raise_for_status()
        np.testing.assert_array_equal(logprobs(web), old)
    assert version(admin) == "3"


def test_a_deep_sleep_refuses_requests_until_the_pool_and_all_the_weights_are_back(rig, web, admin):
    def state():
        response = web.send_json(GENERATE, body_for(GENERATE))
        serving, healthy, message = rig.health()
        assert (serving, healthy) == ({"liveness"}, False)
        assert refused(response, 503) == refused(web.get("/health"), 503) == f"the server is {message}"
        return message, admin.get("/is_sleeping").json()["is_sleeping"]

    first, second = halves(OLD)
    with no_compilation():
        admin.post("/sleep?level=2").raise_for_status()
        admin.post("/wake_up?tags=weights").raise_for_status()
        upload(admin, save(first)).raise_for_status()
        assert state() == ("asleep", True)
        admin.post("/wake_up").raise_for_status()
        assert state() == ("waiting for its weights", False)
        upload(admin, save(second)).raise_for_status()
        assert "readiness" in rig.health()[0]
        np.testing.assert_allclose(logprobs(web, "tuned"), peft_logprobs(), atol=2e-4)


def test_the_loop_runs_over_grpc_from_a_sharded_folder(rig, web, folder, new_logprobs):
    shards = dict(zip(("a.safetensors", "b.safetensors"), halves(NEW), strict=True))
    for file, tensors in shards.items():
        save_file(tensors, folder / file)
    weight_map = {name: file for file, tensors in shards.items() for name in tensors}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    admin = Caller(rig, KEY)
    assert rpc_status(admin.ask, "Sleep", mode="PAUSE_MODE_KEEP") == "INVALID_ARGUMENT"
    assert rpc_status(admin.ask, "UpdateWeights", update_info_json=b'{"names": []}') == "INVALID_ARGUMENT"
    admin.ask("Sleep")
    assert admin.ask("IsSleeping").sleeping
    assert rpc_status(Caller(rig, "ann").generate) == "UNAVAILABLE"
    admin.ask("UpdateWeights", update_info_json=b'{"path": "."}')
    admin.ask("WakeUp")
    assert admin.ask("GetWeightVersion").weight_version == "1"
    np.testing.assert_allclose(logprobs(web), new_logprobs, atol=1e-4)


@pytest.mark.parametrize("change", ["update", "wait", "abort"])
def test_a_running_request_ends_on_the_old_weights_unless_it_is_aborted(rig, web, admin, monkeypatch, change):
    old = web.ids()
    rig.hold_after(4)
    stream = web.start(GENERATE, body_for(GENERATE))
    wait_until(lambda: rig.held)
    asked = changes_asked_for(rig, monkeypatch)
    with ThreadPoolExecutor() as threads:
        if change == "update":
            reply = threads.submit(upload, admin, save(NEW))
        else:
            reply = threads.submit(admin.post, f"/sleep?mode={change}")
        wait_until(lambda: asked)
        if change == "update":
            later = web.start(GENERATE, body_for(GENERATE))
        else:
            refused(web.send_json(GENERATE, body_for(GENERATE)), 503)
        rig.release()
        reply.result(PATIENCE).raise_for_status()
    chunks = web.finish(stream)
    if change == "abort":
        assert chunks[-1]["choices"][0]["finish_reason"] == "abort"
    else:
        assert streamed_ids(chunks) == old
    if change == "update":
        assert streamed_ids(web.finish(later)) == web.ids() != old


def test_an_upload_whose_caller_leaves_is_applied_only_if_it_was_whole(rig, web, admin, monkeypatch, new_logprobs):
    data = save(NEW)
    rig.hold_after(0)
    stream = web.start(GENERATE, body_for(GENERATE))
    asked = changes_asked_for(rig, monkeypatch)
    admin.headers["content-type"] = "application/octet-stream"
    with admin.raw("/update_weights", data, length=2 * len(data)), admin.raw("/update_weights", data):
        wait_until(lambda: asked)
    version(admin)  # By its reply, the server has seen both callers leave.
    rig.release()
    web.finish(stream)
    np.testing.assert_allclose(logprobs(web), new_logprobs, atol=1e-4)
    assert version(admin) == "1"


def test_a_bad_call_is_refused_by_its_cause_and_changes_nothing(web, admin, monkeypatch):
    old = logprobs(web)
    for data, cause in [
        (save(NEW | {"model.layers.2.mlp.up_proj.weight": NEW[QUERIES]}), "no weight 'model.layers.2.mlp.up_proj"),
        (save(NEW | {QUERIES: NEW[QUERIES][1:]}), QUERIES),
        (save(NEW | {QUERIES: NEW[QUERIES] * np.nan}), f"{QUERIES!r} holds a value that is not finite"),
        (save(NEW | {QUERIES: NEW[QUERIES].astype(np.float64) * 1e300}), "not finite in float32"),
        (save(NEW | {QUERIES: NEW[QUERIES].astype(np.int32)}), QUERIES),
        (save(NEW) + save({QUERIES: NEW[QUERIES]}), QUERIES),
        (save(NEW)[:-1], "inside a safetensors file"),
        (b"a pickle, or any other file", "must be the bytes of a safetensors file"),
        (b"", "must be the bytes of a safetensors file"),
    ]:
        assert cause in refused(upload(admin, data))
    assert "no body" in refused(admin.post("/sleep", json={"level": 2}))
    mistakes = {"/sleep?level=3": "level", "/sleep?levle=2": "levle", "/sleep?mode=keep": "mode"}
    for path, cause in (mistakes | {"/wake_up?tags=all": "tag"}).items():
        assert cause in refused(admin.post(path))
    monkeypatch.setattr(admin_routes, "MAX_HEADER_BYTES", 0)
    refused(upload(admin, save(NEW) * 5), 413)
    assert version(admin) == "0"
    np.testing.assert_array_equal(logprobs(web), old)


@pytest.mark.parametrize("fault", ["no memory", "a full disk", "a file that changes"])
def test_an_update_that_fails_part_way_leaves_the_old_weights_serving(rig, web, admin, folder, monkeypatch, fault):
    saved = []
    usual = WeightBackup.save

    def save_and_fail(backup, path, placed):
        saved.append(path)
        usual(backup, path, placed)
        if len(saved) == len(rig.instance.runner.store._placed) - 1:
            if fault != "a file that changes":
                raise MemoryError if fault == "no memory" else OSError(errno.ENOSPC, "No space left on device")
            save_file(OLD, folder / "model.safetensors")

    old = logprobs(web)
    save_file(NEW, folder / "model.safetensors")
    with monkeypatch.context() as patch:
        patch.setattr(WeightBackup, "save", save_and_fail)
        response = admin.send_json("/update_weights", {"path": "."})
    expected = {"no memory": (500, "log"), "a full disk": (500, "TMPDIR"), "a file that changes": (400, "changed")}
    status, cause = expected[fault]
    assert cause in refused(response, status)
    assert version(admin) == "0"
    np.testing.assert_array_equal(logprobs(web), old)
