"""Computes how evenly the native kernels split a step among many threads, and counts the step's barriers.

    python -m benchmarks.cpu.splits [--threads 16 64] [--weights int4] [--kernels]

Nothing is timed, so it needs only one core. The real kernels cut their work into tasks, each task's instructions are
counted, and the tasks are dealt out as the thread pool would deal them. A figure is one thread's instructions, divided
by those on the longest path and by the threads: 100% is a perfect split. It leaves out the memory's rate, what a
barrier costs, and the work of XLA and Python between kernels.
"""

import argparse
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.cpu.task_counts import INSTRUCTION_SET, TaskCounter
from jax_engine.core.plan import PLAIN_ROW, ROW
from jax_engine.kernels.cpu.backend import CpuBackend
from jax_engine.kernels.interface import Batch, Fusion, LogitEdits, Matrices, Normalization, Packed, SamplingOptions
from jax_engine.weights.quantization.quantize import blank
from jax_engine.weights.quantization.recipe import BITS, Recipe

PAGE = 16
SMALLEST_BUCKET = 32
SAMPLING = {"temperature": 0.7, "top_p": 0.9}


class Model(NamedTuple):
    """A decoder's sizes."""

    layers: int
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    experts: int = 0
    top: int = 1
    has_head_norms: bool = False


MODELS = {
    "SmolLM2-360M": Model(32, 960, 2560, 15, 5, 64, 49152),
    "Granite-1B-A400M": Model(24, 1024, 512, 16, 8, 64, 49155, experts=32, top=8),
    "Llama-3.1-8B": Model(32, 4096, 14336, 32, 8, 128, 128256),
    "Qwen3-30B-A3B": Model(48, 2048, 768, 32, 4, 128, 151936, experts=128, top=8, has_head_norms=True),
}


class Step(NamedTuple):
    """Each sequence computes its last `new` tokens of `length`."""

    sequences: int
    new: int
    length: int

    @property
    def tokens(self) -> int:
        return self.sequences * self.new


STEPS = {
    "1 at 128": Step(1, 1, 128),
    "1 at 8192": Step(1, 1, 8192),
    "32 at 128": Step(32, 1, 128),
    "32 at 8192": Step(32, 1, 8192),
    "prefill 512": Step(1, 512, 512),
}


class Call(NamedTuple):
    """A kernel's call, and how often a step makes it. `run` takes the back end."""

    kernel: str
    times: int
    run: Callable[[CpuBackend], object]


ONE_THREAD = CpuBackend(INSTRUCTION_SET, 1)


def zeros(shapes: object) -> object:
    return jax.tree.map(lambda shape: jnp.zeros(shape.shape, shape.dtype), shapes)


@cache
def noise(*shape: int) -> jax.Array:
    return jnp.asarray(np.random.default_rng(0).standard_normal(shape, np.float32))


def packed(weights: str, inputs: int, outputs: tuple[int, ...], gated: bool = False, experts: int = 0) -> Packed:
    def pack() -> Packed:
        shapes = [(width, inputs) for width in outputs]
        parts = [blank(s, Recipe(BITS[weights], None)) if weights in BITS else jnp.zeros(s, weights) for s in shapes]
        return ONE_THREAD.pack(Matrices(tuple(parts), (), Fusion("silu", gated=True) if gated else Fusion()))

    return zeros(jax.eval_shape(jax.vmap(pack, axis_size=experts) if experts else pack))


def method(name: str, *arguments: object) -> Callable[[CpuBackend], object]:
    return lambda backend: getattr(backend, name)(*arguments)


