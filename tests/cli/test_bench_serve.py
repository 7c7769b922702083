import asyncio
import json
import threading

import numpy as np
import pytest
from scipy import stats

from jax_engine.cli import bench_serve, workload
from jax_engine.cli.bench_serve import Outcome, figures
from jax_engine.cli.client import Client
from jax_engine.cli.main import parse
from tests.cli.scripted import DONE, answer, delta, event, refusal, usage
from tests.serve.rig import PATIENCE


@pytest.fixture
def bench(command, server):
    return lambda *words: command("bench", "serve", "--port", server.server_port, *words)


def test_figures_equal_those_worked_out_by_hand():
    outcomes = [
        Outcome(10, 14, [11, 12, 14], input_tokens=5, output_tokens=4),
        Outcome(11, 18, [14, 18], input_tokens=7, output_tokens=2),
        Outcome(12, 20, [13], failure="died"),
    ]
    totals = {"completed": 2, "failed": 1, "duration": 10, "total_input_tokens": 12, "total_output_tokens": 6}
    totals |= {"request_throughput": 0.2, "output_throughput": 0.6, "total_token_throughput": 1.8}
    seconds = {"ttft": (2, 2, 2.5), "itl": (7 / 3, 2, 3), "tpot": (2.5, 2.5, 3.25), "e2el": (5.5, 5.5, 6.25)}
    for name, values in seconds.items():
        totals |= {
            f"{kind}_{name}_ms": 1000 * value for kind, value in zip(("mean", "median", "p75"), values, strict=True)
        }
    result = figures(outcomes, [75])
    assert result.pop("failures") == {"died": 1}
    assert result == pytest.approx(totals)


def test_only_events_with_tokens_are_timed(bench, server, monkeypatch):
    timed = []
    monkeypatch.setattr(
        bench_serve, "figures", lambda outcomes, *rest: timed.extend(outcomes) or figures(outcomes, *rest)
    )
    server.play(answer("a", "", "b"))
    bench("--num-prompts", 1, "--backend", "openai-chat", "--api-key", "secret", "--model", "named")
    assert len(timed[0].arrivals) == 3
    assert (server.heads, server.bodies[0]["model"]) == ({("/v1/chat/completions", "Bearer secret")}, "named")


def test_arrivals_are_a_poisson_process_at_the_asked_rate():
    words = "bench serve --num-prompts 2000 --input-len 1 --seed 1 --request-rate 40"
    gaps = np.diff(workload.make(parse(words.split())).seconds_due)
    assert stats.kstest(gaps, stats.expon(scale=1 / 40).cdf).pvalue > 0.01


def test_each_request_waits_until_it_is_due(bench, server, monkeypatch):
    waits = []
    sleep = asyncio.sleep
    monkeypatch.setattr(asyncio, "sleep", lambda seconds: waits.append(seconds) or sleep(0))
    words = ["--num-prompts", "4", "--seed", "1", "--request-rate", "1e-9"]
    bench(*words)
    assert waits[:4] == pytest.approx(workload.make(parse(["bench", "serve", *words])).seconds_due, abs=PATIENCE)


@pytest.mark.parametrize(("flags", "count", "most"), [(["--max-concurrency", 3], 9, 3), ([], 110, 110)])
def test_concurrency_reaches_its_limit_and_no_more(flags, count, most, bench, server, monkeypatch):
    together = threading.Barrier(most, timeout=PATIENCE)
    opened = set()
    peaks = []
    stream = Client.stream

    async def counted(self, route, body):
        opened.add(body["prompt"])
        peaks.append(len(opened))
        async for received in stream(self, route, body):
            yield received
        opened.remove(body["prompt"])

    monkeypatch.setattr(Client, "stream", counted)
    server.script = lambda _: (together.wait(), answer("a"))[1]
    _, out, _ = bench("--num-prompts", count, "--input-len", 20, "--json", *flags)
    assert (json.loads(out)["completed"], max(peaks)) == (count, most)


def test_failures_are_counted_by_cause_and_add_no_tokens(bench, server):
    full = refusal(429, "full")
    died = (200, [delta("a"), usage(7, 1), event(error={"message": "died"}), DONE])
    server.play(answer("a", "b"), full, died, full, (200, [delta("a")]), (200, [delta("a"), DONE]))
    status, out, _ = bench("--num-prompts", 6, "--max-concurrency", 1)
    lines = out.splitlines()
    assert status == 0
    assert lines[0].startswith("1 requests completed and 5 failed") and "7 input and 2 output tokens" in lines[0]
    assert lines[3].split() == ["milliseconds", "mean", "median", "p90", "p99"]
    assert lines[-4:-2] == ["2 failed: HTTP 429: full", "1 failed: the answer failed: died"]
    assert "ended before" in lines[-2] and "did not count" in lines[-1]


def test_run_with_no_success_fails_and_its_json_is_strict(bench, server):
    server.script = lambda _: refusal(401, "no key")
    status, out, err = bench("--num-prompts", 2, "--json")
    assert (status, json.loads(out)["median_ttft_ms"]) == (1, None)
    assert err == "jax-engine: error: every request failed: HTTP 401: no key\n"


def test_file_prompts_are_repeated_and_a_bad_line_is_named(bench, server, tmp_path):
    (file := tmp_path / "prompts.jsonl").write_text('{"prompt": "one"}\n\n{"prompt": "two"}\n')
    bench("--dataset-path", file, "--num-prompts", 3, "--max-concurrency", 1, "--output-len", 5)
    options = {"model": "first", "max_tokens": 5, "stream": True, "stream_options": {"include_usage": True}}
    assert server.bodies == [options | {"prompt": prompt} for prompt in ("one", "two", "one")]
    file.write_text('{"prompt": "one"}\n{"text": "two"}\n')
    assert "line 2 of" in bench("--dataset-path", file)[2]
