"""Times each native kernel at SmolLM2-360M's shapes, and prints its share of this machine's ceiling.

    python -m benchmarks.cpu.kernels [--weights int4]

At the ceiling, a kernel takes the longer of two times: its bytes at the read rate, and its operations at the
multiply-add rate. Both rates are measured again before each run, since they change by the second on a shared machine.
Each kernel runs over as many distinct layers as the model has, so its data comes from memory as it does in a step.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.cpu.ceilings import Ceilings
from jax_engine.core.plan import PLAIN_ROW, ROW
from jax_engine.kernels.cpu.backend import CpuBackend
from jax_engine.kernels.interface import Batch, Fusion, LogitEdits, Matrices, Normalization, SamplingOptions
from jax_engine.weights.quantization.quantize import quantize

LAYERS = 32
WIDTH = 960
MLP_WIDTH = 2560
HEADS = 15
KV_HEADS = 5
HEAD_SIZE = 64
VOCABULARY = 49152
PAGE = 16
BITS = {"int8": 8, "int4": 4}
random = np.random.default_rng(0)


class Work(NamedTuple):
    """One row of the results: a function to time, and the least bytes and operations that it needs."""

    name: str
    run: Callable[[], object]
    bytes: float
    operations: float


def normal(*shape: int) -> jax.Array:
    return jnp.asarray(random.standard_normal(shape, np.float32))


def linears(backend: CpuBackend, weights: str) -> Iterator[Work]:
    def matrices(inputs: int, outputs: int, count: int = 1) -> Matrices:
        values = np.asarray(normal(outputs, inputs)) * inputs**-0.5
        weight = quantize(values, BITS[weights], backend) if weights in BITS else jnp.asarray(values, weights)
        return Matrices((weight,) * count, (), Fusion("silu", gated=True) if count == 2 else Fusion())

    pair = (matrices(WIDTH, MLP_WIDTH, 2), matrices(MLP_WIDTH, WIDTH))
    pack = jax.jit(backend.pack)
    layers = [pack(projection) for _ in range(LAYERS) for projection in pair]
    size = sum(leaf.nbytes for leaf in jax.tree.leaves(layers))

    @jax.jit
    def run(x: jax.Array, layers: list) -> jax.Array:
        for packed in layers:
            (x,) = backend.linear(x, packed, jnp.int32(len(x)))
        return x

    for rows in (1, 8, 32, 512):
        x = normal(rows, WIDTH)
        yield Work(f"linear, {rows} rows", lambda x=x: run(x, layers), size, 2 * rows * LAYERS * 3 * WIDTH * MLP_WIDTH)


def attention(backend: CpuBackend, dtype: str, sequences: int, new: int, length: int) -> Work:
    pages = length // PAGE
    shape = backend.pool_shape(sequences * pages, KV_HEADS, PAGE, HEAD_SIZE, jnp.dtype(dtype))
    # They are allocated as the engine's are, and then written, since the system backs untouched memory with one page.
    allocate = jax.jit(lambda: backend.new_pool(shape))
    clear = jax.jit(jnp.zeros_like, donate_argnums=0, keep_unused=True)
    pools = [clear(allocate()) for _ in range(LAYERS)]
    positions = np.tile(np.arange(length - new, length), sequences)
    table = random.permutation(sequences * pages).reshape(sequences, pages)
    batch = Batch(*(jnp.asarray(part, jnp.int32) for part in (positions, np.arange(sequences + 1) * new, table)))
    queries = normal(len(positions), HEADS, HEAD_SIZE)
    keys = normal(len(positions), KV_HEADS, HEAD_SIZE)
    rotation = normal(len(positions), 2, HEAD_SIZE // 2)

    def layers(pools: list, x: jax.Array) -> tuple[list, jax.Array]:
        for layer in range(LAYERS):
            x, pools[layer] = backend.attend(x, keys, keys, rotation, pools[layer], batch, 0.125, length)
        return pools, x

    step = jax.jit(layers, donate_argnums=0)

    def run() -> jax.Array:
        pools[:], x = step(pools, queries)
        return x

    operations = 4 * LAYERS * HEADS * HEAD_SIZE * int((positions + 1).sum())
    return Work(f"attention, {sequences} x {new} at {length}", run, LAYERS * pools[0].nbytes, operations)


def norm(backend: CpuBackend, rows: int) -> Work:
    @jax.jit
    def run(x: jax.Array, update: jax.Array, weight: jax.Array) -> jax.Array:
        for _ in range(2 * LAYERS):
            update, x = backend.norm(x, update, weight, None, Normalization(1e-5), jnp.int32(rows))
        return update

    arrays = normal(rows, WIDTH), normal(rows, WIDTH), normal(WIDTH)
    return Work(f"norm, {rows} rows", lambda: run(*arrays), 2 * LAYERS * 4 * arrays[0].nbytes, 0)


def sampling(backend: CpuBackend, name: str, rows: int = 32, **fields: float) -> Work:
    options = SamplingOptions(
        *(jnp.full(rows, fields.get(field, PLAIN_ROW[field][0]), ROW[field]) for field in ROW.names)
    )
    nothing = jnp.zeros((rows, 1), jnp.int32)
    everything = ~jnp.zeros((rows, VOCABULARY // 32), jnp.uint32)
    edits = LogitEdits(everything, nothing, nothing.astype(jnp.float32), nothing, nothing)
    logits = normal(rows, VOCABULARY) * 3
    run = jax.jit(lambda *arrays: backend.sample(*arrays, jnp.int32(rows), 20, False))
    return Work(f"sample, {rows} {name}", lambda: run(logits, options, edits), logits.nbytes, 0)


def all_work(backend: CpuBackend, weights: str) -> Iterator[Work]:
    yield from linears(backend, weights)
    if weights in BITS:
        return  # The other kernels are the same as for floats.
    for shape in ((32, 1, 160), (1, 1, 4096), (4, 128, 128), (1, 512, 4096)):
        yield attention(backend, weights, *shape)
    yield norm(backend, 512)
    yield sampling(backend, "greedy")
    yield sampling(backend, "top-p, logprobs", temperature=0.7, top_p=0.9, wants_logprobs=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--weights", choices=["bfloat16", "float32", *BITS], default="bfloat16")
    parser.add_argument("--repeats", type=int, default=9)
    arguments = parser.parse_args()
    backend = CpuBackend.from_environment()
    ceilings = Ceilings(backend)
    print(f"{backend.describe()}, {arguments.weights}")
    print(f"{'':30}{'ms':>8}{'GB/s':>7}{'of':>5}{'GOP/s':>8}{'of':>6}{'share':>7}")
    for work in all_work(backend, arguments.weights):
        jax.block_until_ready(work.run())
        runs = []
        for _ in range(arguments.repeats):
            read = ceilings.bytes_per_second()
            multiply = ceilings.operations_per_second(arguments.weights)
            start = time.perf_counter()
            jax.block_until_ready(work.run())
            seconds = time.perf_counter() - start
            runs.append((seconds, read, multiply, max(work.bytes / read, work.operations / multiply) / seconds))
        seconds, read, multiply, share = map(statistics.median, zip(*runs, strict=True))
        rates = f"{work.bytes / seconds / 1e9:7.1f}{read / 1e9:5.0f}"
        rates += f"{work.operations / seconds / 1e9:8.0f}{multiply / 1e9:6.0f}"
        print(f"{work.name:30}{seconds * 1e3:8.2f}{rates}{share:7.0%}", flush=True)


if __name__ == "__main__":
    main()
