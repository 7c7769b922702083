"""Quantises a matrix as it loads: symmetric codes, with a bfloat16 scale for every 32 weights, found by search."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jax_engine.kernels.interface import Backend
from jax_engine.kernels.quantized import GROUP_MULTIPLE, Quantized
from jax_engine.model.layers import Linear, Norm, Parameters
from jax_engine.weights.placement.mesh import AXIS

BITS = {"int8": 8, "int4": 4}  # the quantisations that the engine can make
_WEIGHTS_AT_ONCE = 2**20  # A device quantises this many at a time, so that their float32 copy stays small.
# The search tries a scale for each of these: the distance from the midpoint, in codes, at which the group's largest
# weight lands. Plain rounding would always use 8 or 128.
_PEAK_CODES = {4: np.linspace(6.4, 9.4, 16, dtype=np.float32), 8: np.linspace(117, 128.25, 16, dtype=np.float32)}


class Recipe(NamedTuple):
    """How to quantise one module."""

    bits: int
    norm: str | None  # the path of the norm whose gains put the inputs in order


def _norm_before(path: str, tied_head: bool) -> str | None:
    """The path of the norm whose output this module multiplies, if there is one."""
    if path == ("embedding" if tied_head else "head"):
        return "final_norm"
    found = re.fullmatch(r"(layers\.\d+)\.(\w+)\.(?:\w+\.)?(?:query_key_value|input|up)", path)
    return found and f"{found[1]}.{'mlp' if found[2] == 'mlp' else 'attention'}_norm"


def recipe_for(path: str, module: Linear | Parameters, bits: int, tied_head: bool) -> Recipe | None:
    """How this module is quantised in a model of these many bits, or None if it stays as it is."""
    if isinstance(module, Parameters) or module.split == "none":
        return None
    is_vocabulary = module.split == "vocabulary"
    # A norm's gains tell which inputs are large, with no calibration text. Grouping like with like lowers the error
    # of 4-bit layers and of the head. It raises that of 8-bit layers, and would slow an expert.
    ordered = not module.experts and (bits == 4 or is_vocabulary)
    # The embedding and the head keep 8 bits, since every logit and every input would carry their whole error.
    return Recipe(8 if is_vocabulary else bits, _norm_before(path, tied_head) if ordered else None)


def blank(shape: tuple[int, ...], recipe: Recipe) -> Quantized:
    """A matrix of zeros with the shapes and types that this recipe gives, for tracing."""
    *outer, inputs = shape
    groups = -(-inputs // GROUP_MULTIPLE)
    codes = jnp.zeros((*outer, groups * GROUP_MULTIPLE * recipe.bits // 8), jnp.uint8)
    order = np.zeros(groups * GROUP_MULTIPLE, np.int32) if recipe.norm else None
    return Quantized(codes, jnp.zeros((*outer, groups), jnp.bfloat16), None, order, recipe.bits, GROUP_MULTIPLE, inputs)


@partial(jax.jit, static_argnames=("backend", "bits", "mesh"))
def _quantize_rows(rows: Array, order: Array | None, backend: Backend, bits: int, mesh: Mesh) -> tuple[Array, Array]:
    @partial(jax.shard_map, mesh=mesh, in_specs=(P(AXIS), P()), out_specs=P(AXIS), check_vma=False)
    def on_each_device(rows: Array, order: Array | None) -> tuple[Array, Array]:
        weights = rows.astype(jnp.float32)
        weights = weights if order is None else weights[:, order]
        weights = jnp.pad(weights, [(0, 0), (0, -rows.shape[1] % GROUP_MULTIPLE)])
        codes, scales = backend.quantize(weights, jnp.asarray(_PEAK_CODES[bits]), bits)
        return codes, scales.astype(jnp.bfloat16)

    return on_each_device(rows, order)


def quantize(
    weight: np.ndarray, bits: int, backend: Backend, order: np.ndarray | None = None, mesh: Mesh | None = None
) -> Quantized:
    """`weight` is [..., outputs, inputs]. The groups are runs of inputs, taken in `order` if there is one.

    The mesh's devices, or else the first device, take a few rows each at a time and hand the result back to the host.
    """
    mesh = Mesh(jax.local_devices()[:1], (AXIS,)) if mesh is None else mesh
    *outer, inputs = weight.shape
    rows = weight.reshape(-1, inputs)
    groups = -(-inputs // GROUP_MULTIPLE)
    codes = np.empty((len(rows), groups * GROUP_MULTIPLE * bits // 8), np.uint8)
    scales = np.empty((len(rows), groups), jnp.bfloat16)
    tile_rows = mesh.size * min(-(-len(rows) // mesh.size), -(-_WEIGHTS_AT_ONCE // inputs))
    for first in range(0, len(rows), tile_rows):
        tile = rows[first : first + tile_rows]
        count = len(tile)
        if count < tile_rows:  # All the tiles have one shape, so it compiles once.
            tile = np.pad(tile, [(0, tile_rows - count), (0, 0)])
        results = _quantize_rows(jax.device_put(tile, NamedSharding(mesh, P(AXIS))), order, backend, bits, mesh)
        for whole, result in zip((codes, scales), jax.device_get(results), strict=True):
            whole[first : first + count] = result[:count]
    columns = None if order is None else np.pad(order, (0, -inputs % GROUP_MULTIPLE), mode="edge")
    return Quantized(codes.reshape(*outer, -1), scales.reshape(*outer, -1), None, columns, bits, GROUP_MULTIPLE, inputs)


@dataclass(frozen=True)
class Quantizer:
    """Quantises a model's matrices with a back end's kernel, on the mesh's devices."""

    bits: int
    backend: Backend
    mesh: Mesh

    def converter(self, bits: int, norm: Norm | None) -> Callable[[np.ndarray], Quantized]:
        """Returns a function that quantises by a `Recipe`. `norm` is the filled module that the recipe names."""
        order = None
        if norm is not None:
            order = np.argsort(np.abs(norm.operands()[0] + norm.kind.weight_offset), kind="stable").astype(np.int32)
        return partial(quantize, bits=bits, backend=self.backend, order=order, mesh=self.mesh)
