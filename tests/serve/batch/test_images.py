"""Lines with images."""

import json
import shutil

import pytest

from tests import vision
from tests.serve.pictures import asking_about, chat_body, data_url, url_part


@pytest.fixture
def batch(batch, qwen, tmp_path):
    batch.loaded = qwen
    batch.model = shutil.copytree(qwen.config.model, tmp_path / "model")
    return batch


def compact(row):
    return json.dumps(row, separators=(",", ":")) + "\n"


def test_a_job_with_images_has_transformers_answers_and_resumes(batch):
    lines = [chat_body("one"), asking_about(url_part(data_url(b"text"))), chat_body("two")]
    one, bad, two = batch.answer(lines)
    for key, row in [("one", one), ("two", two)]:
        assert row["response"]["body"]["choices"][0]["token_ids"] == vision.golden("qwen3_5")["prompts"][key]["answer"]
    assert (bad["response"]["status_code"], bad["error"]["param"]) == (400, "messages")
    whole = batch.output.read_bytes()
    batch.output.write_bytes(whole.splitlines(keepends=True)[0])
    assert batch.run("--allowed-local-media-path", batch.model)[0] == 0
    assert batch.output.read_bytes() == whole


def test_another_processor_is_refused_unless_the_job_is_from_before_images(batch):
    first, second = batch.answer([chat_body("one")] * 2)
    with (batch.model / "preprocessor_config.json").open("a") as file:
        file.write("\n")
    batch.output.write_text(compact(first))
    assert "another image processor: its preprocessor_config.json" in batch.run()[1]
    del first["job"]["processor_files"]
    batch.output.write_text(compact(first))
    assert batch.run()[0] == 0
    assert batch.rows()[1] == second
