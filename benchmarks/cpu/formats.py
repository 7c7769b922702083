"""Times the native matmul in each weight format, beside int8 or int4.

    python -m benchmarks.cpu.formats [--formats FP8 NVFP4] [--cpu-time]

Decode is one row, in bytes of weights a second, and its share is of int8's rate for 8-bit formats and otherwise of
int4's. The other columns are in GOP/s. The formats take turns, and each has enough layers to come from memory.
"""

import argparse
import time
from collections import defaultdict
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from jax_engine.kernels.cpu.backend import CpuBackend
from jax_engine.kernels.interface import Fusion, Matrices, Packed
from tests.kernels.matrices import FORMATS, encoded, quantized

SHAPE = (2560, 1024)
BASELINES = {"int8": 8, "int4": 4}
ROWS = (1, 8, 32, 512)
PREFILL_LAYERS = 2  # Prefill is bound by arithmetic, so it need not miss the cache.


def layers_of(backend: CpuBackend, name: str, count: int) -> list[Packed]:
    random = np.random.default_rng(0)
    matrix, _ = quantized(random, SHAPE, BASELINES[name]) if name in BASELINES else encoded(random, SHAPE, name)
    pack = jax.jit(backend.pack)
    return [pack(Matrices((matrix,), (), Fusion())) for _ in range(count)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--layers", type=int, default=48)
    parser.add_argument("--repeats", type=int, default=41)
    parser.add_argument("--cpu-time", action="store_true", help="count one thread's CPU time, for a busy machine")
    arguments = parser.parse_args()
    backend = CpuBackend.from_environment()
    clock = time.perf_counter
    if arguments.cpu_time:
        backend = replace(backend, threads=1)
        clock = time.process_time

    @jax.jit
    def run(x: jax.Array, layers: list[Packed], live: jax.Array) -> jax.Array:
        for packed in layers:  # Each layer waits for the one before, as in a model.
            (outputs,) = backend.linear(x, packed, live)
            live = jnp.where(jnp.isnan(outputs[0, 0]), 0, live)
        return live

    models = {name: layers_of(backend, name, arguments.layers) for name in (*BASELINES, *arguments.formats)}
    x = jnp.asarray(np.random.default_rng(0).standard_normal((max(ROWS), SHAPE[1]), np.float32))
    seconds = defaultdict(list)
    for _ in range(arguments.repeats + 1):  # The first turn compiles.
        for rows in ROWS:
            for name, layers in models.items():
                used = layers[:PREFILL_LAYERS] if rows == max(ROWS) else layers
                start = clock()
                run(x, used, np.int32(rows)).block_until_ready()
                seconds[name, rows].append((clock() - start) / len(used))
    median = {key: np.median(times[1:]) for key, times in seconds.items()}
    decode = {name: sum(a.nbytes for a in jax.tree.leaves(models[name][0])) / median[name, 1] for name in models}

    print(backend.describe())
    print(f"{'':10}{'decode GB/s':>12}{'share':>7}" + "".join(f"{f'{rows} rows':>10}" for rows in ROWS[1:]))
    for name, layers in models.items():
        share = decode[name] / decode["int8" if layers[0].weights.bits == 8 else "int4"]
        rates = "".join(f"{2 * rows * np.prod(SHAPE) / median[name, rows] / 1e9:10.0f}" for rows in ROWS[1:])
        print(f"{name:10}{decode[name] / 1e9:12.1f}{share:7.0%}{rates}")


if __name__ == "__main__":
    main()
