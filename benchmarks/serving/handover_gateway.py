"""Checks a real gateway in its prefill/decode mode: its answers must be a single worker's, bit for bit.

    python -m benchmarks.serving.handover_gateway --vllm-router VENV/bin/python --smg OTHER_VENV/bin/python

Each flag names the Python of the environment that the gateway is installed in. Everything listens on loopback.
"""

import argparse
import json
import secrets
import struct
import sys
import time
import urllib.error

from benchmarks.serving.handover import metric, post
from benchmarks.serving.process import HOST, our_command, running

STORY = " ".join(f"On day {day} the keeper counted {day * 7 % 31} gulls." for day in range(1, 25))
CHAT = {"messages": [{"role": "user", "content": f"{STORY} What did the keeper count?"}]}
SCHEMA = {"type": "object", "properties": {"bird": {"type": "string"}}, "required": ["bird"]}
SAMPLED = {"temperature": 0.9, "seed": 3, "repetition_penalty": 1.3}
CASES = {
    "greedy chat": ("/v1/chat/completions", CHAT),
    "streamed chat": ("/v1/chat/completions", CHAT | {"stream": True}),
    "JSON schema": (
        "/v1/chat/completions",
        CHAT | {"response_format": {"type": "json_schema", "json_schema": {"name": "count", "schema": SCHEMA}}},
    ),
    "sampled, with logprobs": ("/v1/chat/completions", CHAT | SAMPLED | {"logprobs": True, "top_logprobs": 2}),
    "two choices": ("/v1/chat/completions", CHAT | SAMPLED | {"n": 2}),
    "completion": ("/v1/completions", {"prompt": STORY}),
    "streamed completion": ("/v1/completions", {"prompt": STORY, "stream": True}),
}
# For each gateway's module, the flag that splits prefill from decode, and the protocol that it speaks to the workers.
GATEWAYS = {
    "vllm_router": ("--vllm-pd-disaggregation", "http"),
    "smg": ("--pd-disaggregation", "grpc"),
}
NOT_HANDED_OVER = {("smg", "two choices")}  # smg passes on no kv_transfer_params if n is above 1.
PAGE = 16


def gateway(python, name, *flags):
    ports = ["--host", HOST, "--port", "{port}", "--prometheus-host", HOST, "--prometheus-port", "{grpc_port}"]
    return running([python, "-m", f"{name}.launch_router", *ports, *flags])


def as_float32(digits):
    """Returns a logprob's float32 bits, since a gateway that rewrites the JSON may change the double's last digit."""
    return struct.pack("f", float(digits))


def choices_of(url, path, body):
    """Returns the text, the finish reason and the logprobs of each choice."""
    text = post(url + path, body).read().decode()
    events = [line.removeprefix("data: ") for line in text.splitlines() if line.startswith("data: {")]
    replies = [json.loads(event, parse_float=as_float32) for event in events or [text]]
    choices = {}
    for choice in (choice for reply in replies for choice in reply["choices"]):
        whole = choices.setdefault(choice["index"], ["", None, []])
        whole[0] += choice.get("text") or choice.get("message", choice.get("delta", {})).get("content") or ""
        whole[1] = choice.get("finish_reason") or whole[1]
        whole[2] += (choice.get("logprobs") or {}).get("content") or []
    return choices


def answers(url, model, decode):
    """For each case, the answer, the prompt tokens that reached `decode`, and those that it computed."""
    defaults = {"model": model, "temperature": 0, "max_tokens": 16}
    found = {}
    for _ in range(100):  # A gateway is healthy before it has connected to its workers.
        try:
            choices_of(url, "/v1/completions", defaults | {"prompt": "Hello", "max_tokens": 1})
            break
        except urllib.error.HTTPError:
            time.sleep(0.2)

    def counts():
        names = ("prompt_tokens_total", "prefix_cache_hits_total")
        return [metric(decode, name) for name in names]

    for name, (path, body) in CASES.items():
        before = counts()
        answer = choices_of(url, path, defaults | body)
        prompt, hits = (now - then for now, then in zip(counts(), before, strict=True))
        found[name] = answer, prompt, prompt - hits
    return found


def check(python, name, model, prefill, decode):
    mode, protocol = GATEWAYS[name]
    first, second = (
        worker.url if protocol == "http" else f"grpc://{worker.grpc_address}" for worker in (prefill, decode)
    )
    with gateway(python, name, "--worker-urls", first) as single:
        expected = answers(single.url, model, prefill)
    with gateway(python, name, mode, "--prefill", first, "--decode", second) as split:
        found = answers(split.url, model, decode)
    passed = True
    for case, (answer, prompt, computed) in found.items():
        same = answer == expected[case][0] and all(text for text, _, _ in answer.values())
        passed &= same and (0 < computed <= PAGE or (name, case) in NOT_HANDED_OVER)
        verdict = "the same" if same else "DIFFERENT"
        print(
            f"{name} over {protocol}, {case}: {verdict}; decode computed {computed:.0f} of {prompt:.0f} prompt tokens"
        )
    held = metric(prefill, "kv_transfer_held_pages")
    fallbacks = metric(decode, "kv_transfer_fallbacks_total")
    print(f"{name}: {held:.0f} pages still held, {fallbacks:.0f} fallbacks")
    return passed and not held and not fallbacks


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    for name in GATEWAYS:
        parser.add_argument(f"--{name.replace('_', '-')}", metavar="PYTHON")
    arguments = parser.parse_args()
    if not (pythons := {name: python for name in GATEWAYS if (python := getattr(arguments, name))}):
        parser.error("name at least one gateway's Python")
    worker = our_command(arguments.model, "--max-model-len", 1024, "--max-num-seqs", 4, "--shutdown-timeout", 0)
    worker += ["--kv-transfer-secret", secrets.token_hex(16)]
    with running(worker) as prefill, running([*worker, "--kv-transfer-peers", prefill.grpc_address]) as decode:
        passed = [check(python, name, arguments.model, prefill, decode) for name, python in pythons.items()]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
