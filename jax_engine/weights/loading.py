"""Fills a decoder from a checkpoint, one module at a time, so that the weights are never in memory twice."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Protocol

import jax
import numpy as np
from tqdm.auto import tqdm

from jax_engine.model.decoder import Decoder
from jax_engine.model.layers import Linear, Norm
from jax_engine.weights.placement.mesh import PlacedLinear
from jax_engine.weights.quantization.quantize import Quantizer, recipe_for
from jax_engine.weights.sources.hugging_face import Convert, Reader


class Checkpoint(Protocol):
    """A `Checkpoint`, or what stands in for one."""

    def claim(self, path: str, module: Linear | Norm) -> tuple[Reader, Reader]: ...

    def finish(self) -> None: ...


def weight_bytes(tree: object) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def _is_module(node: object) -> bool:
    return isinstance(node, Linear | PlacedLinear | Norm)


def _spelt(keys: tuple[Any, ...]) -> str:
    return jax.tree_util.keystr(keys, simple=True, separator=".")


def modules_of(model: Decoder) -> dict[str, Any]:
    """The modules that hold weights, by their paths. Each is a `Norm`, or a `Linear` that may be placed."""
    return {_spelt(keys): module for keys, module in jax.tree.leaves_with_path(model, is_leaf=_is_module)}


def with_modules(model: Decoder, modules: Mapping[str, Any]) -> Decoder:
    return jax.tree.map_with_path(lambda keys, _: modules[_spelt(keys)], model, is_leaf=_is_module)


def holding(module: Linear | Norm, values: Sequence[Any]) -> Any:
    """A copy of the module with these weights and then these biases."""
    module = jax.tree.map(lambda leaf: leaf, module)
    for parameter, value in zip([*module.weights, *module.biases], values, strict=True):
        parameter.set_value(value)
    return module


def load(
    model: Decoder,
    checkpoint: Checkpoint,
    place: Callable[[Linear | Norm], Any],
    quantizer: Quantizer | None = None,
) -> Decoder:
    """Returns the decoder with each module filled, quantised if there is a quantiser, and passed through `place`."""
    modules = modules_of(model)
    readers = {path: checkpoint.claim(path, module) for path, module in modules.items()}
    checkpoint.finish()

    def filled(path: str) -> Any:
        module, (weights, biases) = modules[path], readers[path]
        convert: Convert = partial(np.asarray, dtype=module.weights[0].dtype)
        if quantizer and (recipe := recipe_for(path, module, quantizer.bits, model.architecture.tied_head)):
            convert = quantizer.converter(recipe.bits, filled(recipe.norm) if recipe.norm else None)
        return holding(module, weights(convert) + biases(partial(np.asarray, dtype=np.float32)))

    sizes, placed = {path: weight_bytes(module) for path, module in modules.items()}, {}
    with tqdm(
        total=sum(sizes.values()), desc="Loading weights", unit="B", unit_scale=True, leave=False, disable=None
    ) as bar:
        # The largest go first, while there is most room for the copies that placing them takes.
        last = None
        for path in sorted(modules, key=lambda path: -sizes[path]):
            read = [filled(path)]  # The devices are still packing the module before it.
            jax.block_until_ready(last)
            last = placed[path] = place(read.pop())
            bar.update(sizes[path])
    return jax.block_until_ready(with_modules(model, placed))
