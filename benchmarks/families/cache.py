"""Counts what the cache groups save. Nothing is timed, so the figures are the same on any machine.

`windows` takes one sequence to 32,768 tokens through the real scheduler, with a runner that computes nothing. It sets
the pages that the sequence holds against the keys and values that its layers can see.

`turns` counts the tokens that a narrow Qwen3.5 computes in the second turn of a conversation of 4,000 tokens.
"""

import argparse
import threading
from functools import partial
from types import SimpleNamespace

import jax.numpy as jnp
import numpy as np

from benchmarks.families import models
from benchmarks.families.models import generate, random_prompts, recorded_launches, start_engine
from jax_engine.core.engine import Engine
from jax_engine.core.limits import Limits
from jax_engine.core.loop import EngineLoop
from jax_engine.core.plan import StepPlan, StepResult, pack_bits
from jax_engine.core.request.sampling import SamplingParams
from jax_engine.core.request.validator import RequestValidator
from jax_engine.kernels.cpu.backend import CpuBackend
from jax_engine.model.architecture import Architecture
from jax_engine.model.families import read_architecture
from jax_engine.model.mixers.interface import CacheGroupName, PoolLayout
from jax_engine.runner.memory import TOKEN_BYTES
from jax_engine.weights.loading import weight_bytes

LENGTH = 32768
CONVERSATION = 4000
ANSWER = 100
QUESTION = 50
PAGE = 16


def page_bytes(architecture: Architecture, group: CacheGroupName) -> int:
    layout = PoolLayout(CpuBackend.from_environment(), devices=1, entries=1, page_size=PAGE, dtype=jnp.bfloat16)
    pools = [mixer.pool_shapes(layout) for mixer in architecture.mixers if mixer.cache_group == group]
    return weight_bytes(pools) + (PAGE * TOKEN_BYTES if group == "full" else 0)


def visible_bytes(architecture: Architecture, has_windows: bool) -> int:
    """A key and a value in bfloat16, for each position that a layer's last token sees."""
    return sum(
        4 * mixer.kv_heads * mixer.head_size * (mixer.window if has_windows and mixer.window else LENGTH)
        for mixer in architecture.mixers
        if mixer.kv_layer is None
    )


def held_bytes(architecture: Architecture, step_tokens: int) -> tuple[int, int]:
    """The most that the sequence holds in a step of its prefill, and in its last page of decode steps."""
    pages = LENGTH // PAGE  # in each group, so that a shortage never makes the sequence hold less
    bits = pack_bits(range(32), 32)
    limits = Limits(32, bits, LENGTH, 1, step_tokens, 0, PAGE, pages, architecture.window, pages)
    sizes = [page_bytes(architecture, "full"), page_bytes(architecture, "window")]
    ones = np.ones(1, bool)
    zeros = np.zeros(1, int)
    held = []

    def launch(plan: StepPlan) -> SimpleNamespace:
        pools = [group.pool for group in loop.cache.groups]
        held.append(sum(size * (pool.size - pool.available) for size, pool in zip(sizes, pools, strict=True)))
        return SimpleNamespace(sample=id, read=partial(StepResult, ones, zeros, ones, zeros, zeros, zeros, zeros, 0))

    loop = EngineLoop(limits, launch, overlap=True)
    validator = RequestValidator(limits, frozenset(), "key", None, compiler=None)
    params = SamplingParams(max_tokens=ANSWER, detokenize=False)
    request = validator.request(np.zeros(LENGTH - ANSWER, int), params, spare_seed=0)
    ended = threading.Event()
    engine = Engine(loop)
    engine.submit(engine.new_ids(1), [request], lambda updates: updates[-1].finish_reason and ended.set())
    ended.wait()
    engine.close()
    assert len(held) == -(-(LENGTH - ANSWER) // step_tokens) + ANSWER - 1 and engine.failure is None
    return max(held[: 1 - ANSWER]), max(held[-PAGE:])


def windows() -> None:
    for name, config in {"Gemma 4 31B": models.gemma4_31b(), "gpt-oss-20b": models.gpt_oss_20b()}.items():
        architecture = read_architecture(config)
        needed = visible_bytes(architecture, has_windows=True)
        figures = {"needs": needed, "if every layer kept every page": visible_bytes(architecture, has_windows=False)}
        for step_tokens in (512, 4096):
            prefill, decode = held_bytes(architecture, step_tokens)
            figures[f"holds at prefill, {step_tokens} tokens a step"] = prefill
            figures[f"holds at decode, {step_tokens} tokens a step"] = decode
        print(f"{name}, {LENGTH} tokens")
        for label, size in figures.items():
            print(f"  {label:40}{size / 1e9:7.3f} GB{size / needed - 1:+9.1%}", flush=True)


def turns() -> None:
    narrow = {"vocab_size": 512, "hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "head_dim": 32}
    narrow |= {"linear_num_key_heads": 1, "linear_num_value_heads": 1}
    with start_engine(models.qwen3_5(1) | narrow, max_model_len=2 * CONVERSATION, block_size=PAGE) as llm:
        print(f"{'second turn':46}{'new':>5}{'computed':>10}")
        # A chat template may drop the answer's reasoning, and with it the last few tokens of the first prompt.
        cases = {"the answer comes back as it was": 0, "the answer is rewritten": ANSWER}
        cases["so are the first prompt's last 4 tokens"] = ANSWER + 4
        for name, rewritten in cases.items():
            most = 0
            for extra in range(PAGE):  # The count depends on where in a page the first turn ends.
                (prompt,) = random_prompts(llm, 1, CONVERSATION - ANSWER + extra)
                history = prompt + list(generate(llm, [prompt], ANSWER)[0].outputs[0].token_ids)
                (new,) = random_prompts(llm, 1, rewritten + QUESTION)
                with recorded_launches(llm) as launches:
                    generate(llm, [history[: len(history) - rewritten] + new], 1)
                most = max(most, sum(launch.tokens for launch in launches))
            print(f"  {name:44}{len(new):5}{most:10}", flush=True)


def main() -> None:
    counts = {"windows": windows, "turns": turns}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("count", choices=counts)
    counts[parser.parse_args().count]()


if __name__ == "__main__":
    main()
