"""Quantises a matrix as it loads: symmetric codes, with a bfloat16 scale for every 32 weights, found by search."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jax_engine.kernels.interface import Backend
from jax_engine.kernels.quantized import GROUP_MULTIPLE, Quantized
from jax_engine.model.layers import Norm
from jax_engine.weights.placement.mesh import AXIS
from jax_engine.weights.quantization.recipe import Recipe

_WEIGHTS_AT_ONCE = 2**22  # A device quantises at most this many at a time, so that its copies of them stay small.
# The search tries a scale for each of these: the distance from the midpoint, in codes, at which the group's largest
# weight lands. Plain rounding would always use 2 ** (bits - 1).
_PEAK_CODES = {
    4: np.linspace(6.9, 8.8, 8, dtype=np.float32),
    5: np.linspace(14.4, 16.7, 8, dtype=np.float32),
    6: np.linspace(29.2, 32.4, 8, dtype=np.float32),
    8: np.linspace(117, 128.25, 16, dtype=np.float32),
}


def blank(shape: tuple[int, ...], recipe: Recipe) -> Quantized:
    """A matrix of zeros with the shapes and types that this recipe gives, for tracing."""
    *outer, inputs = shape
    groups = -(-inputs // GROUP_MULTIPLE)
    codes = jnp.zeros((*outer, groups * GROUP_MULTIPLE * recipe.bits // 8), jnp.uint8)
    order = np.zeros(groups * GROUP_MULTIPLE, np.int32) if recipe.ordered else None
    return Quantized(codes, jnp.zeros((*outer, groups), jnp.bfloat16), None, order, recipe.bits, GROUP_MULTIPLE, inputs)


@partial(jax.jit, static_argnames=("backend", "bits", "mesh"))
def _quantize_rows(
    rows: Array, order: Array | None, importance: Array, backend: Backend, bits: int, mesh: Mesh
) -> tuple[Array, Array]:
    @partial(jax.shard_map, mesh=mesh, in_specs=(P(AXIS), P(), P()), out_specs=P(AXIS), check_vma=False)
    def on_each_device(rows: Array, order: Array | None, importance: Array) -> tuple[Array, Array]:
        if order is not None:
            rows = rows[:, order]
            importance = importance[order]
        padding = (0, -rows.shape[1] % GROUP_MULTIPLE)
        peak_codes = jnp.asarray(_PEAK_CODES[bits])
        return backend.quantize(jnp.pad(rows, [(0, 0), padding]), jnp.pad(importance, padding), peak_codes, bits)

    return on_each_device(rows, order, importance)


def quantize(
    weight: np.ndarray,
    bits: int,
    backend: Backend,
    order: np.ndarray | None = None,
    mesh: Mesh | None = None,
    importance: np.ndarray | None = None,
) -> Quantized:
    """`weight` is [..., outputs, inputs]. The groups are runs of inputs, taken in `order` if there is one.

    `importance` weighs the squared error of each input's weights. The mesh's devices, or else the first device, take a
    few rows each at a time and hand the result back to the host.
    """
    mesh = Mesh(jax.local_devices()[:1], (AXIS,)) if mesh is None else mesh
    *outer, inputs = weight.shape
    importance = np.ones(inputs, np.float32) if importance is None else importance
    rows = weight.reshape(-1, inputs)
    groups = -(-inputs // GROUP_MULTIPLE)
    codes = np.empty((len(rows), groups * GROUP_MULTIPLE * bits // 8), np.uint8)
    scales = np.empty((len(rows), groups), jnp.bfloat16)
    tiles = min(-(-rows.size // (mesh.size * _WEIGHTS_AT_ONCE)), len(rows))
    tile_rows = mesh.size * -(-len(rows) // (mesh.size * tiles))

    def start(first: int) -> tuple[Array, Array]:
        tile = rows[first : first + tile_rows]
        if len(tile) < tile_rows:  # All the tiles have one shape, so it compiles once.
            tile = np.pad(tile, [(0, tile_rows - len(tile)), (0, 0)])
        on_devices = jax.device_put(tile, NamedSharding(mesh, P(AXIS)))
        return _quantize_rows(on_devices, order, importance, backend, bits, mesh)

    running = start(0)
    for first in range(0, len(rows), tile_rows):
        results = running
        if first + tile_rows < len(rows):  # The devices work on the next tile while the host copies this one.
            running = start(first + tile_rows)
        for whole, result in zip((codes, scales), results, strict=True):
            whole[first : first + tile_rows] = np.asarray(result)[: len(rows) - first]
    columns = None if order is None else np.pad(order, (0, -inputs % GROUP_MULTIPLE), mode="edge")
    return Quantized(codes.reshape(*outer, -1), scales.reshape(*outer, -1), None, columns, bits, GROUP_MULTIPLE, inputs)


@dataclass(frozen=True)
class Quantizer:
    """Quantises a model's matrices with a back end's kernel, on the mesh's devices."""

    bits: int
    backend: Backend
    mesh: Mesh

    def converter(self, recipe: Recipe, norm: Norm | None = None) -> Callable[[np.ndarray], Quantized]:
        """Returns a function that quantises by the recipe. `norm` is the filled module that the recipe names."""
        convert = partial(quantize, bits=recipe.bits, backend=self.backend, mesh=self.mesh)
        if norm is None:
            return convert
        gains = np.abs(np.asarray(norm.operands()[0]) + norm.kind.weight_offset)
        if recipe.ordered:
            return partial(convert, order=np.argsort(gains, kind="stable").astype(np.int32))
        # A column whose gain is zero still meets the norm's bias, or is looked up in a tied embedding.
        return partial(convert, importance=gains**2 + np.mean(gains**2) / 16)
