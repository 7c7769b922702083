"""Measures tokens a second for one long prompt, and for the decoding after it. Each is the median of several runs.

Given a GGUF file, it times llama.cpp through llama-cpp-python, which need not share an environment with jax-engine.
"""

import argparse
import os
import random
import time
from statistics import median

NEW_TOKENS = 64


def jax_engine_stream(model, length, quantization):
    from jax_engine import LLM, SamplingParams

    llm = LLM(model, max_model_len=length, quantization=quantization, enable_prefix_caching=False)
    params = SamplingParams(temperature=0, max_tokens=1 + NEW_TOKENS, ignore_eos=True)
    return lambda prompt: llm.stream({"prompt_token_ids": prompt}, params)


def llama_cpp_stream(file, length, flash_attention):
    import llama_cpp as library
    import numpy as np

    cores = len(os.sched_getaffinity(0))
    options = {"n_threads": cores, "n_threads_batch": cores, "flash_attn": flash_attention}
    llm = library.Llama(file, n_ctx=length, verbose=False, **options)

    def stream(tokens):
        llm.reset()
        for _ in range(1 + NEW_TOKENS):
            llm.eval(tokens)
            tokens = [int(np.ctypeslib.as_array(library.llama_get_logits_ith(llm.ctx, -1), (llm.n_vocab(),)).argmax())]
            yield tokens

    return stream


def rates(stream, length):
    prompt = random.choices(range(100, 40000), k=length)
    start = time.perf_counter()
    first, *_, last = (time.perf_counter() for _ in stream(prompt))
    return length / (first - start), NEW_TOKENS / (last - first)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--prompt", type=int, default=4096)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--quantization", help="for jax-engine")
    parser.add_argument("--flash-attention", action="store_true", help="for llama.cpp")
    arguments = parser.parse_args()
    model = arguments.model
    length = arguments.prompt + 2 * NEW_TOKENS
    if model.endswith(".gguf"):
        stream = llama_cpp_stream(model, length, arguments.flash_attention)
    else:
        stream = jax_engine_stream(model, length, arguments.quantization)
    rates(stream, 64)  # A first run warms up.
    runs = [rates(stream, arguments.prompt) for _ in range(arguments.repeats)]
    prefill, decode = map(median, zip(*runs, strict=True))
    print(f"prefill {prefill:.0f} tokens/s, decode {decode:.1f} tokens/s")


if __name__ == "__main__":
    main()
