"""A job that was stopped is finished, and a file that is not the job's is left alone."""

import json
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from datetime import date
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests import tiny
from tests.serve.rig import MAIN, PATIENCE, ROOT, environment, wait_until

KILLS = int(os.environ.get("BATCH_KILLS", 2))
SEED = ("--seed", "7")
FORMAT_1 = Path(__file__).parent / "format1"


def mixed_lines(count):
    """Their lengths differ, so they end out of order, and they share a prefix, so the cache's hits differ."""
    chance = random.Random(0)
    for at in range(count):
        text = f"The same beginning for all of them, then {at}"
        body = {"messages": [{"role": "user", "content": text}]} if at % 2 else {"prompt": text, "logprobs": 0}
        yield b"{not JSON" if at % 17 == 3 else {"custom_id": at, "max_tokens": chance.randint(1, 24), **body}


@pytest.fixture
def finished(batch):
    batch.answer(mixed_lines(6), *SEED)
    return batch.output.read_bytes()


def test_a_real_process_killed_at_random_points_leaves_an_uninterrupted_runs_file(batch, cache):
    def start():
        command = [sys.executable, "-c", MAIN, "batch", batch.model, "-i", batch.input]
        command += ["-o", batch.output, *flags, "--max-num-seqs", "4", "--max-num-batched-tokens", "32"]
        return subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment(cache), cwd=ROOT)

    flags = (*SEED, "--max-model-len", "512")
    batch.answer(mixed_lines(80 * KILLS), *flags)
    expected = batch.output.read_bytes()
    batch.output.write_bytes(b"")

    for point in sorted(random.Random(1).sample(range(len(expected) * 2 // 3), KILLS)):
        with start() as run:
            try:
                least = max(point, batch.output.stat().st_size)
                wait_until(lambda least=least: batch.output.stat().st_size > least or run.poll() is not None)
                run.send_signal(signal.SIGSTOP)
                assert "a run that is still alive" in batch.run(*flags)[1]
            finally:
                run.kill()
        assert run.returncode == -signal.SIGKILL
        assert expected[:-1].startswith(batch.output.read_bytes())

    with start() as run:
        assert "done earlier" in run.communicate(timeout=PATIENCE)[1]
    assert (run.returncode, batch.output.read_bytes()) == (0, expected)


def test_a_write_that_fails_ends_the_run_and_the_next_run_finishes(batch):
    batch.answer(mixed_lines(40), *SEED)
    expected = batch.output.read_bytes()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    batch.output.unlink()
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))  # Like a full disk, it cuts a write short first.
    try:
        status, said = batch.run(*SEED)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (status, batch.output.read_bytes()) == (1, expected[:20_000])
    assert "the same command finishes the job" in said
    assert (batch.run(*SEED)[0], batch.output.read_bytes()) == (0, expected)


def test_a_file_cut_at_any_byte_is_finished(batch, finished):
    first = finished.index(b"\n")
    edges = [0, 1, 25, first, first + 1, first + 2, len(finished) - 1]
    for length in edges + random.Random(0).sample(range(len(finished)), 8):
        batch.output.write_bytes(finished[:length])
        status, said = batch.run(*SEED)
        assert (status, batch.output.read_bytes()) == (0, finished)
        left = finished[length:].count(b"\n")
        assert f"This run: {left} lines" in said


def test_a_finished_job_loads_no_model_and_still_counts_its_failures(batch, finished):
    status, said = batch.run(*SEED)
    assert (status, batch.loads, batch.output.read_bytes()) == (0, 1, finished)
    assert "5 answered, 1 failed (6 done earlier)" in said and "first failure: line 4" in said


def test_an_engine_that_fails_leaves_no_row_that_would_count_as_an_answer(batch):
    def fail(result):
        if next(steps) == 60:
            raise RuntimeError("the device is lost")
        return result

    expected = batch.answer(mixed_lines(30), *SEED)
    batch.output.unlink()
    steps = count()
    batch.after_step = fail
    status, said = batch.run(*SEED)
    assert status == 1 and "the device is lost" in said
    assert 0 < len(rows := batch.rows()) < 30 and rows == expected[: len(rows)]
    assert (batch.run(*SEED)[0], batch.rows()) == (0, expected)


def refusal(batch, *flags):
    before = batch.output.read_bytes()
    loads = batch.loads
    status, said = batch.run(*flags)
    assert (status, batch.output.read_bytes(), batch.loads) == (1, before, loads)
    return said


def test_another_jobs_output_is_refused_and_its_torn_row_is_not_repaired(batch, finished, tmp_path):
    batch.output.write_bytes(finished[:-9])
    assert "--seed was 7, and is now unset" in refusal(batch)
    changes = {"--top-k": 5, "--quantization": "int8", "--chat-template": "{{ messages }}"}
    changes |= {"--hf-overrides": '{"rope_theta": 9}', "--override-generation-config": '{"top_k": 2}'}
    changes |= {"--default-chat-template-kwargs": '{"a": 1}', "--kv-cache-dtype": "fp8"}
    for flag, value in changes.items():
        assert f"{flag} was unset" in refusal(batch, *SEED, flag, value)
    model = batch.model
    tensors = tiny.llama_tensors()
    tensors["model.norm.weight"][0] += 1
    batch.model = tiny.write_model(tmp_path / "tuned", tensors=tensors)
    assert "another model" in refusal(batch, *SEED)
    batch.model = model
    batch.input.write_bytes(batch.input.read_bytes().replace(b"then 5", b"then 6"))
    assert "another input" in refusal(batch, *SEED)


def test_a_job_may_resume_from_a_moved_model_on_an_engine_of_another_size(batch, finished, tmp_path):
    batch.output.write_bytes(finished[:-9])
    batch.model = shutil.copytree(batch.model, tmp_path / "moved", copy_function=shutil.copyfile)
    (batch.model / "notes.txt").write_text("no part of the model")
    cache = ["--kv-cache-tokens", 4096, "--kv-cache-dtype", "bfloat16"]  # That is the model's own type.
    assert batch.run(*SEED, "--max-num-seqs", 2, *cache, "--hf-token", "hunter2")[0] == 0
    assert batch.output.read_bytes() == finished


def test_a_change_to_one_byte_of_large_weights_is_refused(batch, tmp_path):
    batch.model = shutil.copytree(batch.model, tmp_path / "model")
    with (batch.model / "model.safetensors").open("r+b", buffering=0) as file:
        file.truncate(2**26 + 2**20)
        batch.answer(mixed_lines(2))
        os.pwrite(file.fileno(), b"\1", 50_000_001)
    assert "another model" in refusal(batch)


EDITED = [
    ("tokenizer", "tokenizer.json"),
    ("tokenizer", "tokenizer_config.json"),
    ("tokenizer", "special_tokens_map.json"),
    ("tokenizer", "added_tokens.json"),
    ("tokenizer", "chat_template.jinja"),
    ("tokenizer", "additional_chat_templates/tool_use.jinja"),
    ("model", "config.json"),
    ("model", "generation_config.json"),
]


@pytest.mark.parametrize(("folder", "name"), EDITED)
def test_a_file_that_was_edited_or_added_is_named(batch, tmp_path, folder, name):
    flags = ("--tokenizer", shutil.copytree(batch.model, tmp_path / "tokenizer"))
    batch.model = shutil.copytree(batch.model, tmp_path / "model")
    batch.answer(mixed_lines(2), *flags)
    batch.output.write_bytes(batch.output.read_bytes()[:-9])
    file = tmp_path / folder / name
    file.parent.mkdir(exist_ok=True)
    file.write_text(json.dumps((json.loads(file.read_text()) if file.exists() else {}) | {"edited": True}))
    assert f"another {folder}: its {name}" in refusal(batch, *flags)


def test_a_job_may_resume_with_a_moved_tokenizer_and_with_flags_for_what_the_engine_chose(batch, finished, tmp_path):
    batch.output.write_bytes(finished[:-9])
    flags = ("--tokenizer", shutil.copytree(batch.model, tmp_path / "moved"), "--dtype", "bfloat16")
    assert batch.run(*SEED, *flags, "--max-model-len", 512, "--kernel-backend", "cpu")[0] == 0
    assert batch.output.read_bytes() == finished


@pytest.mark.parametrize("flag", ["--dtype float32", "--max-model-len 64", "--kernel-backend xla", "-tp 2"])
def test_a_flag_that_changes_rounding_or_the_context_is_refused(batch, finished, flag):
    name, value = flag.replace("-tp", "--tensor-parallel-size").split()
    assert f"{name} was" in refusal(batch, *SEED, name, value)


@pytest.mark.parametrize(("name", "value"), [("max_model_len", 256), ("kernel_backend", "xla"), ("dtype", "float32")])
def test_an_engine_that_decides_otherwise_is_refused(batch, finished, loaded, monkeypatch, name, value):
    batch.output.write_bytes(finished[:-9])
    monkeypatch.setattr(loaded, "config", replace(loaded.config, **{name: value}))
    status, said = batch.run(*SEED)
    assert (status, batch.output.read_bytes()) == (1, finished[:-9])
    assert f"--{name.replace('_', '-')} was" in said and f"is now {value!r}" in said


def test_another_instruction_set_is_refused_with_the_way_back(batch, finished, loaded, monkeypatch):
    batch.output.write_bytes(finished[:-9])
    backend = loaded.runner.programs.backend
    monkeypatch.setattr(loaded.runner.programs, "backend", replace(backend, instruction_set="another"))
    status, said = batch.run(*SEED)
    assert (status, batch.output.read_bytes()) == (1, finished[:-9])
    assert f"JAX_ENGINE_CPU_ISA was {backend.instruction_set!r}" in said


def test_a_model_that_is_written_over_while_it_loads_answers_nothing(batch, tmp_path, monkeypatch):
    def load(config):
        tiny.write_model(tmp_path / "later").joinpath("model.safetensors").replace(batch.model / "model.safetensors")
        return batch.load(config)

    batch.model = shutil.copytree(batch.model, tmp_path / "model")
    batch.write(mixed_lines(2))
    monkeypatch.setattr("jax_engine.serve.batch.job.ModelInstance", load)
    status, said = batch.run()
    assert (status, batch.output.read_bytes()) == (1, b"") and "model.safetensors changed" in said


def test_a_template_that_reads_the_date_gets_the_jobs_first_day(batch, monkeypatch):
    flags = (*SEED, "--chat-template", "{{ strftime_now('%A %d %B %Y') }} {{ messages[0].content }}")
    lines = [{"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4}] * 2
    expected = batch.answer(lines, *SEED, "--chat-template", "Friday 01 May 2020 {{ messages[0].content }}")
    with monkeypatch.context() as patch:
        patch.setattr("jax_engine.serve.batch.identity.date", SimpleNamespace(today=lambda: date(2020, 5, 1)))
        batch.answer(lines, *flags)
    batch.output.write_bytes(batch.output.read_bytes()[:-9])
    assert batch.run(*flags)[0] == 0
    for row, same in zip(batch.rows(), expected, strict=True):
        assert row["response"]["body"] | {"id": ""} == same["response"]["body"] | {"id": ""}


def test_the_files_may_be_named_from_the_home(batch, tmp_path, monkeypatch):
    batch.write(mixed_lines(2))
    monkeypatch.setenv("HOME", str(tmp_path))
    assert batch.run("--input-file=~/in.jsonl", "--output-file=~/out.jsonl")[0] == 0 and len(batch.rows()) == 2


@pytest.mark.parametrize("content", [b"my notes", b"my notes\n", b"\n", b'{"id": "batch_req_1", "error": null}\n'])
def test_a_file_that_is_no_jobs_output_is_refused(batch, content):
    batch.write(mixed_lines(2))
    batch.output.write_bytes(content)
    assert "was not written by jax-engine batch" in refusal(batch)


def test_a_missing_repeated_or_damaged_row_is_named(batch, finished):
    rows = finished.splitlines(keepends=True)
    for third in b"", rows[1], rows[2][:80] + b"\0" * 9 + rows[2][89:]:
        batch.output.write_bytes(b"".join([*rows[:2], third, *rows[3:]]))
        assert "row 3 of" in refusal(batch, *SEED)


def test_the_input_is_not_taken_for_the_output(batch):
    batch.write(mixed_lines(2))
    batch.output.symlink_to(batch.input)
    assert "the same file" in refusal(batch)


def test_an_input_that_changes_stops_the_job(batch):
    def append(result):
        with batch.input.open("a") as file:
            file.write('{"prompt": "late"}\n')
        return result

    batch.write(mixed_lines(40))
    batch.after_step = append
    status, said = batch.run()
    assert status == 1 and "changed while it was being read" in said


def test_results_of_format_1_are_resumed_and_a_newer_format_is_refused(batch):
    """The files were written by version 0.1.0, and must never be regenerated."""
    stored = (FORMAT_1 / "out.jsonl").read_bytes()
    flags = (*SEED, "--max-tokens", 4, "--stop", "x", "--dtype", "bfloat16", "--served-model-name", "tiny")
    batch.input = FORMAT_1 / "in.jsonl"
    batch.model = FORMAT_1 / "model"
    batch.output.write_bytes(stored[:-9])
    status, said = batch.run(*flags)
    assert status == 0 and "2 answered, 1 failed (2 done earlier)" in said
    assert batch.output.read_bytes().startswith(stored[: stored.rindex(b'"choices"')])
    batch.output.write_bytes(stored.replace(b'"format":1', b'"format":999').replace(b"batch_req_", b"batch_req_0"))
    assert "format 999, which needs a newer jax-engine" in refusal(batch, *flags)
