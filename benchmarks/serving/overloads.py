"""Costly requests, as one careless caller might send them, and a toy model that answers them quickly."""

import asyncio
import json
import random
import shutil
import string
import time
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

import aiohttp
import grpc
import psutil
from huggingface_hub import hf_hub_download

from benchmarks.serving.process import HOST
from jax_engine.serve.generated import vllm_engine_pb2 as engine_pb
from jax_engine.serve.generated import vllm_inference_pb2 as inference_pb

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCABULARY = 49152
COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"
GRPC_ENGINE = "/vllm.grpc.engine.VllmEngine/Generate"
GRPC_INFERENCE = "/vllm.Inference/Generate"
AMBIGUOUS = "start: e\ne: /[0-9]/ | e e"
_GRPC_STATUSES = {grpc.StatusCode.INVALID_ARGUMENT: 400, grpc.StatusCode.RESOURCE_EXHAUSTED: 429}
_random = random.Random(0)


def write_toy_model(folder):
    """Writes a model for --load-format dummy, with one narrow layer, a real tokenizer and a context of 131,072."""
    config = json.loads(Path(hf_hub_download(MODEL, "config.json")).read_text())
    config |= {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "max_position_embeddings": 2**17}
    config |= {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 32}
    (folder / "config.json").write_text(json.dumps(config))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(hf_hub_download(MODEL, name), folder)
    return folder


class Load(NamedTuple):
    """A request that is ready to send, to an HTTP route or a gRPC method."""

    path: str
    body: bytes


def post(path, **body):
    return Load(path, json.dumps(body, ensure_ascii=False, separators=(",", ":")).encode())


def complete(prompt="Hello", max_tokens=1, **more):
    return post(COMPLETIONS, prompt=prompt, max_tokens=max_tokens, **more)


def ids(count):
    return _random.choices(range(300, VOCABULARY), k=count)


def letters(count, alphabet=string.ascii_lowercase):
    return "".join(_random.choices(alphabet, k=count))


