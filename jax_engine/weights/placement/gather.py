"""The inverse of placing: from a module packed on the devices to its canonical form, bit for bit."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from jax_engine.kernels.interface import Backend, Matrices, Packed
from jax_engine.model.layers import Linear, Norm
from jax_engine.weights.modules import holding
from jax_engine.weights.placement.mesh import AXIS, PlacedLinear
from jax_engine.weights.placement.place import shard_specs
from jax_engine.weights.placement.shards import from_shards


@partial(jax.jit, static_argnames=("backend", "mesh", "head_size"))
def _unpacked(placed: PlacedLinear, backend: Backend, mesh: Mesh, head_size: int) -> Matrices:
    stacked = placed.experts > 0

    def unpack_share(packed: Packed) -> Matrices:
        share = (jax.vmap(backend.unpack) if stacked else backend.unpack)(packed)
        if placed.split == "inputs":  # Only the first device has the bias.
            share = replace(share, biases=tuple(jax.lax.all_gather(bias, AXIS)[0] for bias in share.biases))
        return share

    def unpack(packed: Packed) -> Matrices:
        on_each_device = partial(jax.shard_map, unpack_share, mesh=mesh, in_specs=P(AXIS), check_vma=False)
        share = jax.eval_shape(on_each_device(out_specs=P()), packed)
        return on_each_device(out_specs=shard_specs(share, placed.split, stacked))(packed)

    packs = [unpack(packed) for packed in placed.packs]
    weights, biases = sum((pack.weights for pack in packs), ()), sum((pack.biases for pack in packs), ())
    return from_shards(Matrices(weights, biases, placed.fusion), placed.canonical, head_size)


def gatherer(backend: Backend, mesh: Mesh) -> Callable[[PlacedLinear | Norm, Linear | Norm], Any]:
    """A function of a placed module and its unfilled twin, which returns the twin filled.

    The arrays are new ones on the mesh. A quantised matrix stays a `Quantized`.
    """

    def unplace(placed: PlacedLinear | Norm, unfilled: Linear | Norm) -> Any:
        if isinstance(placed, Norm):
            return jax.tree.map(lambda array: array.copy(), placed)
        assert isinstance(unfilled, Linear)
        matrices = _unpacked(placed, backend, mesh, unfilled.head_size)
        return holding(unfilled, [*matrices.weights, *matrices.biases])

    return unplace
