"""What one call may hold or cost, with no transport."""

import asyncio

from jax_engine import SamplingParams
from jax_engine.serve.preprocessor import RawRequest
from jax_engine.text import constraints
from tests.serve.rig import PATIENCE, PROMPT


def test_a_call_that_is_never_read_keeps_one_place_once_its_choices_have_ended(rig, server_loop):
    service = rig.server.service

    ticket = service.ticket("")

    async def stall():
        async with service.call(
            ticket, "", lambda: [RawRequest(prompt=PROMPT, params=SamplingParams(n=9, max_tokens=2))]
        ):
            assert service._queued.total == 9
            while service.metrics._timelines:
                await asyncio.sleep(0.002)
            assert service._queued.total == 1

    with ticket:
        asyncio.run_coroutine_threadsafe(stall(), server_loop).result(PATIENCE)
    rig.wait_until_empty()


def test_unsalted_prompts_share_a_compiled_constraint_only_within_one_call(rig, monkeypatch):
    made = []
    compile = constraints.BadWords
    monkeypatch.setattr(constraints, "BadWords", lambda *arguments: made.append(1) or compile(*arguments))
    raw_requests = [RawRequest(prompt=PROMPT, params=SamplingParams(bad_words=["no"]))] * 5
    kept = [rig.server.service.preprocessor.requests("", raw_requests) for _ in range(2)]
    assert (len(made), list(map(len, kept))) == (2, [5, 5])
