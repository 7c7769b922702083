"""Tensor parallelism: how the weights are divided over the mesh, and then packed by each device for its kernels."""

from dataclasses import dataclass, field

import jax
import numpy as np
from jax.sharding import Mesh

from jax_engine.kernels.interface import Fusion, Packed
from jax_engine.model.architecture import Architecture
from jax_engine.model.layers import Split

AXIS = "tensor"


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PlacedLinear:
    """A `Linear` on the devices. Their packed arrays lie end to end along the first axis.

    It has one pack with the fusion inside, unless its matrices are quantised differently and each needs its own.
    """

    packs: tuple[Packed, ...]
    fusion: Fusion = field(metadata={"static": True})
    split: Split = field(metadata={"static": True})
    experts: int = field(metadata={"static": True})


def kv_heads_per_device(architecture: Architecture, size: int) -> int:
    return architecture.kv_heads // size


def make_mesh(architecture: Architecture, size: int, expert_parallel: bool = False) -> Mesh:
    divided = {architecture.kv_heads}
    for layer in architecture.layers:
        divided |= {layer.experts.width, layer.experts.shared_width} if layer.experts else {architecture.mlp_width}
    possible = [count for count in range(1, architecture.kv_heads + 1) if not any(n % count for n in divided)]
    if size not in possible:
        raise ValueError(
            f"tensor_parallel_size {size} does not divide this model's heads and MLP; these do: {possible}"
        )
    if size > jax.device_count():
        raise ValueError(f"tensor_parallel_size is {size}, but JAX sees {jax.device_count()} device(s)")
    return Mesh(np.array(jax.devices()[:size]), (AXIS,))
