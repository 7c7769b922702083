"""Times the gated DeltaNet recurrence at Qwen3.5-0.8B's widths, against the model's prefill and the memory's rate.

At prefill, the kernel's time for a step of 4 x 128 tokens is divided by the engine's time for that step. At decode, the
kernel goes through the states of all 18 layers, as a step does. It reads each byte of a state once and writes it once,
and the last two columns count those bytes once and twice.
"""

import argparse
import time
from collections.abc import Callable
from statistics import median

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.cpu.ceilings import Ceilings
from benchmarks.cpu.kernels import normal
from benchmarks.families import models
from benchmarks.families.speed import BATCHES, PROMPT, prefill_rate, warm_up
from jax_engine.kernels.cpu.backend import CpuBackend
from jax_engine.kernels.interface import Recurrence, RecurrenceWeights, StateBatch
from jax_engine.model.families import read_architecture
from jax_engine.model.mixers.delta_net import DeltaNetKind

PROMPTS = 4  # They fill one step.


def delta_nets(config: models.Config) -> list[DeltaNetKind]:
    return [mixer for mixer in read_architecture(config).mixers if isinstance(mixer, DeltaNetKind)]


def timer(backend: CpuBackend, layers: list[DeltaNetKind], sequences: int, new: int) -> Callable[[], float]:
    """Returns a function that runs the layers' recurrences for one step, and returns the seconds."""
    kind = layers[0]
    tokens = sequences * new
    shape = backend.recurrence_pool_shape(1 + sequences, kind.heads, kind.key_size, kind.value_size)
    pools = [jnp.zeros(shape.shape, shape.dtype) for _ in layers]
    slots = 1 + np.arange(sequences)
    writes = np.zeros(tokens)
    writes[new - 1 :: new] = slots
    batch = StateBatch(*(jnp.asarray(part, jnp.int32) for part in (np.arange(sequences + 1) * new, slots, writes)))
    operands = (
        normal(tokens, kind.key_heads, kind.key_size),
        normal(tokens, kind.key_heads, kind.key_size),
        normal(tokens, kind.heads, kind.value_size),
        normal(tokens, kind.heads),
        normal(tokens, kind.heads),
        RecurrenceWeights(normal(kind.heads) - 2, normal(kind.heads), None),
    )

    def through_layers(pools: list, operands: tuple) -> list:
        queries, keys, values, *others = operands
        written = []
        for pool in pools:
            # Each layer's queries are the outputs of the one before, so that XLA runs the layers in turn.
            queries, pool = backend.recur(queries, keys, values, *others, Recurrence("delta"), pool, batch)
            written.append(pool)
        return written

    step = jax.jit(through_layers, donate_argnums=0)

    def seconds() -> float:
        start = time.perf_counter()
        pools[:] = jax.block_until_ready(step(pools, operands))
        return time.perf_counter() - start

    seconds()
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--weights", nargs="+", choices=["bfloat16", "int4"], default=["bfloat16", "int4"])
    parser.add_argument("--periods", type=int, default=6, help="of four layers, in the engine that prefills [6]")
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    repeats = range(arguments.repeats)
    backend = CpuBackend.from_environment()
    # The head's cost does not grow with the prompt, so with fewer layers it would dilute the share.
    config = models.qwen3_5(arguments.periods) | {"vocab_size": 248320 * arguments.periods // 6}
    recur = timer(backend, delta_nets(config), PROMPTS, PROMPT)
    for weights in arguments.weights:
        settings = {"max_model_len": 2 * PROMPT, "max_num_seqs": PROMPTS, "enable_prefix_caching": False}
        with models.start_engine(config, weights, **settings) as llm:
            warm_up(llm, [PROMPTS * PROMPT])
            share = median(recur() * prefill_rate(llm, PROMPTS) / (PROMPTS * PROMPT) for _ in repeats)
        print(f"prefill in {weights}: the recurrence takes {share:.1%}", flush=True)
    ceilings = Ceilings(backend)
    layers = delta_nets(models.qwen3_5())
    state_bytes = sum(4 * layer.heads * layer.key_size * layer.value_size for layer in layers)
    print(f"{'':12}{'ms':>8}{'read GB/s':>11}{'read':>7}{'read and written':>18}")
    for batch in BATCHES:
        recur = timer(backend, layers, batch, 1)
        # Measuring the read rate first also clears the caches, as a step's weights do.
        read, seconds = map(median, zip(*((ceilings.bytes_per_second(), recur()) for _ in repeats), strict=True))
        share = batch * state_bytes / seconds / read
        print(f"{f'decode x{batch}':12}{seconds * 1e3:8.2f}{read / 1e9:11.1f}{share:7.0%}{2 * share:18.0%}", flush=True)


if __name__ == "__main__":
    main()
