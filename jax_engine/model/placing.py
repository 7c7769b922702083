"""Moves each module from the host to the devices, which pack their shares for their kernels."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jax_engine.kernels.interface import Backend, Fusion, Matrices, Packed
from jax_engine.kernels.quantized import GROUP_MULTIPLE, Quantized, along_outputs
from jax_engine.model.forms import packable_together
from jax_engine.model.layers import Linear, Norm, Split
from jax_engine.model.sharding import AXIS, PlacedLinear


def _specs(matrices: Matrices, split: Split, stacked: bool) -> Matrices:
    axes = {"inputs": (None, AXIS), "none": ()}.get(split, (AXIS,))
    matrix, bias = (P(*(None,) * stacked, *each) for each in (axes, axes[:1]))
    whole = jax.tree.map(lambda _: P(), matrices)
    weights = tuple(along_outputs(lambda _: matrix, weight) for weight in whole.weights)
    return replace(whole, weights=weights, biases=(bias,) * len(whole.biases))


def _share_of_inputs(weight: Any, devices: int) -> Any:
    """A quantised matrix as a device sees it once its inputs are divided. The cuts must fall between groups."""
    if not isinstance(weight, Quantized) or devices == 1:
        return weight
    if weight.scales.shape[-1] == 1 and weight.inputs % (devices * GROUP_MULTIPLE) == 0:  # One scale a row.
        scales, zeros = jax.tree.map(lambda array: np.repeat(array, devices, axis=-1), (weight.scales, weight.zeros))
        weight = replace(weight, scales=scales, zeros=zeros, group=weight.inputs // devices)
    if weight.order is not None or weight.inputs % (devices * weight.group):
        raise ValueError(
            f"tensor_parallel_size {devices} cannot divide a quantised matrix of {weight.inputs} inputs "
            f"in {'reordered ' * (weight.order is not None)}groups of {weight.group}"
        )
    return replace(weight, inputs=weight.inputs // devices)


def _packable(matrices: Matrices) -> list[Matrices]:
    weights: Any = matrices.weights
    if (together := packable_together(weights)) is not None:
        weights = tuple(together)
        return [replace(matrices, weights=weights)]
    return [Matrices((weight,), matrices.biases[at : at + 1], Fusion()) for at, weight in enumerate(weights)]


def placer(backend: Backend, mesh: Mesh, expert_parallel: bool = False) -> Callable[[Linear | Norm], Any]:
    """A function that moves one module from the host to the devices."""

    @cache
    def packer(specs: Matrices, split: Split, stacked: bool) -> Callable[[Matrices], Packed]:
        def pack_share(share: Matrices) -> Packed:
            if split == "inputs":  # The devices' results are summed, so only the first adds the bias.
                share = replace(share, biases=tuple(jnp.where(jax.lax.axis_index(AXIS), 0, b) for b in share.biases))
            return (jax.vmap(backend.pack) if stacked else backend.pack)(share)

        return jax.jit(jax.shard_map(pack_share, mesh=mesh, in_specs=(specs,), out_specs=P(AXIS), check_vma=False))

    def upload(matrices: Matrices, split: Split, stacked: bool) -> Matrices:
        weights = matrices.weights
        if split == "vocabulary" and (missing := -weights[0].shape[0] % mesh.size):
            weights = (along_outputs(lambda table: np.pad(table, [(0, missing), (0, 0)]), weights[0]),)
        if split == "inputs":
            weights = tuple(_share_of_inputs(weight, mesh.size) for weight in weights)
        matrices = replace(matrices, weights=weights)
        shardings = jax.tree.map(lambda spec: NamedSharding(mesh, spec), _specs(matrices, split, stacked))
        return jax.block_until_ready(jax.device_put(matrices, shardings))

    def place(module: Linear | Norm) -> Any:
        if isinstance(module, Norm):
            return jax.device_put(module, NamedSharding(mesh, P()))
        fusion, split, experts = module.fusion, module.split, module.experts
        uploaded = [upload(matrices, split, experts > 0) for matrices in _packable(module.matrices())]
        del module  # The host's copy can go before packing makes others.
        packs = tuple(packer(_specs(each, split, experts > 0), split, experts > 0)(each) for each in uploaded)
        return PlacedLinear(packs, fusion, split, experts)

    return place
