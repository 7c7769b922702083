"""Quantises a matrix as it loads: symmetric codes, with a bfloat16 scale for every 32 weights, found by search."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from jax_engine.kernels.interface import Backend
from jax_engine.kernels.quantized import GROUP_MULTIPLE, Quantized
from jax_engine.model.layers import Linear, Norm

_WEIGHTS_AT_ONCE = 2**20  # Few enough that their float32 copy is no burden.
# The codes that a group's largest weight may land on. Plain rounding puts it on the last one, 8 or 128.
_REACHES = {4: np.linspace(6.4, 9.4, 16, dtype=np.float32), 8: np.linspace(117, 128.25, 16, dtype=np.float32)}


@partial(jax.jit, static_argnames=("backend", "bits"))
def _quantize_rows(rows: Array, order: Array | None, backend: Backend, bits: int) -> tuple[Array, Array]:
    weights = rows.astype(jnp.float32)
    weights = jnp.pad(weights if order is None else weights[:, order], [(0, 0), (0, -rows.shape[1] % GROUP_MULTIPLE)])
    codes, scales = backend.quantize(weights, jnp.asarray(_REACHES[bits]), bits)
    return codes, scales.astype(jnp.bfloat16)


def quantize(weight: np.ndarray, bits: int, backend: Backend, order: np.ndarray | None = None) -> Quantized:
    """`weight` is [..., outputs, inputs]. The groups are runs of inputs, taken in `order` if there is one."""
    *outer, inputs = weight.shape
    rows, groups = weight.reshape(-1, inputs), -(-inputs // GROUP_MULTIPLE)
    codes = np.empty((len(rows), groups * GROUP_MULTIPLE * bits // 8), np.uint8)
    scales = np.empty((len(rows), groups), jnp.bfloat16)
    height = min(len(rows), -(-_WEIGHTS_AT_ONCE // inputs))
    for first in range(0, len(rows), height):
        start = min(first, len(rows) - height)  # The last part overlaps the one before, so all have one shape.
        part = slice(start, start + height)
        codes[part], scales[part] = _quantize_rows(rows[part], order, backend, bits)
    columns = None if order is None else np.pad(order, (0, -inputs % GROUP_MULTIPLE), mode="edge")
    return Quantized(codes.reshape(*outer, -1), scales.reshape(*outer, -1), None, columns, bits, GROUP_MULTIPLE, inputs)


@dataclass(frozen=True)
class Quantizer:
    bits: int
    backend: Backend
    mesh: Mesh

    def converter(self, module: Linear, norm: Norm | None) -> Callable[[np.ndarray], Quantized]:
        """`norm` is the one that makes the module's inputs."""
        # Every logit, and every input of the first layer, would carry the full error of a 4-bit table.
        bits = 8 if module.split == "vocabulary" else self.bits
        # A norm's gains tell which inputs are large, with no calibration text. Grouping like with like lowers the error
        # of 4-bit layers and of the head. It raises that of 8-bit layers, and would slow an expert.
        order = None
        if norm is not None and not module.experts and (bits == 4 or module.split == "vocabulary"):
            order = np.argsort(np.abs(norm.operands()[0] + norm.kind.weight_offset), kind="stable").astype(np.int32)
        return partial(quantize, bits=bits, backend=self.backend, order=order)
