"""The inverse of placing: turns a module that is packed on the devices back into the canonical one, bit for bit."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from jax_engine.kernels.interface import Backend, Matrices, Packed
from jax_engine.model.layers import Linear, Parameters
from jax_engine.weights.modules import with_values
from jax_engine.weights.placement.mesh import AXIS, PlacedLinear
from jax_engine.weights.placement.place import shard_specs
from jax_engine.weights.placement.shards import from_shards


@partial(jax.jit, static_argnames=("backend", "mesh", "head_sizes"))
def _unpacked(placed: PlacedLinear, backend: Backend, mesh: Mesh, head_sizes: tuple[int, ...]) -> Matrices:
    stacked = placed.experts > 0

    def unpack_shard(packed: Packed) -> Matrices:
        shard = (jax.vmap(backend.unpack) if stacked else backend.unpack)(packed)
        if placed.split == "inputs":  # Only the first device has the bias.
            shard = replace(shard, biases=tuple(jax.lax.all_gather(bias, AXIS)[0] for bias in shard.biases))
        return shard

    def unpack(packed: Packed) -> Matrices:
        on_each_device = partial(jax.shard_map, unpack_shard, mesh=mesh, in_specs=P(AXIS), check_vma=False)
        shapes = jax.eval_shape(on_each_device(out_specs=P()), packed)  # The specs must mirror the result's structure.
        return on_each_device(out_specs=shard_specs(shapes, placed.split, stacked))(packed)

    unpacked = [unpack(packed) for packed in placed.packs]
    weights = tuple(weight for matrices in unpacked for weight in matrices.weights)
    biases = tuple(bias for matrices in unpacked for bias in matrices.biases)
    return from_shards(Matrices(weights, biases, placed.fusion), placed.canonical, head_sizes)


def gatherer(backend: Backend, mesh: Mesh) -> Callable[[PlacedLinear | Parameters, Linear | Parameters], Any]:
    """Returns a function that takes a placed module and its unfilled original, and fills a copy of that.

    The arrays are new ones on the mesh. A quantised matrix stays a `Quantized`.
    """

    def gather(placed: PlacedLinear | Parameters, unfilled: Linear | Parameters) -> Any:
        if isinstance(placed, Parameters):
            copies = jax.tree.map(lambda array: array.copy(), placed.matrices())
            matrices = from_shards(copies, unfilled.matrices(), unfilled.head_sizes) if placed.head_sizes else copies
        else:
            matrices = _unpacked(placed, backend, mesh, unfilled.head_sizes)
        return with_values(unfilled, [*matrices.weights, *matrices.biases])

    return gather
