"""Sends each device its shard of a module straight from the host. The device then packs it for its kernels."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jax_engine.kernels.interface import Backend, Fusion, Matrices, Packed
from jax_engine.kernels.quantized import Quantized, along_outputs
from jax_engine.model.decoder import Decoder
from jax_engine.model.layers import Linear, Parameters, Split
from jax_engine.weights.modules import modules_of, parameters, with_modules, with_values
from jax_engine.weights.placement.mesh import AXIS, PlacedLinear, upload
from jax_engine.weights.placement.shards import to_shards
from jax_engine.weights.quantization.matching import in_packs
from jax_engine.weights.quantization.quantize import blank
from jax_engine.weights.quantization.recipe import Recipe, recipe_for


def shard_specs(matrices: Matrices, split: Split, stacked: bool) -> Matrices:
    """The same tree as `matrices`, with the `PartitionSpec` of each array in its place."""

    def spec(*axes: str | None) -> Any:
        if split == "experts":
            return P(AXIS)
        return P(None, *axes) if stacked else P(*axes)

    outputs = AXIS if split in ("outputs", "vocabulary") else None
    columns = AXIS if split == "inputs" else None

    def weight_specs(weight: Any) -> Any:
        specs = along_outputs(lambda _: spec(outputs, columns), weight)
        ordered = isinstance(weight, Quantized) and weight.order is not None
        return replace(specs, order=spec(columns)) if ordered else specs

    weights = tuple(map(weight_specs, matrices.weights))
    biases = (spec(outputs),) * len(matrices.biases)
    return replace(matrices, weights=weights, biases=biases)


def _grouped_into_packs(module: Linear) -> list[tuple[Matrices, tuple[int, ...]]]:
    """The matrices of each pack, with their head sizes. Only a module's sole pack has its fusion."""
    matrices: Any = module.matrices()
    packs: Any = in_packs(matrices.weights)
    fusion = module.fusion if len(packs) == 1 else Fusion()
    return [(Matrices(tuple(weights), matrices.biases[run], fusion), module.head_sizes[run]) for run, weights in packs]


def _sharding(module: Linear | Parameters, mesh: Mesh) -> NamedSharding:
    """The sharding of each of the module's arrays, once it is placed."""
    return NamedSharding(mesh, P(AXIS) if isinstance(module, Linear) or module.head_sizes else P())


def placer(backend: Backend, mesh: Mesh, expert_parallel: bool = False) -> Callable[[Linear | Parameters], Any]:
    """Returns a function that shards and packs one canonical module. `Parameters` are not packed."""

    @cache
    def packer(specs: Matrices, split: Split, stacked: bool) -> Callable[[Matrices], Packed]:
        def pack_shard(shard: Matrices) -> Packed:
            if split == "inputs":  # The devices' results are summed, so only the first adds the bias.
                shard = replace(shard, biases=tuple(jnp.where(jax.lax.axis_index(AXIS), 0, b) for b in shard.biases))
            return (jax.vmap(backend.pack) if stacked else backend.pack)(shard)

        return jax.jit(jax.shard_map(pack_shard, mesh=mesh, in_specs=(specs,), out_specs=P(AXIS), check_vma=False))

    def send(matrices: Matrices, split: Split, stacked: bool, head_sizes: tuple[int, ...]) -> Matrices:
        matrices = to_shards(matrices, split, head_sizes, mesh.size)
        shardings = jax.tree.map(lambda spec: NamedSharding(mesh, spec), shard_specs(matrices, split, stacked))
        return jax.block_until_ready(jax.tree.map(upload, matrices, shardings))

    def place(module: Linear | Parameters) -> Any:
        if isinstance(module, Parameters):
            arrays = to_shards(module.matrices(), "outputs", module.head_sizes, mesh.size)
            sharding = _sharding(module, mesh)
            return with_values(module, [upload(array, sharding) for array in (*arrays.weights, *arrays.biases)])
        fusion = module.fusion
        experts = module.experts
        stacked = experts > 0
        split: Split = "experts" if stacked and expert_parallel and mesh.size > 1 else module.split
        uploaded = [send(group, split, stacked, head_sizes) for group, head_sizes in _grouped_into_packs(module)]
        canonical = jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype), module.matrices())
        del module  # The host's copy can go before packing makes others.
        packs = tuple(packer(shard_specs(group, split, stacked), split, stacked)(group) for group in uploaded)
        return PlacedLinear(packs, fusion, split, experts, canonical)

    return place


def placed_shapes(
    model: Decoder, backend: Backend, mesh: Mesh, bits: int | None = None, expert_parallel: bool = False
) -> Decoder:
    """What `load` would make of this unfilled decoder, with a sharded `ShapeDtypeStruct` for each array.

    It traces the real placing, so it reads no weights and the mesh's devices need not exist.
    """
    place = placer(backend, mesh, expert_parallel)

    def place_blank(module: Linear | Parameters, recipe: Recipe | None) -> Any:
        values = [parameter.get_value() for parameter in parameters(module)]
        if recipe:
            values[: len(module.weights)] = [blank(weight.shape, recipe) for weight in module.weights]
        return place(with_values(module, values))

    def predicted(path: str, module: Linear | Parameters) -> Any:
        recipe = recipe_for(path, module, bits, model.architecture) if bits else None
        shapes = jax.eval_shape(partial(place_blank, recipe=recipe), module)
        sharding = _sharding(module, mesh)
        return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding), shapes)

    return with_modules(model, {path: predicted(path, module) for path, module in modules_of(model).items()})


def shapes_of(placed: Any) -> Any:
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=leaf.sharding), placed)


def bytes_per_device(placed: object) -> int:
    """The bytes that one device holds of a tree of sharded arrays, or of their shapes."""
    return sum(prod(leaf.sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize for leaf in jax.tree.leaves(placed))
