"""Tensor parallelism: how the weights are divided over the mesh, and then packed by each device for its kernels."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jax_engine.kernels.interface import Backend, Matrices, Packed
from jax_engine.model.architecture import Architecture
from jax_engine.model.layers import Linear, Norm, Split

AXIS = "tensor"


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PlacedLinear:
    """A `Linear` on the devices. Their packed arrays lie end to end along the first axis."""

    packed: Packed
    split: Split = field(metadata={"static": True})


def make_mesh(architecture: Architecture, size: int) -> Mesh:
    divided = (architecture.kv_heads, architecture.mlp_width)
    possible = [count for count in range(1, architecture.kv_heads + 1) if not any(n % count for n in divided)]
    if size not in possible:
        raise ValueError(
            f"tensor_parallel_size {size} does not divide this model's heads and MLP; these do: {possible}"
        )
    if size > jax.device_count():
        raise ValueError(f"tensor_parallel_size is {size}, but JAX sees {jax.device_count()} device(s)")
    return Mesh(np.array(jax.devices()[:size]), (AXIS,))


def _specs(matrices: Matrices, split: Split) -> Matrices:
    by_rank = {2: P(None, AXIS), 1: P()} if split == "inputs" else {2: P(AXIS), 1: P(AXIS)}
    return jax.tree.map(lambda array: by_rank[array.ndim], matrices)


def placer(backend: Backend, mesh: Mesh) -> Callable[[Linear | Norm], Any]:
    """A function that moves one module from the host to the devices."""

    @cache
    def packer(specs: Matrices, split: Split) -> Callable[[Matrices], Packed]:
        def pack_share(share: Matrices) -> Packed:
            if split == "inputs":  # The devices' results are summed, so only the first adds the bias.
                share = replace(share, biases=tuple(jnp.where(jax.lax.axis_index(AXIS), 0, b) for b in share.biases))
            return backend.pack(share)

        return jax.jit(jax.shard_map(pack_share, mesh=mesh, in_specs=(specs,), out_specs=P(AXIS), check_vma=False))

    def place(module: Linear | Norm) -> Any:
        if isinstance(module, Norm):
            return jax.device_put(module, NamedSharding(mesh, P()))
        matrices = module.matrices()
        if module.split == "vocabulary" and (missing := -len(matrices.weights[0]) % mesh.size):
            matrices = jax.tree.map(lambda table: np.pad(table, [(0, missing), (0, 0)]), matrices)
        specs = _specs(matrices, module.split)
        shares = jax.device_put(matrices, jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs))
        return PlacedLinear(packer(specs, module.split)(shares), module.split)

    return place
