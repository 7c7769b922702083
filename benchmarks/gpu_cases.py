"""The work that each GPU kernel is timed on: the shapes of Llama-3.1-8B, and Qwen3-30B-A3B's experts."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_engine.core.plan import PLAIN_ROW, ROW
from jax_engine.kernels.dispatch import sort_by_expert
from jax_engine.kernels.interface import Backend, Batch, Fusion, LogitEdits, Packed, SamplingOptions
from jax_engine.kernels.quantized import GROUP_MULTIPLE, Quantized
from jax_engine.kernels.xla.backend import XlaBackend

PAGE, SMALLEST_BUCKET = 16, 8
random = np.random.default_rng(0)


class Case(NamedTuple):
    """`call(backend, shared, layer, state)` gives a result and the new state. Every layer has its own last two."""

    name: str
    tiles: str  # the field of `GpuBackend` that it depends on
    call: Callable[[Backend, Any, Any, Any], tuple[jax.Array, Any]]
    shared: Any
    layer: Any
    state: Any
    bytes: float  # that one call has to read
    operations: float
    plain: "Case | None" = None  # the same product with bfloat16 weights
    target_share: float | None = None  # of the ceiling
    target_gain: float | None = None  # over `plain`


def normal(*shape: int, dtype: Any = jnp.float32) -> jax.Array:
    return jax.random.normal(jax.random.key(random.integers(2**31)), shape, dtype)


def size(tree: Any) -> int:
    return sum(leaf.nbytes for leaf in jax.tree.leaves(tree))


def packed(bits: int, inputs: int, outputs: tuple[int, ...], *experts: int) -> Packed:
    """Sixteen bits are bfloat16. Two outputs are a gate and what it gates."""
    outer = (*experts, sum(outputs))
    if bits == 16:
        weights = normal(*outer, inputs, dtype=jnp.bfloat16) * inputs**-0.5
    else:
        codes = jax.random.bits(jax.random.key(0), (*outer, inputs * bits // 8), jnp.uint8)
        scales = normal(*outer, inputs // GROUP_MULTIPLE, dtype=jnp.bfloat16) * (inputs**-0.5 / 2 ** (bits - 2))
        weights = Quantized(codes, scales, None, None, bits, GROUP_MULTIPLE, inputs)
    return Packed(weights, None, inputs, outputs, Fusion("silu", gated=True) if len(outputs) == 2 else Fusion())


def form(bits: int) -> str:
    return "bf16" if bits == 16 else f"int{bits}"


def dense(bits: int, rows: int, inputs: int, outputs: tuple[int, ...]) -> Case:
    def call(backend: Backend, live: jax.Array, layer: Any, _: None) -> tuple[jax.Array, None]:
        return backend.linear(*layer, live)[0], None

    layer = normal(rows, inputs), packed(bits, inputs, outputs)
    name, operations = f"{form(bits)} {inputs} x {sum(outputs)}, {rows} rows", 2 * rows * inputs * sum(outputs)
    plain = None if bits == 16 else dense(16, rows, inputs, outputs)
    case = Case(name, "linear_tiles", call, jnp.int32(rows), layer, None, size(layer), operations, plain)
    return case._replace(target_gain=3 if bits == 4 and rows <= 16 else None)


def experts(bits: int, tokens: int, count: int, top: int, inputs: int, inner: int) -> Case:
    def call(backend: Backend, _: None, layer: Any, __: None) -> tuple[jax.Array, None]:
        return backend.grouped_linear(*layer), None

    choices = random.random((tokens, count)).argsort()[:, :top].astype(np.int32)
    dispatch, _ = jax.jit(sort_by_expert, static_argnums=1)(choices, count, np.int32(tokens))
    layer = normal(tokens, inputs), packed(bits, inputs, (inner, inner), count), dispatch
    read, operations = size(layer[1]) * len(np.unique(choices)) / count, 4 * choices.size * inputs * inner
    return Case(f"{form(bits)} experts, {tokens} tokens", "linear_tiles", call, None, layer, None, read, operations)


def attention(sequences: int, new: int, length: int, heads: int, kv_heads: int, head_size: int) -> Case:
    """The call includes RoPE and the write."""
    live, pages = sequences * new, length // PAGE
    tokens, positions = max(live, SMALLEST_BUCKET), np.tile(np.arange(length - new, length), sequences)

    def call(backend: Backend, shared: Any, layer: Any, pool: jax.Array) -> tuple[jax.Array, jax.Array]:
        rotation, batch = shared
        attended, pool = backend.attend(*layer, rotation, pool, batch, head_size**-0.5, length)
        return attended[:live], pool

    table = 1 + random.permutation(sequences * pages).reshape(sequences, pages)
    parts = np.pad(positions, (0, tokens - live)), np.arange(sequences + 1) * new, table
    shared = normal(tokens, 2, head_size // 2) * 0.7, Batch(*(jnp.asarray(part, jnp.int32) for part in parts))
    layer = tuple(normal(tokens, count, head_size) for count in (heads, kv_heads, kv_heads))
    shape = XlaBackend().pool_shape(1 + sequences * pages, kv_heads, PAGE, head_size, jnp.bfloat16)
    pool = normal(*shape.shape, dtype=jnp.bfloat16).view(shape.dtype)
    name, operations = f"attention, {sequences} x {new} at {length}", 4 * heads * head_size * int((positions + 1).sum())
    case = Case(name, "attention_tiles", call, shared, layer, pool, pool.nbytes, operations)
    return case._replace(target_share=0.85 if new == 1 else None)


def sampling(name: str, rows: int, vocabulary: int, **fields: float) -> Case:
    def call(backend: Backend, shared: Any, logits: jax.Array, _: None) -> tuple[jax.Array, None]:
        return backend.sample(logits, *shared, 20, False).tokens, None

    row = {field: PLAIN_ROW[field][0] for field in ROW.names} | fields
    options = SamplingOptions(**{field: jnp.full(rows, value, ROW[field]) for field, value in row.items()})
    nothing, everything = jnp.zeros((rows, PAGE), jnp.int32), ~jnp.zeros((rows, vocabulary // 32), jnp.uint32)
    shared = options, LogitEdits(everything, nothing, nothing.astype(jnp.float32), nothing, nothing), jnp.int32(rows)
    logits = normal(rows, vocabulary) * 3
    return Case(f"sample, {rows} {name}", "sample_tiles", call, shared, logits, None, logits.nbytes, 0)


def all_cases(smoke: bool) -> list[Callable[[], Case]]:
    """Each is made only in its turn, since they do not all fit on the card together."""
    filters = {"temperature": 0.7, "top_k": 1000, "top_p": 0.9}
    if smoke:
        return [
            partial(attention, 2, 1, 64, 4, 2, 16),
            partial(dense, 4, 16, 64, (32, 32)),
            partial(experts, 8, 4, 4, 2, 64, 16),
            partial(sampling, "top-k and top-p", 2, 2048, **filters),
        ]
    heads, up, down, mixture = (32, 8, 128), (4096, (14336, 14336)), (14336, (4096,)), (128, 8, 2048, 768)
    return [
        *(partial(attention, *shape, *heads) for shape in ((64, 1, 2048), (1, 1, 32768), (1, 4096, 4096))),
        *(partial(dense, *shape) for shape in ((4, 16, *up), (4, 16, *down), (8, 16, *up), (4, 4096, *up))),
        *(partial(experts, *shape, *mixture) for shape in ((4, 8), (4, 4096), (16, 8))),
        partial(sampling, "greedy", 128, 128256),
        partial(sampling, "top-k and top-p", 128, 128256, **filters),
    ]
