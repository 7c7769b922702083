"""Fills a decoder from a checkpoint, one module at a time, so that the weights are never in memory twice."""

import re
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
from jax_engine.model.quantize import Quantizer


def weight_bytes(tree: object) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def _norm_before(path: str, tied_head: bool) -> str | None:
    """The path of the norm whose output this module multiplies, if there is one."""
    if path == ("embedding" if tied_head else "head"):
        return "final_norm"
    found = re.fullmatch(r"(layers\.\d+\.(attention|mlp))\..*(query_key_value|up)", path)
    return found and f"{found[1]}_norm"


def load(
    model: Decoder, checkpoint: Checkpoint, place: Callable[[Linear | Norm], Any], quantizer: Quantizer | None = None
) -> Decoder:
    """Returns the decoder with each module filled, quantised if there is a quantiser, and passed through `place`."""
    found, structure = jax.tree.flatten_with_path(model, is_leaf=lambda node: isinstance(node, Linear | Norm))
    modules = {jax.tree_util.keystr(keys, simple=True, separator="."): module for keys, module in found}
    readers = {path: checkpoint.claim(path, module) for path, module in modules.items()}
    checkpoint.finish()

    def filled(path: str) -> Any:
        module, (weights, biases) = nnx.clone(modules[path]), readers[path]
        convert: Convert = partial(np.asarray, dtype=module.weights[0].dtype)
        if quantizer and isinstance(module, Linear) and module.split != "none":
            norm = _norm_before(path, model.architecture.tied_head)
            convert = quantizer.converter(module, filled(norm) if norm else None)
        values = weights(convert) + biases(partial(np.asarray, dtype=np.float32))
        for parameter, value in zip([*module.weights, *module.biases], values, strict=True):
            parameter.set_value(value)
        return module

    sizes, placed = {path: weight_bytes(module) for path, module in modules.items()}, {}
    with tqdm(
        total=sum(sizes.values()), desc="Loading weights", unit="B", unit_scale=True, leave=False, disable=None
    ) as bar:
        # The largest go first, while there is most room for the copies that placing them takes.
        for path in sorted(modules, key=lambda path: -sizes[path]):
            placed[path] = jax.block_until_ready(place(filled(path)))
            bar.update(sizes[path])
    return jax.tree.unflatten(structure, [placed[path] for path in modules])
