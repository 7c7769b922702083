"""The Python side of the native CPU kernels. native/ffi.cpp receives each call."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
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
from jax_engine.kernels.cpu.panels import BLOCK
from jax_engine.kernels.interface import (
    Activation,
    Batch,
    Dispatch,
    LogitEdits,
    Matrices,
    Normalization,
    Packed,
    Samples,
    SamplingOptions,
    SigmoidRouter,
)
from jax_engine.kernels.quantized import GROUP_MULTIPLE, Quantized
from jax_engine.kernels.xla import routing
from jax_engine.kernels.xla.backend import XlaBackend

_MAX_HEAD_SIZE = 512  # kMaxHeadSize in native/pages.h


def _like(array: Array | np.ndarray) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, array.dtype)


def _optional(array: Array | None, dtype: DTypeLike = np.float32) -> Array | np.ndarray:
    """An FFI call has a fixed list of operands, so an absent one is passed as an empty array."""
    return np.zeros(0, dtype) if array is None else array


@dataclass(frozen=True)
class CpuBackend(XlaBackend):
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

    def _allocate(self, shape: jax.ShapeDtypeStruct, contents: Array | np.ndarray) -> Array:
        """Returns a new array that starts with `contents`, in huge pages where the system has them."""
        return self._kernel("allocate", [shape], vmap_method="expand_dims")(contents)[0]

    def quantize(self, weights: Array, peak_codes: Array, bits: int) -> tuple[Array, Array]:
        rows, columns = weights.shape
        results = [jax.ShapeDtypeStruct((rows, columns * bits // 8), jnp.uint8)]
        results += [jax.ShapeDtypeStruct((rows, columns // GROUP_MULTIPLE), jnp.float32)]
        codes, scales = self._kernel("quantize", results)(weights, peak_codes, bits=np.int32(bits))
        return codes, scales

    def pack(self, matrices: Matrices) -> Packed:
        packed = panels.pack(matrices)
        weights = jax.tree.map(lambda array: self._allocate(_like(array), array), packed.weights)
        return replace(packed, weights=weights)

    def unpack(self, packed: Packed) -> Matrices:
        return panels.unpack(packed)

    def embed(self, tokens: Array, table: Packed) -> Array:
        return panels.embed(tokens, table)

    def linear(self, inputs: Array, packed: Packed, live: Array) -> tuple[Array, ...]:
        return tuple(self._multiply(inputs, packed, len(inputs), None, live))

    def grouped_linear(self, inputs: Array, experts: Packed, dispatch: Dispatch) -> Array:
        (outputs,) = self._multiply(inputs, experts, len(dispatch.rows), dispatch.rows, dispatch.counts)
        return outputs

    def _multiply(
        self, inputs: Array, packed: Packed, rows: int, sorted_rows: Array | None, counts: Array
    ) -> Sequence[Array]:
        """A dense product is a grouped one with a single expert, whose count is the number of live rows."""
        fusion = packed.fusion
        if fusion.activation not in ("none", "silu", "gelu_tanh"):
            raise ValueError(f"the CPU kernels lack the activation {fusion.activation}; use kernel_backend='xla'")
        weights = packed.weights
        widths = packed.outputs[:1] if fusion.gated else packed.outputs
        kernel = self._kernel("linear", [jax.ShapeDtypeStruct((rows, width), jnp.float32) for width in widths])
        if isinstance(weights, Quantized):
            values = weights.codes
            scales, zeros, order = weights.scales, weights.zeros, weights.order
            bits = weights.bits
            group = weights.group
        else:
            values = weights
            scales = zeros = order = None
            bits = 32 if weights.dtype == jnp.float32 else 16
            group = 0
        return kernel(
            counts,
            _optional(sorted_rows, np.int32),
            inputs,
            values,
            _optional(scales),
            _optional(zeros, np.uint8),
            _optional(order, np.int32),
            _optional(packed.bias),
            bits=np.int32(bits),
            group=np.int32(group),
            activation=np.int32(get_args(Activation).index(fusion.activation)),
            gated=fusion.gated,
        )

    def route(
        self, logits: Array, top: int, renormalized: bool, live: Array, sigmoid: SigmoidRouter | None = None
    ) -> tuple[Array, Array]:
        if sigmoid is not None:
            return routing.route(logits, top, renormalized, sigmoid)
        results = [jax.ShapeDtypeStruct((len(logits), top), dtype) for dtype in (jnp.int32, jnp.float32)]
        choices, weights = self._kernel("route", results)(live, logits, renormalized=renormalized)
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

    def pool_shape(
        self, pages: int, kv_heads: int, page_size: int, head_size: int, dtype: DTypeLike
    ) -> jax.ShapeDtypeStruct:
        if head_size > _MAX_HEAD_SIZE:
            raise ValueError(f"the CPU kernels take head_dim up to {_MAX_HEAD_SIZE}; use kernel_backend='xla'")
        # native/pages.h describes this layout. A 32-bit word holds two bfloat16 values.
        words, stored = (BLOCK // 2, jnp.uint32) if dtype == jnp.bfloat16 else (BLOCK, jnp.float32)
        return jax.ShapeDtypeStruct(
            (pages, kv_heads, page_size // BLOCK, 2, -(-head_size // BLOCK), words, BLOCK), stored
        )

    def new_pool(self, shape: jax.ShapeDtypeStruct) -> Array:
        return self._allocate(shape, _optional(None))

    def attend(
        self,
        queries: Array,
        keys: Array | None,
        values: Array | None,
        rotation: Array,
        pool: Array,
        batch: Batch,
        scale: float,
        window: int,
        sinks: Array | None = None,
    ) -> tuple[Array, Array]:
        if keys is None or sinks is not None or 2 * rotation.shape[2] < queries.shape[2]:
            raise ValueError("the CPU kernels lack shared pools, sinks and partial RoPE; use kernel_backend='xla'")
        kernel = self._kernel("attend", [_like(queries), _like(pool)], input_output_aliases={0: 1})
        outputs, pool = kernel(
            pool, queries, keys, values, rotation, *batch, scale=np.float32(scale), window=np.int32(window)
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
