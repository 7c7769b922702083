"""The row that each kind of input line gets."""

import json
import os
import runpy
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
from anthropic.types import Message
from openai.types import Completion
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

from jax_engine import SamplingParams
from tests.serve.http import scripted
from tests.serve.http.web import CHAT, COMPLETIONS, MESSAGES, Web
from tests.serve.rig import PATIENCE, ROOT, SEEDED, solo

GOOD = {"prompt": "Hello", **SEEDED}


def openai_line(url, body, id="a", **more):
    return {"custom_id": id, "method": "POST", "url": url, "body": body, **more}


def texts(rows):
    return [choice["text"] for row in rows for choice in row["response"]["body"]["choices"]]


def test_a_line_gets_what_the_server_answers(batch, rig):
    requests = [
        (CHAT, {"messages": MESSAGES, "logprobs": True, "top_logprobs": 2, "n": 2, **SEEDED}),
        (COMPLETIONS, {"prompt": ["One", "Two"], "n": 2, "echo": True, "logprobs": 1, **SEEDED}),
        (COMPLETIONS, {"prompt": [5, 6], "temperature": 0}),
    ]
    rows = batch.answer(openai_line(url, body, id=f"id {at}") for at, (url, body) in enumerate(requests))
    assert [(row["custom_id"], row["error"]) for row in rows] == [("id 0", None), ("id 1", None), ("id 2", None)]
    with Web(rig.url) as web:
        for (url, body), row in zip(requests, rows, strict=True):
            in_batch = row["response"]["body"]
            from_server = web.ask(url, body)
            assert (row["response"]["status_code"], in_batch["choices"]) == (200, from_server["choices"])
            assert in_batch["usage"].items() < from_server["usage"].items()
    ChatCompletion.model_validate(rows[0]["response"]["body"])
    Completion.model_validate(rows[2]["response"]["body"])


def test_flags_fill_in_what_a_line_leaves_out(batch, tiny_llm):
    lines = [
        {"prompt": "Hi", "label": "ignored", "max_tokens": None},
        {"prompt": "Hi", "messages": None, "max_tokens": 3},
        openai_line(COMPLETIONS, {"prompt": "Hi", "temperature": 1, "seed": 5}),
        {"messages": MESSAGES},
    ]
    *rows, chat = batch.answer(lines, "--temperature", 0, "--max-tokens", 7)
    each = [{"temperature": 0, "max_tokens": 7}, {"temperature": 0, "max_tokens": 3}, {"max_tokens": 7}]
    assert texts(rows) == [solo(tiny_llm, "Hi", ignore_eos=False, **params).outputs[0].text for params in each]
    (expected,) = tiny_llm.chat(MESSAGES, SamplingParams(**each[0]), use_tqdm=False)
    assert chat["response"]["body"]["choices"][0]["message"]["content"] == expected.outputs[0].text


def test_a_simple_prompt_is_not_held_to_openais_sixteen_tokens(batch, tiny_llm):
    body = {"prompt": [5] * (tiny_llm.config.max_model_len - 20), "ignore_eos": True}
    rows = batch.answer([body, openai_line(COMPLETIONS, body)])
    assert [row["response"]["body"]["usage"]["completion_tokens"] for row in rows] == [20, 16]


def test_the_models_own_length_comes_before_that_of_a_simple_prompt(batch, loaded, monkeypatch):
    monkeypatch.setattr(loaded, "sampling_defaults", {"max_tokens": 3})
    body = {"prompt": "Hi", "ignore_eos": True}
    rows = batch.answer([body, body | {"max_tokens": 5}]) + batch.answer([body], "--max-tokens", 4)
    assert [row["response"]["body"]["usage"]["completion_tokens"] for row in rows] == [3, 5, 4]


