"""What earlier releases wrote, with the real command. released/0.1.0 is from commit 83e6b9d."""

import json
import shutil
from pathlib import Path

import pytest

from jax_engine import LLM, SamplingParams
from jax_engine.cli.main import run
from tests.released.write import FLAGS, LINES

RELEASES = sorted(Path(__file__).with_name("released").glob("*.*.*"))


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def release(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "release"))
    monkeypatch.setattr("jax_engine.runner.start.use_compilation_cache", lambda _: None)  # The tests have their own.


def resume(*flags):
    return run(["batch", "checkpoint", "-i", "in.jsonl", "-o", "half.jsonl", *FLAGS, *flags])


def rows(name):
    """Version 0.1.0 gave a reply with no call an empty list of them, and did not count the tokens of reasoning."""
    text = Path(name).read_text().replace('"tool_calls":[],', "")
    text = text.replace(',"completion_tokens_details":{"reasoning_tokens":0}', "")
    return [json.loads(line) for line in text.splitlines()]


@pytest.mark.usefixtures("release")
def test_the_checkpoint_gives_that_releases_answer_and_can_be_saved_over():
    with LLM("checkpoint", max_model_len=128) as llm:
        (result,) = llm.generate(LINES[3]["prompt"], SamplingParams(temperature=0, max_tokens=6), use_tqdm=False)
        assert result.outputs[0].text == rows("whole.jsonl")[3]["response"]["body"]["choices"][0]["text"]
        assert llm.get_default_sampling_params().top_k == 20
        llm.save("checkpoint")
    assert sorted(entry.name for entry in Path("checkpoint").iterdir()) == ["jax-engine.json", "save-2"]


@pytest.mark.usefixtures("release")
def test_the_half_finished_output_ends_as_that_release_would_have_ended_it():
    half = Path("half.jsonl").read_bytes()
    assert resume() == 0
    assert Path("half.jsonl").read_bytes().startswith(half)
    assert rows("half.jsonl") == rows("whole.jsonl")


@pytest.mark.usefixtures("release")
def test_an_output_that_was_torn_in_its_first_row_is_finished():
    Path("half.jsonl").write_bytes(Path("whole.jsonl").read_bytes()[:100])
    assert resume() == 0
    assert [row["id"] for row in rows("half.jsonl")] == [row["id"] for row in rows("whole.jsonl")]


@pytest.mark.usefixtures("release")
def test_what_that_release_recorded_is_still_compared(capsys):
    half = Path("half.jsonl").read_bytes()
    assert resume("--top-p", "0.5") == 1 and "--top-p was unset" in capsys.readouterr().err
    Path("checkpoint/save-1/generation_config.json").write_text("{}")
    assert resume() == 1 and "another model" in capsys.readouterr().err
    assert Path("half.jsonl").read_bytes() == half