def mixed_scripts(size):
    """Returns text that takes about `size` bytes in UTF-8."""
    piece = letters(2**15, "abc дежз αβγ 漢字語 ไทย \N{GRINNING FACE}")
    return piece * (size // len(piece.encode()))


def bad_words():
    return complete(bad_words=[letters(128) for _ in range(4096)], max_tokens=8)


def ambiguous(n, max_tokens):
    return complete(structured_outputs={"grammar": AMBIGUOUS}, n=n, max_tokens=max_tokens, min_tokens=max_tokens)


def overloads(context):
    """Returns functions, by name, that each make a request that could exhaust or stall an unprotected server."""
    long = min(context - 8, 2000)
    return {
        "echo of 8 prompts, n 512": lambda: complete([ids(long) for _ in range(8)], n=512, echo=True),
        "long answers with 20 logprobs": lambda: complete(n=128, logprobs=20, max_tokens=200, ignore_eos=True),
        "30 MB of mixed scripts": lambda: complete(mixed_scripts(30 * 10**6)),
        "4,096 bad words": bad_words,
        "an ambiguous grammar, n 100": lambda: ambiguous(100, 300),
        "3,000 prompts with every id allowed": lambda: complete(["a"] * 3000, allowed_token_ids=ids(2 * VOCABULARY)),
        "a grammar with many lexer states": lambda: complete(
            structured_outputs={"regex": "[a-z ]*a[a-z ]{14}"}, max_tokens=100
        ),
        "detokenize a million ids": lambda: post("/detokenize", tokens=ids(10**6)),
        "detokenize 262,144 ids": lambda: post("/detokenize", tokens=ids(2**18)),
        "1.9 million ignored floats": lambda: complete(ignored=[round(_random.random(), 13) for _ in range(1_900_000)]),
    }


def _engine_logprobs_request(prompt):
    params = {"max_tokens": 1, "prompt_logprobs": 20}
    return engine_pb.GenerateRequest(
        tokenized={"input_ids": prompt}, sampling_params=params, stream=True
    ).SerializeToString()


def _inference_logprobs_request(prompt):
    wanted = {"prompt_logprobs": True, "prompt_candidates": {"top_n": 20}}
    return inference_pb.GenerateRequest(
        token_ids={"ids": prompt}, stopping={"max_new_tokens": 1}, response=wanted
    ).SerializeToString()


def costliest():
    """For each kind of cost, a request at or near the most that is admitted with the toy model's whole context."""
    longest = 2**17 - 2
    near_body_limit = 33 * 10**6
    wide = "\N{GRINNING FACE}\n"  # Python then stores four bytes for each character.
    schema = {"properties": {letters(24): {"type": "string", "maxLength": 40} for _ in range(1000)}}
    return {
        "echo of 8 prompts of 16,000 tokens, n 512": lambda: complete([ids(16000) for _ in range(8)], n=512, echo=True),
        "a whole context, n 1,024": lambda: complete(ids(longest), n=1024),
        "4,096 prompts of 900 tokens": lambda: complete([letters(900, string.digits) for _ in range(4096)]),
        "20 logprobs of a whole context, HTTP": lambda: complete(ids(longest), echo=True, logprobs=20),
        "The same, VllmEngine": lambda: Load(GRPC_ENGINE, _engine_logprobs_request(ids(longest))),
        "The same, Inference": lambda: Load(GRPC_INFERENCE, _inference_logprobs_request(ids(longest))),
        "20 logprobs of a million new tokens": lambda: complete(n=1024, logprobs=20, max_tokens=990, ignore_eos=True),
        "33 MB of wide text, truncated": lambda: complete(
            wide + "a b " * (near_body_limit // 4), truncate_prompt_tokens=9000
        ),
        "16,384 messages": lambda: post(CHAT, messages=[{"role": "user", "content": "a"}] * 16384, max_tokens=1),
        "1.9 million ignored floats": overloads(longest)["1.9 million ignored floats"],
        "170,000 ignored objects and wide text": lambda: complete(
            ignored=[{"a": 1.5}] * 170_000, more=wide + "a" * 30 * 10**6
        ),
        "detokenize 262,144 ids": overloads(longest)["detokenize 262,144 ids"],
        "tokenize 262,144 tokens": lambda: post(
            "/tokenize", prompt=letters(2**18, string.digits), return_token_strs=True
        ),
        "4,096 bad words": bad_words,
        "3,000 prompts with every id allowed": overloads(longest)["3,000 prompts with every id allowed"],
        "256 long stop strings, n 1,024": lambda: complete(
            stop=[letters(1024) for _ in range(256)], n=1024, max_tokens=16
        ),
        "an ambiguous grammar, n 1,024": lambda: ambiguous(1024, 40),
        "a schema of 1,000 properties, n 1,024": lambda: complete(
            structured_outputs={"json": schema}, n=1024, max_tokens=16
        ),
        "20,000 choices": lambda: complete(
            structured_outputs={"choice": [letters(8) for _ in range(20000)]}, max_tokens=16
        ),
    }


def past_limits():
    """Requests that a server with a context of 8,192 must refuse."""
    text = mixed_scripts(30 * 10**6)
    words = "one two " * (30 * 10**6 // 8)
    return {
        "30 MB of mixed scripts": lambda: complete(text),
        "30 MB of words": lambda: complete(words),
        "30 MB in one word": lambda: complete("a" * 30 * 10**6),
        "30 MB of escapes": lambda: Load(COMPLETIONS, json.dumps({"prompt": "漢" * 5 * 10**6}).encode()),
        "30 MB in a chat": lambda: post(CHAT, messages=[{"role": "user", "content": text}]),
        "30 MB in 16,000 messages": lambda: post(CHAT, messages=[{"role": "user", "content": words[:1800]}] * 16000),
        "30 MB in 4,000 prompts": lambda: complete([words[:7400]] * 4000),
        "30 MB to tokenize": lambda: post("/tokenize", prompt=text),
        "8 MB over gRPC": lambda: Load(
            GRPC_ENGINE, engine_pb.GenerateRequest(text=words[: 8 * 10**6]).SerializeToString()
        ),
        "two million ids": lambda: complete(ids(2 * 10**6)),
        "three million items": lambda: complete(ignored=[1] * 3 * 10**6),
        "a body of 40 MB": lambda: complete("a" * 40 * 10**6),
        "echo with logprobs, n 512": lambda: complete([ids(8000) for _ in range(8)], n=512, echo=True, logprobs=20),
        "long answers with logprobs": lambda: complete(n=1024, logprobs=20, max_tokens=8000),
    }


async def send(client, load):
    """Returns the HTTP status, or its equivalent for gRPC, and the start of the reply. It reads and drops the rest."""
    if load.path in (GRPC_ENGINE, GRPC_INFERENCE):
        try:
            async for _ in client.channel.unary_stream(load.path)(load.body, metadata=client.metadata):
                continue
        except grpc.aio.AioRpcError as error:
            return _GRPC_STATUSES.get(error.code(), 500), error.details()
        return 200, ""

    async def pieces():
        for start in range(0, len(load.body), 2**20):
            yield load.body[start : start + 2**20]

    headers = {"Content-Type": "application/json", "Content-Length": str(len(load.body))}
    async with client.session.post(load.path, data=pieces(), headers=headers, timeout=aiohttp.ClientTimeout()) as reply:
        start = await reply.content.read(1000)
        async for _ in reply.content.iter_any():
            continue
        return reply.status, start.decode(errors="replace")


async def repeat(client, loads, seconds, at_once):
    """Sends the loads in turn until the time is up, and then disconnects. Returns the count of each status."""
    statuses = Counter()

    async def keep_sending(first):
        for turn in range(first, first + 10**6):
            status, _ = await send(client, loads[turn % len(loads)])
            statuses[status] += 1
            if status == 429:
                await asyncio.sleep(0.2)

    with suppress(TimeoutError):
        async with asyncio.timeout(seconds), asyncio.TaskGroup() as senders:
            for first in range(at_once):
                senders.create_task(keep_sending(first))
    return statuses


SLOW_OPENINGS = {
    "silent": b"",
    "slow headers": b"POST /v1/completions HTTP/1.1\r\nPadding: ",
    "slow bodies": b"POST /v1/completions HTTP/1.1\r\nAuthorization: Bearer heavy\r\n"
    b"Content-Type: application/json\r\nContent-Length: 100000\r\n\r\n{",
}


async def hold_connections(address, count, opening, seconds):
    """Opens `count` connections, and returns how many of them the server keeps open for `seconds`.

    Each connection sends `opening`. Unless that is empty, it then sends one more byte every few seconds.
    """
    until = time.monotonic() + seconds
    port = int(address.rpartition(":")[2])
    with ExitStack() as stack:
        writers = []
        for _ in range(count):
            reader, writer = await asyncio.open_connection(HOST, port)
            stack.callback(writer.transport.abort)
            writer.write(opening)
            writers.append((reader, writer))
        while (left := until - time.monotonic()) > 0:
            await asyncio.sleep(min(left, 3))
            writers = [(reader, writer) for reader, writer in writers if not (reader.at_eof() or writer.is_closing())]
            for _, writer in writers:
                writer.write(b" " * bool(opening))
        return len(writers)


def resident_mib(pid):
    """Includes the server's child processes, which compile grammars."""
    process = psutil.Process(pid)
    total = 0
    for member in (process, *process.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            total += member.memory_info().rss
    return total / 2**20