@pytest.mark.parametrize(
    ("method", "faulty"),
    [
        ("raw_requests", lambda _: int("ours")),
        ("response", lambda *_: int("ours")),
        ("choice", lambda *_: {"logprobs": map(int, ["ours"])}),
    ],
)
def test_a_bug_fails_its_line_with_a_500_and_is_logged(batch, monkeypatch, caplog, method, faulty):
    monkeypatch.setattr(f"jax_engine.serve.protocols.openai.completions.CompletionHandler.{method}", faulty)
    rows = batch.answer([GOOD, {"messages": MESSAGES, "max_tokens": 1}])
    assert [row["response"]["status_code"] for row in rows] == [500, 200]
    assert "'ours'" in caplog.text and "ours" not in batch.output.read_text()


def test_an_id_that_was_written_as_a_float_is_an_integer(batch):
    (row,) = batch.answer([GOOD | {"custom_id": 7.0}])
    assert (repr(row["custom_id"]), row["error"]) == ("7", None)


def test_a_wrong_flag_stops_the_job_and_fails_no_line(batch):
    batch.write([GOOD])
    status, said = batch.run("--temperature", 9)
    assert (status, batch.rows()) == (1, [])
    assert "temperature must be" in said


BAD = [
    (b'{"prompt": ', None, "not valid JSON"),
    (b'{"prompt": "caf\xe9"}', None, "utf-8"),
    (b'{"prompt": "\\ud800"}', "prompt", "prompt"),
    (b"[1]", None, "JSON object"),
    (b'{"prompt": "In an array"},', None, "must be JSONL"),
    (b"[" * 5000, None, "nesting"),
    (b'{"prompt": "' + b"x" * 20_000 + b'"}', None, "at most 9000 bytes"),
    (b" " * 9001 + b'{"prompt": "x"}', None, "at most 9000 bytes"),
    ({"text": "Hi"}, "prompt", "needs a prompt"),
    ({"prompt": "Hi", "messages": MESSAGES}, "prompt", "not both"),
    ({"prompt": ""}, "prompt", "empty"),
    ({"prompt": "x" * 600, "context": 1}, "prompt", "maximum context length"),
    ({"prompt": "Hi", "custom_id": [1]}, "custom_id", "custom_id"),
    ({"prompt": "Hi", "temperature": float("nan")}, "temperature", "temperature"),
    ({"prompt": "Hi", "max_tokens": "many"}, "max_tokens", "max_tokens"),
    (openai_line("/v1/moderations", {"input": "Hi"}), "url", "/v1/moderations"),
    (openai_line("/v1/embeddings", {"input": "Hi"}), "model", "embeddings"),
    (openai_line([COMPLETIONS], GOOD), "url", "url"),
    (openai_line(COMPLETIONS, GOOD, method="GET"), "method", "method"),
    (openai_line(COMPLETIONS, "Hi"), "body", "body"),
    (openai_line(COMPLETIONS, GOOD | {"stream": True}), "stream", "stream"),
    (openai_line(COMPLETIONS, GOOD | {"model": "gpt-4o"}), "model", "gpt-4o"),
]


def test_a_bad_line_gets_an_error_row_with_its_number_and_the_rest_complete(batch, tiny_llm, monkeypatch):
    monkeypatch.setattr("jax_engine.serve.batch.lines.MAX_REQUEST_BYTES", 9000)
    batch.write(each for line, *_ in BAD for each in (b"", line, GOOD))
    status, said = batch.run()
    rows = batch.rows()
    assert texts(rows[1::2]) == [solo(tiny_llm, "Hello").outputs[0].text] * len(BAD)
    for at, (row, (line, field, named)) in enumerate(zip(rows[::2], BAD, strict=True)):
        assert (row["line"], row["error"]["param"]) == (3 * at + 2, field)
        assert row["error"]["message"].startswith(f"line {3 * at + 2}: ") and named in row["error"]["message"]
        assert row["response"]["status_code"] == (404 if named == "gpt-4o" else 400)
        assert row["custom_id"] == ("a" if isinstance(line, dict) and "url" in line else None)
    assert status == 0
    assert f"{len(BAD)} answered, {len(BAD)} failed" in said and "first failure: line 2: " in said
    assert f"{5 * len(BAD)} prompt tokens and {12 * len(BAD)} new tokens" in said


