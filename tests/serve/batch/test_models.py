"""Jobs with adapters, and with models that pool. Each starts a real engine from the command's flags."""

import base64
import json
import shutil

import numpy as np
import pytest

from jax_engine import LLM, LoRARequest, SamplingParams
from jax_engine.api.instance import ModelInstance
from tests.oracle import cases
from tests.weights.adapters.support import peft_logprobs, write_adapter

SIZES = {"max_model_len": 64, "max_num_seqs": 4, "max_num_batched_tokens": 64, "dtype": "float32"}
FLAGS = [word for name, value in SIZES.items() for word in (f"--{name}", value)]


@pytest.fixture
def engines(batch, monkeypatch):
    """The `LLM` that the first run's flags describe. It stays open for the later runs and for the test."""
    started = []

    def load(config):
        if not started:
            monkeypatch.setattr("jax_engine.api.llm.ModelInstance", lambda *_, **__: ModelInstance(config))
            started.append(LLM(config.model))
        return started[0]._instance

    close = ModelInstance.close
    monkeypatch.setattr(ModelInstance, "close", lambda _: None)
    monkeypatch.setattr("jax_engine.serve.batch.job.ModelInstance", load)
    yield started
    for llm in started:
        close(llm._instance)


def line(url, **body):
    return {"url": url, "body": body}


def test_lines_and_rows_name_an_adapter_as_their_model(batch, engines, tmp_path):
    adapter = write_adapter(tmp_path / "adapter")
    flags = [*FLAGS, "--lora-modules", f"tuned={adapter}", "--temperature", 0, "--max-tokens", 6]
    scored = {"prompt": list(cases.TOKENS), "echo": True, "logprobs": 0, "max_tokens": 1}
    rows = batch.answer([{**scored, "model": name} for name in ("tuned", None, "absent")], *flags)
    bodies = [row["response"]["body"] for row in rows]
    tuned, base = (np.array(body["choices"][0]["logprobs"]["token_logprobs"][1:-1]) for body in bodies[:2])
    np.testing.assert_allclose(tuned, peft_logprobs(), atol=2e-4)
    assert np.abs(tuned - base).max() > 0.02 and bodies[0]["model"] == "tuned"
    assert (rows[2]["response"]["status_code"], rows[2]["error"]["param"]) == (404, "model")
    by_default = batch.answer([scored], *flags, "--adapter", "tuned")
    assert by_default[0]["response"]["body"]["choices"] == bodies[0]["choices"]

    greedy = SamplingParams(temperature=0, max_tokens=6)
    results = engines[0].generate(["Hi"] * 2, greedy, lora_request=[LoRARequest("tuned"), None], use_tqdm=False)
    tuned_text, base_text = (result.outputs[0].text for result in results)
    assert tuned_text != base_text
    batch.input = tmp_path / "in.csv"
    table = [b"prompt,model", b"Hi,tuned", b"Hi,", b"Hi,absent"]
    rows = batch.answer(table, *flags)
    assert [row["generated_text"] for row in rows] == [tuned_text, base_text, None] and "'absent'" in rows[2]["error"]
    flags += ["--adapter", "tuned", "--prompt-template", "{prompt}", "--raw"]
    assert [row["generated_text"] for row in batch.answer(table, *flags)] == [tuned_text] * 3

    write_adapter(adapter, seed=1)
    assert "other adapters: 'tuned'" in batch.run(*flags)[1]


def test_lines_get_the_python_apis_embeddings_and_scores(batch, engines, tmp_path):
    batch.model = shutil.copytree(batch.model, tmp_path / "embedder")
    flags = [*FLAGS, "--convert", "embed"]
    documents = ["a long way round", "short", "query"]
    lines = [
        line("/v1/embeddings", input=documents),
        line("/v1/embeddings", input="short", encoding_format="base64"),
        line("/score", text_1="query", text_2=documents),
        line("/v1/rerank", query="query", documents=documents, top_n=2),
        line("/v1/embeddings", input="x" * 100),
        {"prompt": "Hi"},
    ]
    rows = batch.answer(lines, *flags)
    floats, packed, scored, ranked, *_ = (row["response"]["body"] for row in rows)
    vectors = np.array([result.outputs.embedding for result in engines[0].embed(documents, use_tqdm=False)])
    assert [item["embedding"] for item in floats["data"]] == vectors.tolist()
    assert np.frombuffer(base64.b64decode(packed["data"][0]["embedding"]), "<f4").tolist() == vectors[1].tolist()
    cosines = vectors @ vectors[2]
    np.testing.assert_allclose([item["score"] for item in scored["data"]], cosines, atol=1e-6)
    assert [result["index"] for result in ranked["results"]] == np.argsort(-cosines)[:2].tolist()
    assert [row["error"] and row["error"]["param"] for row in rows[3:]] == [None, "input", "model"]

    finished = batch.output.read_bytes()
    batch.output.write_bytes(finished[: finished.index(b"\n") + 40])
    assert (batch.run(*flags)[0], batch.output.read_bytes()) == (0, finished)
    (batch.model / "sentence_bert_config.json").write_text(json.dumps({"max_seq_length": 8}))
    assert "its sentence_bert_config.json was not the same" in batch.run(*flags)[1]
    assert batch.answer(lines[4:5], *flags, "--truncate-prompt-tokens", -1)[0]["error"] is None

    batch.input = tmp_path / "in.csv"
    flags += ["--prompt-template", "{text}"]
    rows = batch.answer([b"id,text", *(f"00{n},{text}".encode() for n, text in enumerate(documents)), b"003,"], *flags)
    assert [row["embedding"] for row in rows] == [*vectors.tolist(), None]
    assert (rows[3]["id"], rows[3]["error"]) == ("003", "the row has nothing in 'text'")
    assert "does not take --temperature" in batch.run(*flags, "--temperature", 0)[1]
