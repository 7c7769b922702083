"""Weights that a caller hands over, under their canonical names or under the family's."""

import difflib
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, product
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jax_engine.kernels.quantized import Quantized
from jax_engine.model.architecture import Architecture
from jax_engine.model.decoder import Decoder
from jax_engine.model.families import weight_names
from jax_engine.model.layers import Linear, Parameters
from jax_engine.weights.assembly import Part
from jax_engine.weights.lazy_tensor import LazyTensor
from jax_engine.weights.modules import canonical_names, expert_count, modules_of, parameters
from jax_engine.weights.naming import Destination, expected_biases, expected_weights

PartsByModule = dict[str, list[Part]]  # the parts for each module, by its path


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class WeightUpdate:
    """A caller's weights for some or all of a model, with every name, type and shape checked.

    It refers to the caller's arrays wherever they are, and has copied none of them.
    """

    parts: PartsByModule


def read_update(model: Decoder, tree: object) -> WeightUpdate:
    """Checks a caller's mapping or NNX state. One weight may come twice if it is the same, as a tied head does."""
    if not isinstance(tree, Mapping):
        raise ValueError(f"weights must be NNX state or a mapping of names to arrays, not {type(tree).__name__}")
    modules = modules_of(model)
    destinations = _destinations_by_name(model.architecture)
    parts: PartsByModule = {}
    filled_by: dict[tuple[str, int, int], Part] = {}
    names = weight_names(model.architecture)
    tensors = ((name, tensor) for name, tensor in flattened(tree) if not names.is_skipped(name))
    for part in chain.from_iterable(_checked_parts(name, tensor, destinations) for name, tensor in tensors):
        path = part.destination.path
        fillers = [filled_by.setdefault((path, *piece), part) for piece in _pieces_filled(part, modules[path])]
        earlier = next((filler for filler in fillers if filler is not part), None)
        if earlier is None:
            parts.setdefault(path, []).append(part)
        elif not _are_equal(earlier, part):
            raise ValueError(f"{part.name!r} and {earlier.name!r} are the same weight of this model, but they differ")
    if not parts:
        raise ValueError("weights is empty")
    return WeightUpdate(parts)


def check_complete(model: Decoder, update: WeightUpdate) -> None:
    missing = [
        name
        for path, module in modules_of(model).items()
        for name in missing_parameters(path, module, update.parts.get(path, []))
    ]
    if missing:
        raise ValueError(f"weights lacks {missing[0]!r}" + (f" and {len(missing) - 1} more" if missing[1:] else ""))


def missing_parameters(path: str, module: Linear | Parameters, parts: Sequence[Part]) -> list[str]:
    """The canonical names of the module's parameters that these parts do not wholly fill."""
    filled = {piece for part in parts for piece in _pieces_filled(part, module)}
    return [
        name
        for index, name in enumerate(canonical_names(path, module))
        if any((index, expert) not in filled for expert in range(expert_count(module) or 1))
    ]


@lru_cache(maxsize=4)
def _destinations_by_name(architecture: Architecture) -> dict[str, list[Destination]]:
    """Every name that a caller may use: those of all the family's spellings, and the canonical ones.

    A name has several destinations if its tensor is cut over several modules.
    """
    names = weight_names(architecture)
    destinations: dict[str, list[Destination]] = {}
    for path, module in modules_of(Decoder(architecture, jnp.float32)).items():
        in_module: dict[str, Destination] = {}
        for spelling in names.spellings(path):
            for tensor in chain(expected_weights(path, module, spelling), expected_biases(path, module, spelling)):
                in_module |= dict.fromkeys(tensor.names, tensor.destination)
        for index, name in enumerate(canonical_names(path, module)):
            in_module[name] = Destination(path, range(index, index + 1), parameters(module)[index].shape)
        for name, destination in in_module.items():
            destinations.setdefault(name, []).append(destination)
    return destinations


def flattened(tree: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, Mapping):
            yield from flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value.get_value() if isinstance(value, nnx.Variable) else value


def _checked_parts(name: str, tensor: Any, destinations: Mapping[str, list[Destination]]) -> list[Part]:
    if name not in destinations:
        raise ValueError(f"the model has no weight {name[:200]!r}{_suggestion(name, destinations)}")
    if not isinstance(tensor, jax.Array | np.ndarray | LazyTensor | Quantized):
        raise ValueError(f"the weight {name!r} must be a JAX or NumPy array, not {type(tensor).__name__}")
    if not isinstance(tensor, Quantized) and not jnp.issubdtype(tensor.dtype, jnp.floating):
        raise ValueError(f"the weight {name!r} must be floating-point, not {tensor.dtype}")
    first = destinations[name][0]
    shape = first.quantized_shape if isinstance(tensor, Quantized) else first.stored_shape
    if tensor.shape != shape:
        raise ValueError(f"the weight {name!r} has shape {tensor.shape}, but the model's is {shape}")
    return [Part(name, destination, tensor) for destination in destinations[name]]


def _suggestion(name: str, destinations: Mapping[str, object]) -> str:
    # A large mixture has too many names to compare with them all, so only those with the same numbers are tried.
    numbers = re.findall(r"\d+", name)
    candidates = [known for known in destinations if re.findall(r"\d+", known) == numbers]
    close = difflib.get_close_matches(name[:200], candidates, n=1)
    return f"; is it {close[0]!r}?" if close else ""


def _pieces_filled(part: Part, module: Linear | Parameters) -> Iterator[tuple[int, int]]:
    """Each (parameter index, expert) that the part fills. A module with no experts counts as expert 0."""
    destination = part.destination
    experts = range(expert_count(module) or 1) if destination.expert is None else [destination.expert]
    return product(destination.indices, experts)


def _are_equal(first: Part, second: Part) -> bool:
    if first.destination != second.destination:
        return False
    if len({jax.tree.structure(part.tensor) for part in (first, second)}) > 1:
        return False
    return first.tensor is second.tensor or jax.tree.all(jax.tree.map(np.array_equal, first.tensor, second.tensor))
