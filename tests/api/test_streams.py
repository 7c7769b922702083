"""Streams, async calls, and how results print."""

import asyncio
import threading

import pytest

from tests.answers import all_pages_are_back, before_steps, seeded

PATIENCE = 20  # seconds before a hang is reported as one


async def gathered(stream):
    return [delta async for delta in stream]


async def gathered_blocking(stream):
    """As a notebook's cell does it, with a loop running."""
    return list(stream)


@pytest.mark.parametrize("gather", [gathered, gathered_blocking])
def test_a_streams_deltas_add_up_to_the_whole_answer(tiny_llm, gather):
    params = seeded(n=2, logprobs=2)
    deltas = asyncio.run(gather(tiny_llm.stream("hello", params)))
    for whole in tiny_llm.generate("hello", params, use_tqdm=False)[0].outputs:
        of_choice = [delta for delta in deltas if delta.index == whole.index]
        assert "".join(delta.text for delta in of_choice) == whole.text
        assert [delta.token_ids for delta in of_choice] == [[token] for token in whole.token_ids]
        assert [delta.logprobs[0] for delta in of_choice] == whole.logprobs
        assert [delta.finish_reason for delta in of_choice] == [None] * 11 + ["length"]


def test_async_calls_run_together_and_answer_as_generate_does(tiny_llm):
    async def both():
        return await asyncio.gather(tiny_llm.agenerate(["a", "b"], seeded()), tiny_llm.agenerate("c", seeded()))

    results = [result.outputs for call in asyncio.run(both()) for result in call]
    assert results == [result.outputs for result in tiny_llm.generate(["a", "b", "c"], seeded(), use_tqdm=False)]


async def close(llm, params, stalled):
    stream = llm.stream("hello", params)
    await stalled()
    stream.close()
    assert list(stream) == []
    return stream


async def drop(llm, params, stalled):
    async for _ in llm.stream("hello", params):
        await stalled()
        break


async def cancel(task, stalled):
    await stalled()
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task


async def cancel_a_read(llm, params, stalled):
    stream = llm.stream("hello", params)
    await cancel(asyncio.create_task(gathered(stream)), stalled)
    return stream


async def cancel_agenerate(llm, params, stalled):
    await cancel(asyncio.create_task(llm.agenerate(["hello", "there"], params)), stalled)


@pytest.mark.parametrize("leave", [close, drop, cancel_a_read, cancel_agenerate])
def test_a_caller_who_leaves_aborts_the_request(tiny_llm, monkeypatch, leave):
    reached = threading.Event()
    left = threading.Event()
    plans = before_steps(monkeypatch, tiny_llm, lambda step: step == 4 and (reached.set(), left.wait(PATIENCE)))
    kept = asyncio.run(leave(tiny_llm, seeded(max_tokens=400), lambda: asyncio.to_thread(reached.wait, PATIENCE)))
    left.set()
    tiny_llm._instance.engine.call_when_idle(lambda: kept).result(PATIENCE)
    assert len(plans) == 4 and all_pages_are_back(tiny_llm)


def test_a_stream_refuses_at_once_what_it_cannot_give(tiny_llm):
    with pytest.raises(ValueError, match="empty"):
        tiny_llm.stream("")
    with pytest.raises(ValueError, match="prompt_logprobs"):
        tiny_llm.stream("a", seeded(prompt_logprobs=0))


def test_results_print_briefly_and_as_plain_text(tiny_llm):
    prompt = "<b>x</b>\n\x1b[2J"
    (result,) = tiny_llm.generate(prompt, seeded(n=2, logprobs=20, prompt_logprobs=20), use_tqdm=False)
    lines = repr(result).split("\n")
    assert len(lines) == 4 and repr(prompt) in lines[0] and max(map(len, lines)) < 300
    assert all(repr(choice.text) in line for choice, line in zip(result.outputs, lines[1:3], strict=True))
    assert "kernel_backend='cpu'): ready, weight version 0" in repr(tiny_llm)
