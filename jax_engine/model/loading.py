"""Fills a decoder from a checkpoint, one module at a time, so that the weights are never in memory twice."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
from flax import nnx
from tqdm.auto import tqdm

from jax_engine.model.checkpoint import Checkpoint, Convert
from jax_engine.model.decoder import Decoder
from jax_engine.model.layers import Linear, Norm
from jax_engine.model.quantize import quantize


def weight_bytes(tree: object) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def _converter(module: Linear | Norm, bits: int | None) -> Convert:
    if bits and isinstance(module, Linear) and module.split != "none":
        # Every logit and every first layer's input would carry the full error of a 4-bit table.
        return partial(quantize, bits=8 if module.split == "vocabulary" else bits)
    return partial(np.asarray, dtype=module.weights[0].dtype)


def load(
    model: Decoder, checkpoint: Checkpoint, place: Callable[[Linear | Norm], Any], bits: int | None = None
) -> Decoder:
    """Returns the decoder with each module filled, quantised to `bits` if given, and passed through `place`."""
    found, structure = jax.tree.flatten_with_path(model, is_leaf=lambda node: isinstance(node, Linear | Norm))
    modules = [module for _, module in found]
    readers = [
        checkpoint.claim(jax.tree_util.keystr(keys, simple=True, separator="."), module) for keys, module in found
    ]
    checkpoint.finish(model.architecture.tied_head)

    def filled(index: int) -> Linear | Norm:
        module, (weights, biases) = nnx.clone(modules[index]), readers[index]
        values = weights(_converter(module, bits)) + biases(partial(np.asarray, dtype=np.float32))
        for parameter, value in zip([*module.weights, *module.biases], values, strict=True):
            parameter.set_value(value)
        return module

    sizes, placed = list(map(weight_bytes, modules)), [None] * len(modules)
    bar = tqdm(total=sum(sizes), desc="Loading weights", unit="B", unit_scale=True, leave=False, disable=None)
    with bar:
        # The largest go first, while there is most room for the copies that placing them takes.
        for index in sorted(range(len(modules)), key=lambda index: -sizes[index]):
            placed[index] = jax.block_until_ready(place(filled(index)))
            bar.update(sizes[index])
    return jax.tree.unflatten(structure, placed)
