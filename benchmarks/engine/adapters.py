"""Times 32 requests over 8 adapters of rank 16, against the same requests in an engine with no adapters.

The adapters have random values in every linear layer. The engines take turns in one process, and a ratio is the median
of those turns. It also times the longest wait between a stream's tokens while other adapters are copied into slots.
"""

import argparse
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice

import jax
import numpy as np

from jax_engine import LLM, LoRARequest, SamplingParams

REQUESTS = 32
PROMPT_TOKENS = 128
NEW_TOKENS = 64
SETTINGS = {"max_num_seqs": REQUESTS, "max_model_len": 512, "enable_prefix_caching": False}


def random_adapter(llm, folder, rank, seed):
    random = np.random.default_rng(seed)
    adapter = jax.tree.map(lambda leaf: random.normal(0, 0.01, leaf.shape).astype("f"), llm.new_adapter(rank))
    llm.save_adapter(adapter, f"{folder}/{seed}")
    return LoRARequest(lora_path=f"{folder}/{seed}")


def seconds(llm, prompts, adapters):
    """Of the whole call, of its prefill, and of its decoding."""
    in_turn = list(islice(cycle(adapters), len(prompts)))

    def run(tokens):
        params = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)
        start = time.perf_counter()
        llm.generate(prompts, params, lora_request=in_turn, use_tqdm=False)
        return time.perf_counter() - start

    prefill = run(1)
    whole = run(1 + NEW_TOKENS)
    return whole, prefill, whole - prefill


def waits_between_tokens(llm, adapters):
    """Of one stream, while a one-token request for each adapter runs beside it, one after another."""

    def ask_each():
        for adapter in adapters:
            llm.generate("Hi", SamplingParams(max_tokens=1), lora_request=adapter, use_tqdm=False)

    times = []
    with ThreadPoolExecutor(1) as other_thread:
        asking = other_thread.submit(ask_each)
        for _ in llm.stream("Once", SamplingParams(max_tokens=500, ignore_eos=True)):
            times.append(time.perf_counter())
            if asking.done() and len(times) > 16:
                break
    return np.diff(times)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--quantization")
    parser.add_argument("--adapters", type=int, default=8)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--turns", type=int, default=5)
    arguments = parser.parse_args()
    settings = SETTINGS | {"quantization": arguments.quantization}
    ids = np.random.default_rng(0).integers(100, 10_000, (REQUESTS, PROMPT_TOKENS))
    prompts = [{"prompt_token_ids": row} for row in ids.tolist()]
    with (
        tempfile.TemporaryDirectory() as folder,
        LLM(arguments.model, **settings) as base,
        LLM(
            arguments.model, max_loras=arguments.adapters, max_lora_rank=arguments.rank, enable_lora=True, **settings
        ) as adapted,
    ):
        count = arguments.adapters
        adapters = [random_adapter(base, folder, arguments.rank, seed) for seed in range(count + 3)]
        cases = {f"{count} adapters": adapters[:count], "one adapter": adapters[:1], "no adapter": [None]}
        _, *turns = (  # The first turn compiles.
            [seconds(base, prompts, [None]), *(seconds(adapted, prompts, chosen) for chosen in cases.values())]
            for _ in range(1 + arguments.turns)
        )
        plain, *others = np.swapaxes(turns, 0, 1)
        print(f"base model: {REQUESTS * (1 + NEW_TOKENS) / np.median(plain[:, 0]):.0f} tokens/s")
        for name, times in zip(cases, others, strict=True):
            shares = plain / times
            whole, prefill, decode = np.median(shares, axis=0)
            spread = f"{shares[:, 0].min():.1%} to {shares[:, 0].max():.1%}"
            print(f"{name:12} {whole:.1%} of its rate ({spread}); prefill {prefill:.1%}, decode {decode:.1%}")
        for name, chosen in {"in slots": adapters[:3], "new": adapters[count:]}.items():
            waits = waits_between_tokens(adapted, chosen) * 1000
            print(f"beside adapters that are {name}: {np.median(waits):.0f} ms a token, and {waits.max():.0f} at most")


if __name__ == "__main__":
    main()
