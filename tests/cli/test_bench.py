import json
import random

from jax_engine.cli import bench

WORK = ("--input-len", 8, 20, "--batch-size", 1, 3, "--output-len", 4, "--repeats", 1, "--max-num-batched-tokens", 32)


def script_the_clock(monkeypatch, seconds):
    """Each run takes the next of these times, and has its first token after half of it."""
    times = iter(seconds)
    monkeypatch.setattr(bench, "_run_once", lambda *_: (taken := next(times), taken / 2))


def test_table_has_a_row_for_each_length_and_batch(command, tiny_folder, caplog):
    status, out, _ = command("bench", tiny_folder, *WORK, "--kv-cache-tokens", 48)
    heading, *rows = out.splitlines()
    assert status == 0
    assert heading == "batch  input  output  prefill tokens/s  decode tokens/s  first token ms"
    assert [row.split()[:3] for row in rows] == [[batch, length, "4"] for length in ("8", "20") for batch in "13"]
    assert {len(row) for row in rows} == {len(heading)}
    assert "cannot hold 3 requests of 25 tokens" in caplog.text


def test_json_holds_the_medians_of_the_runs_after_the_first(command, tiny_folder, monkeypatch, caplog):
    script_the_clock(monkeypatch, [100, 1, 2, 9, 100, 3, 6, 50])
    status, out, _ = command("bench", tiny_folder, "--batch-size", 3, "--input-len", 10, "--output-len", 8, "--json")
    assert (status, caplog.text) == (0, "")
    assert json.loads(out) == {
        "batch_size": 3,
        "input_len": 10,
        "output_len": 8,
        "prefill_tokens_per_s": 3 * 10 / 2,
        "decode_tokens_per_s": 3 * 8 / (6 - 2),
        "first_token_ms": 1000,
    }


def test_decode_that_is_lost_in_the_noise_has_no_rate(tiny_llm, monkeypatch):
    script_the_clock(monkeypatch, [2, 2, 1, 1])
    assert bench.measure(tiny_llm, random.Random(0), 1, 8, 1, 1).decode_tokens_per_s is None
