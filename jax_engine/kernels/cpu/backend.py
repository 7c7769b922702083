"""The Python side of the native CPU kernels. native/ffi.cpp receives each call."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jax_engine.kernels.cpu import panels
from jax_engine.kernels.cpu.allowance import usable_cores
from jax_engine.kernels.cpu.library import supported_instruction_sets
from jax_engine.kernels.cpu.panels import BLOCK, PANEL
from jax_engine.kernels.interface import (
    Activation,
    Addends,
    Backend,
    Batch,
    ConvolutionActivation,
    Dispatch,
    LogitEdits,
    Matrices,
    Normalization,
    Packed,
    PartialAttention,
    Recurrence,
    RecurrenceWeights,
    Samples,
    SamplingOptions,
    SigmoidRouter,
    StateBatch,
)
from jax_engine.kernels.quantized import GROUP_MULTIPLE, TABLES, Quantized
from jax_engine.kernels.quantized_pool import Pool, PoolShape, QuantizedPool, is_quantized

_MAX_HEAD_SIZE = 576  # kMaxHeadSize in native/pages.h
# PoolType in native/calls.h. A pool of bfloat16 is typed uint32.
_POOL_TYPES = ("float32", "uint32", "float8_e4m3fn", "float8_e5m2", "int8")


def _like(array: Array | np.ndarray) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, array.dtype)


def _optional(array: Array | None, dtype: DTypeLike = np.float32) -> Array | np.ndarray:
    """An FFI call has a fixed list of operands, so an absent one is passed as an empty array."""
    return np.zeros(0, dtype) if array is None else array


def _float32(weight: Array | None) -> Array | np.ndarray:
    """A small weight as an operand. It may be absent, or stored in a narrower type."""
    return _optional(weight).astype(np.float32)


def _activation_code(activation: Activation) -> np.int32:
    return np.int32(get_args(Activation).index(activation))


def _strips(pages: int, kv_heads: int, page_size: int, parts: int, size: int, dtype: DTypeLike) -> PoolShape:
    """The layout that native/pages.h describes. `parts` is 2 for keys and values, or 1 for latent keys alone."""
    if size > _MAX_HEAD_SIZE:
        raise ValueError(f"the CPU kernels take head_dim up to {_MAX_HEAD_SIZE}; use kernel_backend='xla'")
    strips = (pages, kv_heads, page_size // BLOCK, parts)
    blocks = -(-size // BLOCK)
    if dtype == jnp.int8 and parts != 2:
        raise ValueError("the CPU kernels have no int8 pool for latent attention")
    if is_quantized(dtype):
        return QuantizedPool.of_shapes((*strips, blocks, BLOCK, BLOCK), (*strips, BLOCK), dtype)
    # A 32-bit word holds two bfloat16 values.
    words, stored = (BLOCK // 2, jnp.uint32) if dtype == jnp.bfloat16 else (BLOCK, jnp.float32)
    return jax.ShapeDtypeStruct((*strips, blocks, words, BLOCK), stored)


def _expect_shape(name: str, array: Array | None, shape: tuple[int, ...]) -> None:
    """The kernels take each size from one operand, and would run past the end of another that disagrees."""
    if array is not None and array.shape != shape:
        raise ValueError(f"{name} has shape {array.shape}, but the other operands need {shape}")


def _batch_operands(batch: Batch) -> tuple[Array | np.ndarray, ...]:
    _expect_shape("horizons", batch.horizons, batch.positions.shape)
    return batch.positions, batch.starts, batch.page_table, _optional(batch.horizons, np.int32)


def _weight_arguments(weights: Array | Quantized) -> tuple[list[Array | np.ndarray], dict[str, Any]]:
    """The operands and attributes that describe packed weights to `linear` in native/ffi.cpp."""
    if not isinstance(weights, Quantized):
        weights = Quantized(weights, None, None, None, 32 if weights.dtype == jnp.float32 else 16, 0, 0)
    scales = (weights.scales, weights.offsets, weights.coarse_scales, weights.coarse_offsets)
    operands = [weights.codes, np.array(TABLES.get(weights.encoding, ()), np.int8), *map(_optional, scales)]
    operands += [_optional(weights.zeros, np.uint8), _optional(weights.order, np.int32)]
    sizes = {name: np.int32(getattr(weights, name)) for name in ("bits", "group", "coarse_group")}
    return operands, {**sizes, "floats": weights.bits > 8 or weights.encoding == "fp8"}


def _addend_arguments(addends: Addends | None, rows: int, outputs: tuple[int, ...]) -> tuple[list[Any], dict[str, Any]]:
    if addends is None:
        return [], {"rank": np.int32(0), "first_matrix": np.int32(0)}
    rank = addends.stacks[0].inputs
    _expect_shape("the choices", addends.choices, (rows,))
    _expect_shape("narrow", addends.narrow, (rows, max(addends.narrow.shape[1], (addends.first + len(outputs)) * rank)))
    if [(stack.inputs, *stack.outputs) for stack in addends.stacks] != [(rank, width) for width in outputs]:
        raise ValueError(f"the addends' stacks must have one rank, and the widths {outputs}")
    operands = [addends.choices, addends.narrow, *(stack.weights for stack in addends.stacks)]
    return operands, {"rank": np.int32(rank), "first_matrix": np.int32(addends.first)}


@dataclass(frozen=True)
class CpuBackend(Backend):
    """The C++ kernels, on one instruction set and with at most `threads` threads."""

    instruction_set: str
    threads: int

    name = "cpu"
    padding_is_free = True

    @classmethod
    def from_environment(cls) -> "CpuBackend":
        """Uses the fastest instruction set and every usable core, unless an environment variable overrides them."""
        supported = supported_instruction_sets()
        instruction_set = os.environ.get("JAX_ENGINE_CPU_ISA") or supported[-1]
        if instruction_set not in supported:
            raise ValueError(f"JAX_ENGINE_CPU_ISA is {instruction_set!r}, but this processor runs {supported}")
        threads = os.environ.get("JAX_ENGINE_CPU_THREADS") or str(min(usable_cores(), 256))
        if not threads.isdecimal() or not 1 <= int(threads) <= 256:
            raise ValueError(f"JAX_ENGINE_CPU_THREADS must be an integer from 1 to 256, not {threads!r}")
        return cls(instruction_set, int(threads))

    def describe(self) -> str:
        return f"cpu ({self.instruction_set}, {self.threads} threads)"

    def _kernel(
        self, name: str, results: Sequence[jax.ShapeDtypeStruct], **options: Any
    ) -> Callable[..., Sequence[Array]]:
        call = jax.ffi.ffi_call(f"jax_engine_{name}", results, **options)
        return partial(call, instruction_set=self.instruction_set, threads=np.int32(self.threads))

    def quantize(self, weights: Array, importance: Array, peak_codes: Array, bits: int) -> tuple[Array, Array]:
        rows, columns = weights.shape
        _expect_shape("importance", importance, (columns,))
        weights = weights if weights.dtype == jnp.bfloat16 else weights.astype(jnp.float32)
        results = [jax.ShapeDtypeStruct((rows, columns * bits // 8), jnp.uint8)]
        results += [jax.ShapeDtypeStruct((rows, columns // GROUP_MULTIPLE), jnp.float32)]
        codes, scales = self._kernel("quantize", results)(weights, importance, peak_codes, bits=np.int32(bits))
        return codes, scales

    def pack(self, matrices: Matrices) -> Packed:
        return panels.pack(matrices, partial(self._kernel, "pack", vmap_method="broadcast_all"))

    def unpack(self, packed: Packed) -> Matrices:
        return panels.unpack(packed)

    def embed(self, tokens: Array, table: Packed) -> Array:
        return panels.embed(tokens, table)

    def linear(self, inputs: Array, packed: Packed, live: Array) -> tuple[Array, ...]:
        return tuple(self._multiply(inputs, packed, len(inputs), None, live))

    def adapted_linear(
        self, inputs: Array, packed: Packed, rows: Dispatch | Array, addends: Addends
    ) -> tuple[Array, ...]:
        if isinstance(rows, Dispatch):
            return tuple(self._multiply(inputs, packed, len(rows.rows), rows.rows, rows.counts, addends))
        return tuple(self._multiply(inputs, packed, len(inputs), None, rows, addends))

    def grouped_linear(self, inputs: Array, experts: Packed, dispatch: Dispatch) -> Array:
        (outputs,) = self._multiply(inputs, experts, len(dispatch.rows), dispatch.rows, dispatch.counts)
        return outputs

    def _multiply(
        self,
        inputs: Array,
        packed: Packed,
        rows: int,
        sorted_rows: Array | None,
        counts: Array,
        addends: Addends | None = None,
    ) -> Sequence[Array]:
        """A dense product is a grouped one with a single expert, whose count is the number of live rows."""
        fusion = packed.fusion
        widths = packed.outputs[:1] if fusion.gated else packed.outputs
        kernel = self._kernel("linear", [jax.ShapeDtypeStruct((rows, width), jnp.float32) for width in widths])
        operands, attributes = _weight_arguments(packed.weights)
        operands = [counts, _optional(sorted_rows, np.int32), inputs, *operands, _optional(packed.bias)]
        addend_operands, addend_attributes = _addend_arguments(addends, rows, packed.outputs)
        return kernel(
            *operands,
            *addend_operands,
            **attributes,
            **addend_attributes,
            activation=_activation_code(fusion.activation),
            limit=np.float32(fusion.limit),
            gated=fusion.gated,
        )

    def route(
        self, logits: Array, top: int, renormalized: bool, live: Array, sigmoid: SigmoidRouter | None = None
    ) -> tuple[Array, Array]:
        bias = None if sigmoid is None else sigmoid.bias
        _expect_shape("the router's bias", bias, logits.shape[1:])
        results = [jax.ShapeDtypeStruct((len(logits), top), dtype) for dtype in (jnp.int32, jnp.float32)]
        choices, weights = self._kernel("route", results)(
            live,
            logits,
            _float32(bias),
            renormalized=renormalized,
            groups=np.int32(1 if sigmoid is None else sigmoid.groups),
            top_groups=np.int32(1 if sigmoid is None else sigmoid.top_groups),
        )
        return choices, weights

    def sort_by_expert(self, choices: Array, experts: int, live: Array) -> tuple[Dispatch, Array]:
        results = [jax.ShapeDtypeStruct((size,), jnp.int32) for size in (choices.size, experts)]
        results += [jax.ShapeDtypeStruct(choices.shape, jnp.bool)]
        rows, counts, served = self._kernel("sort_by_expert", results)(live, choices)
        return Dispatch(rows, counts), served

    def combine(self, outputs: Array, weights: Array, served: Array, live: Array) -> Array:
        sums = jax.ShapeDtypeStruct(outputs.shape[::2], jnp.float32)
        return self._kernel("combine", [sums])(live, outputs, weights, served)[0]

    def norm(
        self, inputs: Array, update: Array | None, weight: Array, bias: Array | None, kind: Normalization, live: Array
    ) -> tuple[Array, Array]:
        normed, total = self._kernel("norm", [_like(inputs), _like(_optional(update))])(
            live,
            inputs,
            _optional(update),
            weight,
            _optional(bias),
            epsilon=np.float32(kind.epsilon),
            update_scale=np.float32(kind.update_scale),
            weight_offset=np.float32(kind.weight_offset),
            centred=kind.centred,
        )
        return normed, inputs if update is None else total

    def gated_norm(
        self, inputs: Array, gates: Array, weight: Array, epsilon: float, gate_first: bool, live: Array
    ) -> Array:
        _expect_shape("gates", gates, inputs.shape)
        _expect_shape("weight", weight, inputs.shape[1:])
        kernel = self._kernel("gated_norm", [_like(inputs)])
        return kernel(live, inputs, gates, _float32(weight), epsilon=np.float32(epsilon), gate_first=gate_first)[0]

    def pool_shape(self, pages: int, kv_heads: int, page_size: int, head_size: int, dtype: DTypeLike) -> PoolShape:
        return _strips(pages, kv_heads, page_size, 2, head_size, dtype)

    def new_pool(self, shape: jax.ShapeDtypeStruct) -> Array:
        """The pool is in huge pages where the system has them, and is not cleared."""
        return self._kernel("allocate", [shape])()[0]

    def attend(
        self,
        queries: Array,
        keys: Array | None,
        values: Array | None,
        rotation: Array,
        pool: Pool,
        batch: Batch,
        scale: float,
        window: int,
        sinks: Array | None = None,
    ) -> tuple[Array, Pool]:
        _expect_shape("sinks", sinks, queries.shape[1:2])
        operands = (queries, _optional(keys), _optional(values), rotation, _float32(sinks), *_batch_operands(batch))
        return self._attend(_like(queries), operands, pool, scale, window)

    def _attend(
        self, outputs: jax.ShapeDtypeStruct, operands: Sequence[Any], pool: Pool, scale: float, window: int
    ) -> tuple[Array, Pool]:
        """The pool's arrays follow the other operands, and are updated in place."""
        arrays, structure = jax.tree.flatten(pool)
        aliases = {len(operands) + index: 1 + index for index in range(len(arrays))}
        kernel = self._kernel("attend", [outputs, *map(_like, arrays)], input_output_aliases=aliases)
        pool_type = np.int32(_POOL_TYPES.index(pool.dtype.name))
        attended, *arrays = kernel(
            *operands, *arrays, scale=np.float32(scale), window=np.int32(window), pool_type=pool_type
        )
        return attended, jax.tree.unflatten(structure, arrays)

    def attend_bidirectional(self, queries: Array, keys: Array, values: Array, starts: Array, scale: float) -> Array:
        _expect_shape("keys", keys, queries.shape)
        _expect_shape("values", values, queries.shape)
        kernel = self._kernel("attend_bidirectional", [_like(queries)])
        return kernel(queries, keys, values, starts, scale=np.float32(scale))[0]

    def attend_block(
        self, queries: Array, keys: Array, values: Array, live: Array, live_keys: Array, scale: float, dtype: DTypeLike
    ) -> PartialAttention:
        _expect_shape("keys", keys, queries.shape)
        _expect_shape("values", values, queries.shape)
        kernel = self._kernel("attend_block", [_like(queries), jax.ShapeDtypeStruct(queries.shape[:2], jnp.float32)])
        rounds = jnp.dtype(dtype) == jnp.bfloat16
        return PartialAttention(*kernel(queries, keys, values, live, live_keys, scale=np.float32(scale), rounds=rounds))

    def latent_pool_shape(self, pages: int, page_size: int, key_size: int, dtype: DTypeLike) -> PoolShape:
        return _strips(pages, 1, page_size, 1, key_size, dtype)

    def attend_latent(
        self, queries: Array, keys: Array, rotation: Array, pool: Pool, batch: Batch, scale: float
    ) -> tuple[Array, Pool]:
        tokens, heads, key_size = queries.shape
        _expect_shape("keys", keys, (tokens, key_size))
        latents = jax.ShapeDtypeStruct((tokens, heads, key_size - 2 * rotation.shape[2]), jnp.float32)
        operands = (queries, keys, _optional(None), rotation, _optional(None), *_batch_operands(batch))
        window = batch.page_table.shape[1] * pool.shape[2] * BLOCK
        return self._attend(latents, operands, pool, scale, window)

    def convolution_pool_shape(self, slots: int, channels: int, taps: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((slots, taps - 1, channels), jnp.float32)

    def convolve(
        self,
        inputs: tuple[Array, ...],
        weights: tuple[Array, ...],
        biases: tuple[Array, ...],
        activation: ConvolutionActivation,
        pool: Array,
        batch: StateBatch,
    ) -> tuple[tuple[Array, ...], Array]:
        taps = weights[0].shape[1]
        channels = sum(len(weight) for weight in weights)
        _expect_shape("the pool", pool, self.convolution_pool_shape(len(pool), channels, taps).shape)
        operands: list[Array | np.ndarray] = []
        for part, weight, bias in zip(inputs, weights, biases or [None] * len(inputs), strict=True):
            _expect_shape("a weight", weight, (part.shape[1], taps))
            _expect_shape("a bias", bias, part.shape[1:])
            _expect_shape("writes", batch.writes, part.shape[:1])
            operands += [part, _float32(weight), _float32(bias)]
        kernel = self._kernel("convolve", [_like(pool), *map(_like, inputs)], input_output_aliases={0: 0})
        pool, *outputs = kernel(pool, *batch, *operands, activation=_activation_code(activation))
        return tuple(outputs), pool

    def recurrence_pool_shape(self, slots: int, heads: int, key_size: int, value_size: int) -> jax.ShapeDtypeStruct:
        # native/recurrence.h describes this layout.
        return jax.ShapeDtypeStruct((slots, heads, -(-value_size // PANEL), key_size, PANEL), jnp.float32)

    def recur(
        self,
        queries: Array,
        keys: Array,
        values: Array,
        steps: Array,
        strengths: Array | None,
        weights: RecurrenceWeights,
        kind: Recurrence,
        pool: Array,
        batch: StateBatch,
    ) -> tuple[Array, Array]:
        kind.check(strengths, weights)
        tokens, heads, value_size = values.shape
        _, key_heads, key_size = keys.shape
        if heads % key_heads:
            raise ValueError(f"{heads} value heads cannot share {key_heads} key heads evenly")
        _expect_shape("the pool", pool, self.recurrence_pool_shape(len(pool), heads, key_size, value_size).shape)
        _expect_shape("queries", queries, keys.shape)
        _expect_shape("steps", steps, (tokens, heads))
        _expect_shape("strengths", strengths, (tokens, heads))
        _expect_shape("writes", batch.writes, (tokens,))
        for name, weight in weights._asdict().items():
            _expect_shape(name, weight, (heads,))
        kernel = self._kernel("recur", [_like(pool), _like(values)], input_output_aliases={0: 0})
        pool, outputs = kernel(
            pool, *batch, queries, keys, values, steps, _optional(strengths), *map(_float32, weights)
        )
        return outputs, pool

    def sample(
        self,
        logits: Array,
        options: SamplingOptions,
        edits: LogitEdits,
        live: Array,
        top_count: int,
        processed_logprobs: bool,
    ) -> Samples:
        rows = len(logits)
        results = [jax.ShapeDtypeStruct((rows,), dtype) for dtype in (jnp.int32, jnp.bool, jnp.float32, jnp.int32)]
        results += [jax.ShapeDtypeStruct((rows, top_count), dtype) for dtype in (jnp.int32, jnp.float32)]
        # Each row becomes one `SamplingOptions` struct of native/calls.h.
        structs = jnp.stack([lax.bitcast_convert_type(field, jnp.int32) for field in options], axis=1)
        kernel = self._kernel("sample", results)
        return Samples(*kernel(live, logits, structs, *edits, processed_logprobs=processed_logprobs))