def test_the_job_fails_if_every_line_does_or_there_is_none(batch):
    batch.write([GOOD | {"model": "gpt-4o"}])
    assert batch.run()[0] == batch.run()[0] == 1
    assert batch.answer([GOOD | {"model": "gpt-4o"}], "--served-model-name", "gpt-4o")[0]["error"] is None
    batch.write([b" "])
    assert batch.run() == (1, f"jax-engine: error: {batch.input} has no lines\n")


def test_a_line_whose_numbers_are_not_finite_fails_alone(batch):
    def spoil_once(result):
        batch.after_step = lambda result: result
        return replace(result, finite=np.arange(len(result.finite)) > 0)

    batch.after_step = spoil_once
    assert [row["response"]["status_code"] for row in batch.answer([GOOD] * 3)] == [500, 200, 200]


@pytest.mark.parametrize(("start", "end"), [(b"\xef\xbb\xbf", b"\n"), (b"", b"\r\n"), (b"", b"\r"), (b"\n", b"\n \n")])
def test_how_the_file_was_saved_changes_nothing_but_line_numbers(batch, start, end):
    prompts = ["One\u2028two", "Caf\u00e9\u0085\u2029", "Three"]
    plain = batch.answer([{"prompt": prompt, "echo": True, "max_tokens": 16} for prompt in prompts], "--seed", 1)
    assert all(map(str.startswith, texts(plain), prompts))
    batch.input.write_bytes(start + end.join(batch.input.read_bytes().splitlines()))
    batch.output.unlink()
    batch.run("--seed", 1)
    assert [row | {"line": 0} for row in batch.rows()] == [row | {"line": 0} for row in plain]


def test_equal_lines_are_each_answered_with_samples_of_their_own(batch):
    lines = [{"custom_id": "same", "prompt": ["Hi", "Hi"], "ignore_eos": True, "max_tokens": 16}] * 2
    rows = batch.answer(lines, "--seed", 1)
    assert [row["custom_id"] for row in rows] == ["same", "same"] and rows[0]["id"] != rows[1]["id"]
    others = [batch.answer(lines, "--seed", 2), batch.answer(lines), batch.answer(lines)]
    assert len({text for each in (rows, *others) for text in texts(each)}) == 16


def test_the_ids_of_tool_calls_differ_from_each_other_but_not_between_runs(batch):
    tools = [{"type": "function", "function": {"name": "now"}}]
    line = {"messages": MESSAGES, "tools": tools, "tool_choice": "required", "parallel_tool_calls": False, "n": 2}
    rows = batch.answer([line, line], "--seed", 1)
    messages = [choice["message"] for row in rows for choice in row["response"]["body"]["choices"]]
    assert len({message["tool_calls"][0]["id"] for message in messages}) == 4
    assert batch.answer([line, line], "--seed", 1) == rows


def test_few_lines_are_with_the_engine_at_once(batch):
    live = []
    batch.after_step = lambda result: live.append(len(batch.loop.groups)) or result
    assert len(batch.answer([GOOD | {"max_tokens": 4}] * 100)) == 100
    assert 4 < max(live) <= 16


def test_line_whose_answers_outgrow_the_limit_is_refused_alone(batch, monkeypatch):
    monkeypatch.setattr("jax_engine.serve.cost.MAX_CALL_BYTES", 30_000)
    monkeypatch.setattr("jax_engine.serve.cost._OPEN_ENDED_TOKENS", 1)
    endless = {"messages": [{"role": "user", "content": "a"}], "ignore_eos": True, "logprobs": True, "top_logprobs": 20}
    first, second = batch.answer([endless, GOOD])
    assert (first["error"]["param"], second["error"]) == ("max_tokens", None)


