"""Compares streaming clients' rate with `LLM.generate`'s, and measures one key's wait behind another's flood.

The server and an `LLM` with the same settings take turns on one set of prompts, and must give equal tokens. Each turn
of a transport is compared with the mean of the offline turns before and after its round. The clients run on the same
machine, so their cost counts against the server.

The wait during the flood is counted in steps by a third key's stream, which gets a token in each.
"""

import argparse
import asyncio
import random
import time
from contextlib import AsyncExitStack
from statistics import mean, median

from benchmarks.serving.caller import TRANSPORTS, caller, random_prompt
from benchmarks.serving.process import our_command, running
from jax_engine import LLM, SamplingParams

KEYS = ("prober", "flooder", "clock")
CONTEXT = 1024
PROBES = 5
SECONDS_FOR_A_PROBE = 20


async def compare_rates(llm, client, prompts, length, repeats):
    params = SamplingParams(temperature=0, max_tokens=length, ignore_eos=True)

    def offline():
        start = time.perf_counter()
        results = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params, use_tqdm=False)
        return time.perf_counter() - start, [list(result.outputs[0].token_ids) for result in results]

    async def served(transport):
        start = time.perf_counter()
        answers = await asyncio.gather(*(client.tokens(transport, prompt, length) for prompt in prompts))
        assert answers == expected, f"{transport} gave other tokens"
        return time.perf_counter() - start

    _, expected = await asyncio.to_thread(offline)  # The first run compiles.
    for transport in TRANSPORTS:
        await client.tokens(transport, prompts[0], 2)
    baselines = [(await asyncio.to_thread(offline))[0]]
    turns = []
    for turn in range(repeats):
        order = TRANSPORTS[turn % 3 :] + TRANSPORTS[: turn % 3]
        turns.append({transport: await served(transport) for transport in order})
        baselines.append((await asyncio.to_thread(offline))[0])
    tokens = len(prompts) * length
    print(
        f"{'offline':10} {tokens / median(baselines):7.1f} tokens/s (",
        *(f"{tokens / seconds:.1f}" for seconds in baselines),
        ")",
    )
    for transport in TRANSPORTS:
        ratios = [mean(baselines[index : index + 2]) / turn[transport] for index, turn in enumerate(turns)]
        rate = tokens / median(turn[transport] for turn in turns)
        shown = (f"{ratio:.3f}" for ratio in ratios)
        print(f"{transport:10} {rate:7.1f} tokens/s, {median(ratios):.3f} of offline (", *shown, ")", flush=True)


async def flood(prober, flooder, clock, prompt, count):
    steps = 0
    ticked = asyncio.Event()

    async def tick():
        nonlocal steps
        while True:
            async with clock.stream("HTTP", [20], CONTEXT - 1) as events:
                async for event in events:
                    steps += len(event.tokens)
                    ticked.set()

    async def probe(name):
        waits = []
        for _ in range(PROBES):
            before = steps
            seconds = await asyncio.wait_for(prober.seconds_to_first_token(prompt()), SECONDS_FOR_A_PROBE)
            waits.append((steps - before, seconds))
        counts, seconds = zip(*waits, strict=True)
        print(f"first token {name}: median {median(counts)} steps (", *counts, f"), {1000 * median(seconds):.0f} ms")

    async with asyncio.TaskGroup() as group:
        ticking = group.create_task(tick())
        await ticked.wait()
        await probe("with no flood")
        requests = [group.create_task(flooder.tokens("HTTP", prompt(), CONTEXT // 2)) for _ in range(count)]
        while True:
            now = await prober.metrics()
            in_server = now["num_requests_running"] + now["num_requests_waiting"]
            finished = sum(request.done() for request in requests)
            if in_server + finished > count:  # The whole flood has arrived, besides the clock's request.
                break
            await asyncio.sleep(0.05)
        await probe(f"behind {count} requests")
        print(f"{(await prober.metrics())['num_requests_waiting']:.0f} of them were still waiting")
        for task in [ticking, *requests]:
            task.cancel()


async def measure(server, llm, arguments):
    generator = random.Random(0)

    def prompt():
        return random_prompt(generator, arguments.input_len)

    async with AsyncExitStack() as stack:
        callers = [await stack.enter_async_context(caller(server, key)) for key in KEYS]
        prompts = [prompt() for _ in range(arguments.clients)]
        await compare_rates(llm, callers[0], prompts, arguments.output_len, arguments.repeats)
        await flood(*callers, prompt, arguments.flood)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--input-len", type=int, default=32)
    parser.add_argument("--output-len", type=int, default=64)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--flood", type=int, default=500)
    arguments = parser.parse_args()
    sizes = {"max_model_len": CONTEXT, "max_num_seqs": arguments.clients}
    flags = [*(f"--{name}={value}" for name, value in sizes.items()), "--no-enable-prefix-caching", "--api-key", *KEYS]
    with (
        running(our_command(arguments.model, *flags)) as server,
        LLM(arguments.model, enable_prefix_caching=False, **sizes) as llm,
    ):
        asyncio.run(measure(server, llm, arguments))


if __name__ == "__main__":
    main()
