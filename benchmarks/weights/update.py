"""Times the calls of an RL loop: reading the weights, updating them, sleeping and waking."""

import argparse
import time
from statistics import median

import jax
import jax.numpy as jnp

from jax_engine import LLM, SamplingParams


def seconds(call):
    began = time.perf_counter()
    call()
    return time.perf_counter() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    compilations = []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, *_, **__: compilations.append("compile" in event)
    )

    with LLM(options.model, max_model_len=512) as llm:

        def answer():
            return llm.generate("The sky is", SamplingParams(seed=1, logprobs=0), use_tqdm=False)[0].outputs

        before = answer()
        state = llm.weights()
        master = jax.block_until_ready(jax.tree.map(lambda array: array.astype(jnp.float32), state))
        calls = {
            "weights": llm.weights,
            f"update_weights from {llm.config.dtype}": lambda: llm.update_weights(state),
            "update_weights from a float32 master copy": lambda: llm.update_weights(master),
            "sleep and wake_up": lambda: (llm.sleep(), llm.wake_up()),
        }
        for name, call in calls.items():
            first = seconds(call)
            compilations.clear()
            later = median(seconds(call) for _ in range(options.repeats))
            print(f"{name}: first {first:.2f} s, then a median of {later:.2f} s with {sum(compilations)} compilations")
        print("The answer is the same as before:", answer() == before)


if __name__ == "__main__":
    main()