def attention(model: Model, step: Step, rows: int) -> Callable[[CpuBackend], object]:
    """The sequences share their pages, which changes no count."""
    pages = step.length // PAGE
    pool = zeros(ONE_THREAD.pool_shape(pages, model.kv_heads, PAGE, model.head_size, jnp.bfloat16))
    positions = np.resize(np.arange(step.length - step.new, step.length), rows)
    table = np.tile(np.arange(pages), (step.sequences, 1))
    batch = Batch(*(jnp.asarray(part) for part in (positions, np.arange(step.sequences + 1) * step.new, table)))
    queries = noise(rows, model.heads, model.head_size)
    keys = noise(rows, model.kv_heads, model.head_size)
    return method("attend", queries, keys, keys, noise(rows, 2, model.head_size // 2), pool, batch, 0.1, step.length)


def sampler(vocabulary: int, rows: int) -> Callable[[CpuBackend], object]:
    options = SamplingOptions(*(jnp.full(rows, SAMPLING.get(f, PLAIN_ROW[f][0]), ROW[f]) for f in ROW.names))
    nothing = jnp.zeros((rows, 1), jnp.int32)
    everything = ~jnp.zeros((rows, -(-vocabulary // 32)), jnp.uint32)
    edits = LogitEdits(everything, nothing, nothing.astype(jnp.float32), nothing, nothing)
    return method("sample", noise(rows, vocabulary) * 3, options, edits, jnp.int32(rows), 20, False)


def calls(model: Model, step: Step, weights: str) -> Iterator[Call]:
    """Tokens choose their experts at random."""
    rows = max(step.tokens, SMALLEST_BUCKET)
    live = jnp.int32(step.tokens)
    layers, width = model.layers, model.width
    matrix = partial(packed, weights)

    def norm(*shape: int, has_update: bool = False) -> Callable[[CpuBackend], object]:
        inputs = noise(rows, *shape)
        return method("norm", inputs, inputs if has_update else None, noise(shape[-1]), None, Normalization(1e-6), live)

    def linear(matrices: Packed) -> Callable[[CpuBackend], object]:
        return method("linear", noise(rows, matrices.inputs), matrices, live)

    yield Call("norms", 2 * layers + 1, norm(width, has_update=True))
    for heads in (model.heads, model.kv_heads) if model.has_head_norms else ():
        yield Call("norms", layers, norm(heads, model.head_size))
    queries, keys = (heads * model.head_size for heads in (model.heads, model.kv_heads))
    yield Call("projections", layers, linear(matrix(width, (queries, keys, keys))))
    yield Call("attention", layers, attention(model, step, rows))
    yield Call("projections", layers, linear(matrix(queries, (width,))))
    up = matrix(width, (model.mlp_width,) * 2, gated=True, experts=model.experts)
    down = matrix(model.mlp_width, (width,), experts=model.experts)
    if model.experts:
        choice = noise(rows, model.experts), model.top, True, 0, model.experts, live
        _, gains, dispatch, served = jax.block_until_ready(ONE_THREAD.route_and_sort(*choice))
        yield Call("routing", layers, linear(packed("bfloat16", width, (model.experts,))))
        yield Call("routing", layers, method("route_and_sort", *choice))
        yield Call("mlp", layers, method("grouped_linear", noise(rows, width), up, dispatch))
        yield Call("mlp", layers, method("grouped_linear", noise(rows * model.top, model.mlp_width), down, dispatch))
        yield Call("routing", layers, method("combine", noise(rows, model.top, width), gains, served, live))
    else:
        yield Call("mlp", layers, linear(up))
        yield Call("mlp", layers, linear(down))
    head = matrix(width, (model.vocabulary,))
    yield Call("head", 1, method("linear", noise(step.sequences, width), head, jnp.int32(step.sequences)))
    yield Call("sampler", 1, sampler(model.vocabulary, step.sequences))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--threads", type=int, nargs="+", default=[16, 64])
    parser.add_argument("--weights", choices=["bfloat16", *BITS], default="bfloat16")
    parser.add_argument("--models", choices=MODELS, nargs="+", default=MODELS)
    parser.add_argument("--kernels", action="store_true", help="also print each kernel's figures")
    arguments = parser.parse_args()
    counter = TaskCounter()
    print(
        f"{'':44}" + "".join(f"{f'{threads} threads':>12}{'path':>11}{'barriers':>9}" for threads in arguments.threads)
    )
    for name in arguments.models:
        for title, step in STEPS.items():
            paths, barriers = ({threads: Counter() for threads in (1, *arguments.threads)} for _ in range(2))
            for call in calls(MODELS[name], step, arguments.weights):
                for threads in paths:
                    count = counter.count(partial(call.run, CpuBackend(INSTRUCTION_SET, threads)))
                    for part in ("step", call.kernel):
                        paths[threads][part] += call.times * count.path
                        barriers[threads][part] += call.times * count.barriers
            for part in paths[1] if arguments.kernels else ["step"]:
                line = f"{name:18}{title:13}{part:13}"
                for threads in arguments.threads:
                    path = paths[threads][part]
                    line += f"{paths[1][part] / path / threads:12.0%}{path / 1e6:10.2f}M{barriers[threads][part]:9}"
                print(line, flush=True)


if __name__ == "__main__":
    main()
