"""Finds and replaces the modules that hold a decoder's weights, and the parameters within one module."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
from flax import nnx

from jax_engine.model.decoder import Decoder
from jax_engine.model.encoders.description import ENCODER
from jax_engine.model.layers import Linear, Parameters
from jax_engine.weights.placement.mesh import PlacedLinear


def _is_module(node: object) -> bool:
    return isinstance(node, Linear | PlacedLinear | Parameters)


def _path(keys: tuple[Any, ...]) -> str:
    return jax.tree_util.keystr(keys, simple=True, separator=".")


def modules_of(model: Decoder) -> dict[str, Any]:
    """Each `Parameters`, `Linear` or `PlacedLinear` by its path, such as layers.0.attention.output."""
    return {_path(keys): module for keys, module in jax.tree.leaves_with_path(model, is_leaf=_is_module)}


def in_image_encoder(path: str) -> bool:
    return path.startswith(f"{ENCODER}.")


def with_modules(model: Decoder, modules: Mapping[str, Any]) -> Decoder:
    """A copy of the decoder that has these modules in place of its own."""
    return jax.tree.map_with_path(lambda keys, _: modules[_path(keys)], model, is_leaf=_is_module)


def parameters(module: Linear | Parameters) -> list[nnx.Param[Any]]:
    """The module's weights and then its biases. A parameter's index is its position in this list."""
    return [*module.weights, *module.biases]


def canonical_names(path: str, module: Linear | Parameters) -> list[str]:
    """The names of the module's parameters in `llm.weights()` and in a saved checkpoint."""
    weights = [f"{path}.weights.{index}" for index in range(len(module.weights))]
    biases = [f"{path}.biases.{index}" for index in range(len(module.biases))]
    return weights + biases


def expert_count(module: Linear | Parameters) -> int:
    """It is 0 unless the module is a stack of experts."""
    return module.experts if isinstance(module, Linear) else 0


def with_values(module: Linear | Parameters, values: Sequence[Any]) -> Any:
    """A copy of the module whose parameters have these values."""
    module = jax.tree.map(lambda leaf: leaf, module)
    for parameter, value in zip(parameters(module), values, strict=True):
        parameter.set_value(value)
    return module
