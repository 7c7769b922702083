"""Fills a decoder from a checkpoint, one module at a time, so that the weights are never in memory twice."""

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import jax
import numpy as np
from tqdm.auto import tqdm

from jax_engine.model.decoder import Decoder
from jax_engine.model.layers import Linear, Parameters
from jax_engine.weights.modules import modules_of, with_modules, with_values
from jax_engine.weights.quantization.matching import Weight
from jax_engine.weights.quantization.quantize import Quantizer
from jax_engine.weights.quantization.recipe import recipe_for

Convert = Callable[[np.ndarray], Weight]  # casts or quantises an array of floats
Reader = Callable[[Convert], list[Weight]]  # reads one module's weights, or its biases, in canonical layout


class Checkpoint(Protocol):
    """A source of all of a model's weights. Every module is claimed before any is read, so a mismatch shows early."""

    def claim(self, path: str, module: Linear | Parameters) -> tuple[Reader, Reader]:
        """Checks that the module's tensors are there, and returns readers of its weights and of its biases."""

    def finish(self) -> None:
        """Refuses a checkpoint that holds a tensor which no module claimed."""


def weight_bytes(tree: object) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def load(
    model: Decoder,
    checkpoint: Checkpoint,
    place: Callable[[Linear | Parameters], Any],
    quantizer: Quantizer | None = None,
) -> Decoder:
    """Returns the decoder with each module filled, quantised if there is a quantiser, and passed through `place`."""
    modules = modules_of(model)
    readers = {path: checkpoint.claim(path, module) for path, module in modules.items()}
    checkpoint.finish()

    def filled(path: str) -> Any:
        module = modules[path]
        read_weights, read_biases = readers[path]
        convert: Convert = partial(np.asarray, dtype=module.weights[0].dtype)
        if quantizer and (recipe := recipe_for(path, module, quantizer.bits, model.architecture)):
            convert = quantizer.converter(recipe, filled(recipe.norm) if recipe.norm else None)
        return with_values(module, read_weights(convert) + read_biases(partial(np.asarray, dtype=np.float32)))

    sizes = {path: weight_bytes(module) for path, module in modules.items()}
    placed = {}
    with tqdm(
        total=sum(sizes.values()), desc="Loading weights", unit="B", unit_scale=True, leave=False, disable=None
    ) as bar:
        previous = None
        # The largest go first, while there is most room for the copies that placing them takes.
        for path in sorted(modules, key=lambda path: -sizes[path]):
            # This module is read while the devices still pack the previous one. Popping it from a list leaves `place`
            # with the only reference, so that it can free the host's copy early.
            on_host = [filled(path)]
            jax.block_until_ready(previous)
            previous = placed[path] = place(on_host.pop())
            bar.update(sizes[path])
    return jax.block_until_ready(with_modules(model, placed))
