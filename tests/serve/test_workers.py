"""Host work is shared among tenants, and an abort waits for none of it."""

import asyncio
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from jax_engine.core.pacing import pause
from jax_engine.serve import workers
from jax_engine.serve.http import reading
from jax_engine.serve.protocols.openai.completions import CompletionHandler
from tests.serve.http.web import COMPLETIONS, GENERATE, Web, body_for
from tests.serve.rig import PATIENCE, wait_until


@pytest.mark.parametrize(
    ("others", "engine_is_busy", "share"),
    [([], False, 1), ([], True, 1 / 2), (["bob", "bob"], True, 1 / 3), (["ann", "bob"], False, 1 / 4)],
)
def test_long_work_sleeps_until_it_has_had_only_its_share(monkeypatch, others, engine_is_busy, share):
    clock = threading.local()
    sleeps = []
    done = threading.Event()

    def now():
        return getattr(clock, "seconds", 0)

    def work():
        for clock.seconds in range(1, 11):
            pause()

    async def run():
        pool = workers.WorkerThreads(lambda: engine_is_busy)
        beside = [asyncio.create_task(pool.run(tenant, "large", done.wait)) for tenant in others]
        await asyncio.sleep(0)
        await pool.run("ann", "large", work)
        done.set()
        await asyncio.gather(*beside)

    event = SimpleNamespace(wait=sleeps.append, is_set=lambda: False, set=lambda: None)
    monkeypatch.setattr(workers, "time", SimpleNamespace(monotonic=now, thread_time=now))
    monkeypatch.setattr(workers, "threading", SimpleNamespace(Event=lambda: event))
    asyncio.run(run())
    assert 10 / (10 + sum(sleeps)) == pytest.approx(share)


def test_work_for_a_caller_who_has_left_stops_at_its_next_pause(rig, monkeypatch):
    began = threading.Event()
    ended = threading.Event()

    def endless(_):
        began.set()
        try:
            for _ in range(1000 * PATIENCE):
                pause()
                ended.wait(0.001)
        except asyncio.CancelledError:
            ended.set()
            raise

    monkeypatch.setattr(CompletionHandler, "raw_requests", endless)
    with Web(rig.url) as web, web.raw(COMPLETIONS, json.dumps(body_for(COMPLETIONS)).encode()):
        assert began.wait(PATIENCE)
    assert ended.wait(PATIENCE)
    rig.wait_until_empty()


@pytest.mark.parametrize("padding", [0, 100_000], ids=["small", "large"])
def test_tenants_stuck_work_holds_up_neither_its_abort_nor_another_tenant(make_rig, monkeypatch, padding):
    rig = make_rig(api_key=("ann", "bob"))
    may_go = threading.Event()
    raw_requests = CompletionHandler.raw_requests
    monkeypatch.setattr(CompletionHandler, "raw_requests", lambda self: may_go.wait(PATIENCE) and raw_requests(self))
    stuck = json.dumps(body_for(COMPLETIONS, top={"padding": " " * padding})).encode()
    with Web(rig.url, "ann") as ann, Web(rig.url, "bob") as bob, ExitStack() as stack:
        stack.callback(may_go.set)
        rig.hold_after(0)
        doomed = ann.start(GENERATE, body_for(GENERATE, top={"request_id": "doomed"}))
        for _ in range(8):
            stack.enter_context(ann.raw(COMPLETIONS, stuck))
        wait_until(lambda: rig.server.service._queued.total == 9)
        ann.timeout = bob.timeout = PATIENCE / 3
        ann.ask("/inference/v1/abort_requests", {"request_ids": ["doomed"]})
        rig.release()
        assert ann.finish(doomed)[-1]["choices"][0]["finish_reason"] == "abort"
        assert bob.ids() == (ann.ids() if padding else bob.ids())


def test_abort_reaches_a_request_that_still_waits_to_be_parsed_and_no_later_one(rig, monkeypatch):
    may_go = threading.Event()
    entered = threading.Event()
    parse = reading.parse_and_measure
    body = body_for(GENERATE, top={"request_id": "it"})

    def slow(raw):
        if b"token_ids" in raw:
            entered.set()
            may_go.wait(PATIENCE)
        return parse(raw)

    monkeypatch.setattr(reading, "parse_and_measure", slow)
    with Web(rig.url) as web, ThreadPoolExecutor() as pool:
        rig.hold_after(3)
        doomed = pool.submit(web.ask, GENERATE, body)
        assert entered.wait(PATIENCE)
        web.ask("/inference/v1/abort_requests", {"request_ids": ["it"]})
        may_go.set()
        assert doomed.result()["choices"][0]["finish_reason"] == "abort"
        rig.release()
        assert web.ask(GENERATE, body)["choices"][0]["finish_reason"] == "length"
