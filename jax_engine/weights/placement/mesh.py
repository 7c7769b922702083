"""The mesh: which numbers of devices can divide a model, and what a divided module looks like."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jax_engine.kernels.interface import Fusion, Matrices, Packed
from jax_engine.model.architecture import Architecture
from jax_engine.model.layers import Split

AXIS = "tensor"
_MAX_DEVICES = 1024


class LinearSlots(NamedTuple):
    """One module's part of every adapter slot, packed as stacks. Expert e has slot s at e * slots + s.

    `a` holds the As of the module's matrices, joined along the rank, and `b` holds a B for each matrix.
    """

    a: Packed
    b: tuple[Packed, ...]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PlacedLinear:
    """A `Linear` that is sharded and packed. In each array, the devices' shards lie end to end along the first axis.

    Usually its matrices are packed together, with their fusion, as one pack. If they are many, or are quantised
    differently, there are several packs, and the fusion is applied to their products afterwards.
    """

    packs: tuple[Packed, ...]
    fusion: Fusion = field(metadata={"static": True})
    split: Split = field(metadata={"static": True})
    experts: int = field(metadata={"static": True})  # on all the devices together
    canonical: Matrices = field(metadata={"static": True})  # the shapes and types before sharding and packing
    slots: LinearSlots | None = None  # Only the step sets it.


def possible_sizes(architecture: Architecture, expert_parallel: bool) -> list[int]:
    """The numbers of devices that can divide the model.

    Quantisation does not change them, since a quantised matrix can be divided wherever a plain one can.
    """
    layers = set(architecture.layers)
    sizes = range(1, _MAX_DEVICES + 1)
    return [size for size in sizes if all(layer.is_divisible_by(size, expert_parallel) for layer in layers)]


def make_mesh(
    architecture: Architecture, size: int, expert_parallel: bool = False, devices: Sequence[jax.Device] = ()
) -> Mesh:
    """A mesh of the first `size` of `devices`, or of all JAX's devices if that is empty."""
    if size not in (possible := possible_sizes(architecture, expert_parallel)):
        mode = f" with enable_expert_parallel={expert_parallel}" if architecture.has_experts else ""
        message = f"tensor_parallel_size {size} does not divide this model{mode}; these do: {possible}"
        if size in possible_sizes(architecture, not expert_parallel):
            message += f". So would {size} with enable_expert_parallel={not expert_parallel}"
        raise ValueError(message)
    if size > len(available := devices or jax.devices()):
        holder = "the mesh has" if devices else "JAX sees"
        raise ValueError(f"tensor_parallel_size is {size}, but {holder} {len(available)} device(s)")
    return Mesh(np.array(available[:size]), (AXIS,))


def upload(array: Any, sharding: NamedSharding) -> jax.Array:
    """Copies a host array to the devices.

    On a mesh of several hosts it avoids `device_put`, which would gather all the hosts' copies to compare them.
    """
    mesh = sharding.mesh  # It may be abstract, and the array traced, when only the shapes are wanted.
    if isinstance(array, jax.core.Tracer) or not (isinstance(mesh, Mesh) and mesh.is_multi_process):
        return jax.device_put(array, sharding)
    return jax.make_array_from_callback(array.shape, sharding, lambda region: np.asarray(array[region]))


def spread(array: Any, mesh: Mesh) -> jax.Array:
    """Moves an array to any mesh. Its first axis is divided over all the devices, if it can be."""
    divided = mesh.size > 1 and len(array) % mesh.size == 0
    return jax.device_put(array, NamedSharding(mesh, P(mesh.axis_names) if divided else P()))
