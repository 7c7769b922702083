"""Measures the time between the tokens of text streams while another client keeps sending photographs to SmolVLM.

For comparison, that client then sends text prompts that have as many tokens.
"""

import argparse
import asyncio
import base64
import random
from itertools import count
from statistics import median

from benchmarks.engine.images import MODEL
from benchmarks.engine.photographs import photograph
from benchmarks.serving.process import our_command, running
from jax_engine.cli.bench_serve import figures, send
from jax_engine.cli.client import connect
from jax_engine.cli.workload import random_text

OPTIONS = {"model": MODEL, "ignore_eos": True, "stream_options": {"include_usage": True}}
FILES = 4  # They come round again, but a server with no keys shares nothing between requests that have no salt.


def chat(client, content, max_tokens):
    body = {"messages": [{"role": "user", "content": content}], "max_tokens": max_tokens, **OPTIONS}
    return send(client, "/chat/completions", body)


async def streams_beside(client, content_of, arguments):
    """Returns the streams' figures, and the outcomes of the other client's requests."""
    streams = asyncio.gather(*(chat(client, "Tell a story.", arguments.tokens) for _ in range(arguments.streams)))
    others = []
    for index in count():
        if streams.done():
            break
        others.append(await chat(client, content_of(index), 1))
    if failures := [outcome.failure for outcome in (*others, *streams.result()) if outcome.failure]:
        raise SystemExit(failures[0])
    return figures(streams.result(), [99]), others


async def measure(url, arguments):
    urls = ["data:image/jpeg;base64," + base64.b64encode(photograph(seed)).decode() for seed in range(FILES)]
    generator = random.Random(0)

    def image(index):
        return [{"type": "image_url", "image_url": {"url": urls[index % FILES]}}, {"type": "text", "text": "What?"}]

    async with connect(url, None) as client:
        length = (await chat(client, image(0), 1)).input_tokens
        words = length * length // (await chat(client, random_text(generator, length), 1)).input_tokens
        ratios = []
        for _ in range(arguments.rounds):
            p99s = []
            for name, content_of in (("images", image), ("text", lambda _: random_text(generator, words))):
                result, others = await streams_beside(client, content_of, arguments)
                p99s.append(result["p99_itl_ms"])
                print(
                    f"beside {name:6}: median {result['median_itl_ms']:.0f} ms, p99 {p99s[-1]:.0f} ms; {len(others)} "
                    f"prompts of {others[0].input_tokens} tokens, {median(o.end - o.start for o in others):.2f} s each"
                )
            ratios.append(p99s[0] / p99s[1])
    print(f"p99 beside images over p99 beside text: {median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--streams", type=int, default=4)
    parser.add_argument("--tokens", type=int, default=400, help="in each stream")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    with running(our_command(MODEL)) as server:
        asyncio.run(measure(server.url, arguments))


if __name__ == "__main__":
    main()
