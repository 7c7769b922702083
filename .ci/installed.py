"""Has an installed jax-engine save a model, and answer with it in a batch, over HTTP and over gRPC.

It imports only what the package depends on. Each answer must be the one that the first release gave.
"""

import json
import re
import subprocess
import sys
import tempfile
import urllib.request
from pathlib import Path

import grpc

from jax_engine.serve.generated import vllm_engine_pb2 as pb
from jax_engine.serve.generated.vllm_engine_pb2_grpc import VllmEngineStub

RELEASED = Path(__file__).parents[1] / "tests" / "released" / "0.1.0"
COMMAND = Path(sys.executable).with_name("jax-engine")
SIZES = ["--kernel-backend", "cpu", "--max-model-len", "64", "--max-num-seqs", "1", "--max-num-batched-tokens", "16"]
BODY = {"prompt": "Once upon a time", "temperature": 0, "max_tokens": 6}
SECONDS = 120


def text_of(row):
    return json.loads(row)["response"]["body"]["choices"][0]["text"]


def over_http(url, expected):
    def ask(path, body=None):
        request = urllib.request.Request(url + path, body and json.dumps(body).encode())
        request.add_header("Content-Type", "application/json")
        return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=SECONDS).read()

    assert json.loads(ask("/v1/completions", BODY))["choices"][0]["text"] == expected
    events = re.findall(rb"data: (\{.*)", ask("/v1/completions", BODY | {"stream": True}))
    assert "".join(json.loads(event)["choices"][0]["text"] for event in events) == expected
    chat = {"messages": [{"role": "user", "content": "Hi"}], "structured_outputs": {"choice": ["yes", "no"]}}
    assert json.loads(ask("/v1/chat/completions", chat))["choices"][0]["message"]["content"] in ("yes", "no")
    assert b"vllm:" in ask("/metrics") and "paths" in json.loads(ask("/openapi.json"))
    return json.loads(ask("/v1/completions", BODY | {"return_token_ids": True}))["choices"][0]["token_ids"]


def over_grpc(address):
    request = pb.GenerateRequest(text=BODY["prompt"], sampling_params={"temperature": 0, "max_tokens": 6})
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        *_, last = VllmEngineStub(channel).Generate(request, timeout=SECONDS)
    return list(last.complete.output_ids)


def main(model):
    expected = text_of((RELEASED / "whole.jsonl").read_text().splitlines()[3])
    subprocess.run([COMMAND, "convert", RELEASED / "checkpoint", model], check=True)
    batch = [COMMAND, "batch", model, "-i", "-", "-o", "-", *SIZES]
    assert text_of(subprocess.check_output(batch, input=json.dumps(BODY), text=True)) == expected

    serve = [COMMAND, "serve", model, "--port", "0", "--grpc-port", "0", *SIZES]
    with subprocess.Popen(serve, stderr=subprocess.PIPE, text=True) as server:
        try:
            for line in server.stderr:
                print(line, end="", file=sys.stderr)
                if ready := re.search(r"Ready: gRPC on (\S+) and HTTP on ([^\s,]+)", line):
                    break
            else:
                raise SystemExit("the server did not start")
            assert over_grpc(ready[1]) == over_http(ready[2], expected)
        finally:
            server.terminate()
    assert server.returncode == 0


with tempfile.TemporaryDirectory() as scratch:
    main(scratch)
