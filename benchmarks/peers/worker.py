"""Holds one engine for `peers.compare`, and times a batch whenever it is asked to.

It runs in that engine's own environment, so each engine is imported only where it is used. A line of its input is a
JSON list of prompts. It answers with the seconds of their prefill, and those of their decode.
"""

import json
import os
import sys
import time
from collections.abc import Callable
from importlib import import_module
from pathlib import Path

NEW_TOKENS = 64
MOST_SEQUENCES = 32
SEQUENCE_ROOM = 256  # tokens
ANSWER = "seconds: "  # Engines print to the same stream.

Prompts = list[list[int]]
Timer = Callable[[Prompts], tuple[float, float]]


def by_difference(generate: Callable[[Prompts, int], list[int]]) -> Timer:
    """Decode takes what NEW_TOKENS add to a run that stops after one token. `generate` gives the answers' lengths."""

    def seconds(prompts: Prompts, tokens: int) -> float:
        start = time.perf_counter()
        lengths = generate(prompts, tokens)
        assert lengths == [tokens] * len(prompts), lengths
        return time.perf_counter() - start

    def timer(prompts: Prompts) -> tuple[float, float]:
        prefill = seconds(prompts, 1)
        return prefill, seconds(prompts, 1 + NEW_TOKENS) - prefill

    return timer


def with_llm_class(module: str, model: str, **settings: object) -> Timer:
    engine = import_module(module)
    llm = engine.LLM(model, max_model_len=1024, max_num_seqs=MOST_SEQUENCES, enable_prefix_caching=False, **settings)

    def generate(prompts: Prompts, tokens: int) -> list[int]:
        params = engine.SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)
        results = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params, use_tqdm=False)
        return [len(result.outputs[0].token_ids) for result in results]

    return by_difference(generate)


def jax_engine(model: str, weights: str) -> Timer:
    quantization = None if weights == "bfloat16" else weights
    return with_llm_class("jax_engine", model, dtype="bfloat16", quantization=quantization)


def vllm(model: str) -> Timer:
    # Where the processor has no bfloat16 instructions, vLLM is many times faster in float32.
    has_bfloat16 = "avx512_bf16" in Path("/proc/cpuinfo").read_text()
    return with_llm_class("vllm", model, dtype="bfloat16" if has_bfloat16 else "float32")


def openvino(folder: str) -> Timer:
    import numpy as np
    import openvino_genai as genai
    from openvino import Tensor

    scheduler = genai.SchedulerConfig()
    scheduler.cache_size = 2  # GB
    scheduler.max_num_batched_tokens = 512
    scheduler.enable_prefix_caching = False
    pipeline = genai.ContinuousBatchingPipeline(folder, scheduler, "CPU")

    def generate(prompts: Prompts, tokens: int) -> list[int]:
        configs = [genai.GenerationConfig(max_new_tokens=tokens, ignore_eos=True)] * len(prompts)
        results = pipeline.generate([Tensor(np.array([prompt], np.int64)) for prompt in prompts], configs)
        return [len(result.m_generation_ids[0]) for result in results]

    return by_difference(generate)


def llama_cpp(file: str) -> Timer:
    from benchmarks.peers.llama import LlamaCpp

    peer = LlamaCpp(Path(file), len(os.sched_getaffinity(0)), MOST_SEQUENCES, SEQUENCE_ROOM)
    return lambda prompts: peer.seconds(prompts, NEW_TOKENS)


ENGINES = {"jax-engine": jax_engine, "vLLM": vllm, "OpenVINO": openvino, "llama.cpp": llama_cpp}


def main() -> None:
    engine, *arguments = sys.argv[1:]
    timer = ENGINES[engine](*arguments)
    for line in sys.stdin:
        print(f"\n{ANSWER}{json.dumps(timer(json.loads(line)))}", flush=True)


if __name__ == "__main__":
    main()
