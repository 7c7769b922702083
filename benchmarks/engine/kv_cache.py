"""Measures each kv_cache_dtype deep in one sequence: its memory, its speed, and its divergence from the plain cache.

Each type reads the start of the text once, and the divergence is over the last positions of that. The types then take
turns at decoding from there, and a rate is the median of its turns. The prefill rate includes every token's logits.
"""

import argparse
import time
from collections import deque
from contextlib import ExitStack, closing
from pathlib import Path
from statistics import median

import numpy as np

from jax_engine.api.instance import ModelInstance
from jax_engine.api.quality import Quality
from jax_engine.core.config import EngineConfig
from jax_engine.core.plan import PlanEdits, StepPlan
from jax_engine.weights.loading import weight_bytes

TYPES = ("auto", "int8", "fp8", "fp8_e5m2")
STEPS = 8  # in a turn


def last_logits(instance, tokens, count):
    """Fills the cache with the tokens."""
    return np.array(deque((row for tile in instance.runner.logits(tokens) for row in tile), count))


def decode_rate(instance, tokens, depth, clock):
    start = clock()
    for position in range(depth, depth + STEPS):
        step = instance.runner.launch(StepPlan.of_one_sequence([tokens[position]], position, instance.limits))
        step.sample(PlanEdits())
        step.read()
    return STEPS / (clock() - start)


def bytes_per_token(instance):
    return weight_bytes(instance.runner.pools.layers) / ((instance.limits.pages + 1) * instance.limits.block_size)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--depth", type=int, default=4096, help="the tokens in the cache")
    parser.add_argument("--scored", type=int, default=512, help="the positions that the divergence is over")
    parser.add_argument("--turns", type=int, default=9)
    parser.add_argument("--quantization")
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine, with JAX_ENGINE_CPU_THREADS=1")
    arguments = parser.parse_args()
    clock = time.process_time if arguments.cpu_time else time.perf_counter
    depth = arguments.depth
    scored = min(arguments.scored, depth)
    length = depth + STEPS + 1
    settings = {"quantization": arguments.quantization, "max_model_len": length, "max_num_seqs": 1}

    with ExitStack() as stack:
        instances, figures, prefill = {}, {}, {}
        for name in TYPES:
            instance = ModelInstance(EngineConfig(arguments.model, kv_cache_dtype=name, **settings), warm_up=True)
            instances[name] = stack.enter_context(closing(instance))
            tokens = instance.tokenizer.encode(arguments.text.read_text())
            if len(tokens) < length:
                parser.error(f"the text has {len(tokens)} tokens, and this depth needs {length}")
            start = clock()
            logits = last_logits(instance, tokens[:depth], scored)
            prefill[name] = depth / (clock() - start)
            if name == "auto":
                plain = logits
            quality = Quality()
            quality.add(np.array(tokens[depth - scored + 1 : depth + 1]), logits, plain)
            figures[name] = quality.figures(compared=True)
        turns = [
            {name: decode_rate(instance, tokens, depth, clock) for name, instance in instances.items()}
            for _ in range(arguments.turns)
        ]
        print("type      bytes a token  memory  prefill/s  decode/s  decode  KL divergence  same top token  perplexity")
        for name, instance in instances.items():
            size = bytes_per_token(instance)
            speedup = median(turn[name] / turn["auto"] for turn in turns)
            print(
                f"{name:9} {size:13.0f} {size / bytes_per_token(instances['auto']):7.1%} {prefill[name]:10.0f}",
                f"{median(turn[name] for turn in turns):9.1f} {speedup:6.2f}x",
                "{kl_divergence:14.5f} {top_token_agreement:15.1%} {perplexity:11.3f}".format(**figures[name]),
            )


if __name__ == "__main__":
    main()
