"""Fills a decoder from a checkpoint, one module at a time, so that the weights are never in memory twice."""

from collections.abc import Callable
from typing import Any

import jax
from flax import nnx
from tqdm.auto import tqdm

from jax_engine.model.checkpoint import Checkpoint
from jax_engine.model.decoder import Decoder
from jax_engine.model.layers import Linear, Norm


def holds_weights(node: object) -> bool:
    return isinstance(node, Linear | Norm)


def weight_bytes(tree: object) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def _parameters(model: Decoder, keys: tuple[Any, ...], module: Linear | Norm) -> dict[str, nnx.Param[Any]]:
    """The module's parameters, by their names in the checkpoint."""
    parts = jax.tree_util.keystr(keys, simple=True, separator=".").split(".")
    names = model.architecture.stored_names(tuple(int(part) if part.isdigit() else part for part in parts))
    weights = {f"{name}.weight": weight for name, weight in zip(names, module.weights, strict=True)}
    return weights | {f"{name}.bias": bias for name, bias in zip(names, module.biases, strict=False)}


def load(model: Decoder, checkpoint: Checkpoint, place: Callable[[Linear | Norm], Any]) -> Decoder:
    """Returns the decoder with each module filled and passed through `place`. `model` itself stays unfilled."""
    modules, structure = jax.tree.flatten_with_path(model, is_leaf=holds_weights)
    shapes = {name: p.shape for keys, module in modules for name, p in _parameters(model, keys, module).items()}
    head, embedding = (f"{model.architecture.stored_names((part,))[0]}.weight" for part in ("head", "embedding"))
    checkpoint.check(shapes, copies={head: embedding} if model.architecture.tied_head else {})

    placed = [None] * len(modules)
    bar = tqdm(
        total=weight_bytes(model), desc="Loading weights", unit="B", unit_scale=True, leave=False, mininterval=0.5
    )
    with bar as progress:
        # The largest go first, while there is most room for the copies that placing them takes.
        for index in sorted(range(len(modules)), key=lambda index: -weight_bytes(modules[index][1])):
            keys, unfilled = modules[index]
            module = nnx.clone(unfilled)
            for name, parameter in _parameters(model, keys, module).items():
                parameter.set_value(checkpoint.read(name, parameter.shape).astype(parameter.dtype, copy=False))
            placed[index] = jax.block_until_ready(place(module))
            progress.update(weight_bytes(unfilled))
    return jax.tree.unflatten(structure, placed)
