"""Loading, draining and dying, seen from a client."""

import pytest
from grpc import StatusCode

from jax_engine.core.engine import EngineStoppedError
from jax_engine.serve.generated import vllm_engine_pb2 as pb
from tests.serve.rig import HEALTH_NAMES, PATIENCE, answer, completes, refusal, solo, wait_until


def test_server_is_alive_but_not_serving_while_it_loads(make_rig, tiny_llm):
    rig = make_rig(load_at_once=False)
    assert rig.health() == ({"liveness"}, False, "starting")
    assert refusal(rig.generate()) == (StatusCode.UNAVAILABLE, "the server is starting")
    assert rig.stub.GetModelInfo.future(pb.GetModelInfoRequest()).code() == StatusCode.UNAVAILABLE
    rig.abort("unknown")
    rig.finish_loading()
    assert rig.health() == (set(HEALTH_NAMES), True, "ready")
    assert answer(rig.generate()) == solo(tiny_llm).outputs[0].token_ids


def test_stopping_does_not_wait_for_the_model_to_load(make_rig):
    rig = make_rig(load_at_once=False)
    rig.stop()
    rig.ended.result(PATIENCE / 2)
    assert rig.server.service.state == "starting"


def test_drain_refuses_new_requests_and_finishes_running_ones(rig, tiny_llm):
    rig.hold_after(2)
    running = rig.generate()
    rig.wait_for_calls(1)
    rig.stop()
    wait_until(lambda: rig.server.service.state == "stopping")
    assert rig.health() == ({"liveness"}, False, "stopping")
    late = rig.generate()
    wait_until(lambda: late.done() or len(rig.server.service._receivers) > 1)
    rig.release()
    assert refusal(late) == (StatusCode.UNAVAILABLE, "the server is stopping")
    assert answer(running) == solo(tiny_llm).outputs[0].token_ids
    rig.ended.result(PATIENCE)


def test_drain_aborts_what_is_left_at_its_deadline(make_rig):
    rig = make_rig(shutdown_timeout=0)
    rig.hold_after(2)
    streams = [rig.generate(n=3, stream=stream) for stream in (True, True, False)]
    rig.wait_for_calls(3)
    rig.stop()
    wait_until(lambda: rig.server.service.state == "stopping")
    rig.wait_for_calls(3)
    rig.release()
    assert [[final.finish_reason for final in completes(stream)] for stream in streams] == [["abort"] * 3] * 3
    rig.ended.result(PATIENCE)


def test_step_that_raises_ends_every_request_and_fails_health(rig, monkeypatch):
    def lose_the_device(plan, result):
        raise RuntimeError("the device is gone")

    reports = []
    close = rig.instance.engine.close
    monkeypatch.setattr(rig.instance.engine, "close", lambda: reports.append(rig.health()) or close())
    rig.hold_after(0)
    streams = [rig.generate() for _ in range(6)]
    rig.wait_for_calls(6)
    rig.after_step = lose_the_device
    rig.release()
    assert [refusal(stream)[0] for stream in streams] == [StatusCode.UNAVAILABLE] * 6
    with pytest.raises(EngineStoppedError, match="the device is gone"):
        rig.ended.result(PATIENCE)
    monkeypatch.undo()
    assert reports == [(set(), False, "broken")]


def test_an_engine_that_fails_with_no_request_alive_stops_the_server(rig):
    rig.instance.engine._send(lambda: 1 / 0)
    with pytest.raises(EngineStoppedError, match="ZeroDivisionError"):
        rig.ended.result(PATIENCE)