def test_few_rows_wait_for_a_slow_line(batch, monkeypatch):
    def note_how_far_it_has_read(result):
        if 0 in (jobs := batch.loop.groups):
            newest.append(max(jobs))
        return result

    monkeypatch.setattr("jax_engine.serve.batch.output.MAX_WAITING_BYTES", 2000)
    newest = []
    batch.after_step = note_how_far_it_has_read
    rows = batch.answer([GOOD | {"max_tokens": 100}] + [GOOD | {"max_tokens": 1}] * 60)
    assert [row["line"] for row in rows] == list(range(1, 62))
    assert max(newest) < 30


def test_pipes_give_what_files_give(batch):
    batch.answer([GOOD, b"bad", GOOD])
    input_bytes = batch.input.read_bytes()
    expected = batch.output.read_bytes()
    for path in batch.input, batch.output:
        path.unlink()
        os.mkfifo(path)
    with ThreadPoolExecutor() as threads:
        threads.submit(batch.input.write_bytes, input_bytes)
        received = threads.submit(batch.output.read_bytes)
        assert batch.run()[0] == 0
        assert received.result(PATIENCE) == expected


def test_example_script_prints_the_python_apis_answers(tiny_llm, tmp_path, monkeypatch, capsys):
    (tmp_path / "questions").write_text("Hello\n\nWhy?\n")
    monkeypatch.setattr("sys.argv", ["batch.py", "tiny", str(tmp_path / "questions")])
    monkeypatch.setattr("jax_engine.LLM", lambda _: nullcontext(tiny_llm))
    runpy.run_path(str(ROOT / "examples/batch.py"))
    first, second = map(json.loads, capsys.readouterr().out.splitlines())
    (expected,) = tiny_llm.chat(MESSAGES, SamplingParams(temperature=0, max_tokens=64), use_tqdm=False)
    assert (first["answer"], second["question"]) == (expected.outputs[0].text, "Why?")


def test_responses_and_messages_get_the_servers_answers_in_rows_that_never_vary(batch, rig):
    fields = {"seed": 5, "max_tokens": 6, "ignore_eos": True}
    task = "A task that fills several pages. " * 2
    plain = [(path, scripted.hello(path, task, **fields)) for path in (scripted.RESPONSES, scripted.MESSAGES)]
    lines = [openai_line(path, body) for path, body in plain * 12]  # The later ones find the prompt in the cache.
    lines += [openai_line(scripted.MESSAGES, {"messages": MESSAGES})]
    rows = batch.answer(lines, "--seed", 1)
    *answered, refused = (row["response"]["body"] for row in rows)
    with Web(rig.url) as web:
        response, message = (web.ask(path, body) for path, body in plain)
    assert [body["usage"] for body in answered] == [response["usage"], message["usage"]] * 12
    assert Response.model_validate(answered[0]).output_text == Response.model_validate(response).output_text
    assert Message.model_validate(answered[1]).content == Message.model_validate(message).content
    assert (refused["type"], rows[-1]["error"]["param"], answered[0]["created_at"]) == ("error", "max_tokens", 0)
    assert [row["error"] for row in rows[:-1]] == [None] * 24
    assert batch.answer(lines, "--seed", 1) == rows


def test_a_rows_ids_are_no_salt_on_a_server_since_any_other_row_gives_them_away(batch, rig):
    question = {"role": "user", "content": "A task that fills several pages. " * 2}
    (row,) = batch.answer([openai_line(scripted.RESPONSES, {"input": [question], "max_tokens": 6, "seed": 5})])
    (answer,) = row["response"]["body"]["output"]
    body = {"input": [question, answer, {"role": "user", "content": "More"}], "max_output_tokens": 1}
    with Web(rig.url) as web:
        usages = [web.ask(scripted.RESPONSES, body)["usage"] for _ in range(2)]
    assert [usage["input_tokens_details"]["cached_tokens"] for usage in usages] == [0, 0]


def test_the_summary_counts_the_tokens_of_every_protocol(batch):
    paths = (scripted.RESPONSES, scripted.MESSAGES)
    batch.write(openai_line(path, scripted.hello(path, max_tokens=6, ignore_eos=True)) for path in paths)
    assert "and 12 new tokens" in batch.run()[1]
