"""`chat` and `bench serve` against our own server."""

import io
import json

from jax_engine import SamplingParams
from jax_engine.cli.main import run
from jax_engine.cli.terminal import printable


def test_chat_answers_equal_the_python_apis(make_rig, tiny_llm, monkeypatch, capsys):
    rig = make_rig(api_key="secret")
    monkeypatch.setattr("sys.stdin", io.StringIO("Why?\nAnd?\n"))
    assert run(["chat", "--url", rig.url, "--api-key", "secret", "--seed", "4", "--max-tokens", "9"]) == 0
    messages = []
    for question in ("Why?", "And?"):
        messages.append({"role": "user", "content": question})
        (result,) = tiny_llm.chat(messages, SamplingParams(seed=4, max_tokens=9), use_tqdm=False)
        messages.append({"role": "assistant", "content": result.outputs[0].text})
    assert capsys.readouterr().out == "".join(printable(each["content"]) + "\n" for each in messages[1::2])


def test_bench_counts_the_tokens_that_the_server_did(rig, capsys):
    words = f"bench serve --base-url {rig.url} --num-prompts 6 --input-len 5 --output-len 7 --json"
    assert run(words.split()) == 0
    result = json.loads(capsys.readouterr().out)
    metrics = rig.server.service.metrics
    rig.wait_until_empty()
    assert (result["completed"], result["total_input_tokens"]) == (6, metrics.prompt_tokens)
    assert result["total_output_tokens"] == metrics.generated_tokens == 6 * 7
