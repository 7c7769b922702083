"""Measures a server under 32 streaming chat clients, with one system prompt and messages of mixed lengths."""

import argparse
import asyncio
import random

from benchmarks.serving.process import our_command, running
from jax_engine.cli.bench_serve import figures, send
from jax_engine.cli.client import connect
from jax_engine.cli.workload import random_text

CLIENTS = 32
SYSTEM_WORDS = 256
QUESTION_WORDS = (16, 256)
ANSWER_TOKENS = (16, 192)


async def load(url, count):
    generator = random.Random(0)
    system = {"role": "system", "content": random_text(generator, SYSTEM_WORDS)}

    def body(most_tokens):
        question = {"role": "user", "content": random_text(generator, generator.randint(*QUESTION_WORDS))}
        options = {"temperature": 0.7, "top_p": 0.9, "ignore_eos": True, "stream_options": {"include_usage": True}}
        return {"model": model, "messages": [system, question], "max_tokens": most_tokens, **options}

    async def converse():
        return [await send(client, "/chat/completions", request) for request in bodies]

    async with connect(url, None) as client:
        model = await client.first_model()
        await asyncio.gather(*(send(client, "/chat/completions", body(4)) for _ in range(4)))  # to warm up
        bodies = iter([body(generator.randint(*ANSWER_TOKENS)) for _ in range(count)])
        outcomes = await asyncio.gather(*(converse() for _ in range(CLIENTS)))
    return figures([outcome for of_client in outcomes for outcome in of_client], [99])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--requests", type=int, default=96)
    parser.add_argument("command", nargs="*", help="after --, another server's command, with {port} for its port")
    arguments = parser.parse_args()
    command = our_command(arguments.model, "--max-model-len", 1024, "--prefix-cache-scope", "key")
    with running(arguments.command or command) as server:
        result = asyncio.run(load(server.url, arguments.requests))
    print(
        "{completed} completed and {failed} failed; {output_throughput:.0f} output tokens/s; between tokens, a median "
        "of {median_itl_ms:.0f} ms and p99 {p99_itl_ms:.0f} ms; first token {median_ttft_ms:.0f} ms".format_map(result)
    )


if __name__ == "__main__":
    main()
