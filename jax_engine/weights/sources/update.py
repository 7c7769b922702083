"""Weights that a caller hands over, under the decoder's own names or a Hugging Face checkpoint's."""

import difflib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import accumulate, pairwise, product
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jax_engine.kernels.quantized import Quantized
from jax_engine.model.architecture import Architecture
from jax_engine.model.decoder import Decoder
from jax_engine.model.families import FAMILIES
from jax_engine.model.layers import Linear, Norm
from jax_engine.weights.loading import modules_of


class Place(NamedTuple):
    """Where a named array goes. A module's slots are its weights and then its biases."""

    path: str
    slots: range  # Several lie end to end in the array, along their outputs.
    shape: tuple[int, ...]
    expert: int | None = None  # if the array is only this one's
    transposed: bool = False


class Part(NamedTuple):
    name: str
    place: Place
    array: Any


Given = dict[str, list[Part]]  # by the module's path


def parameters(module: Linear | Norm) -> list[nnx.Param[Any]]:
    return [*module.weights, *module.biases]


def _experts(module: Linear | Norm) -> int:
    return module.experts if isinstance(module, Linear) else 0


def _own_names(path: str, module: Linear | Norm) -> list[str]:
    return [f"{path}.{kind}.{at}" for kind in ("weights", "biases") for at in range(len(getattr(module, kind)))]


def _stored_names(spec: Architecture, path: str, module: Linear | Norm) -> Iterator[tuple[str, Place]]:
    names, shapes = FAMILIES[spec.family].weight_names, [parameter.shape for parameter in parameters(module)]
    spellings = names.spellings(path) + (names.spellings("head") if spec.tied_head and path == "embedding" else [])
    kinds = {".weight": range(len(module.weights)), ".bias": range(len(module.weights), len(shapes))}
    for spelling, (suffix, slots) in product(spellings, kinds.items()):
        apart, stacked = "{expert}" in spelling[0], _experts(module) > 0
        transposed = names.transposed and path not in names.outer
        groups = [slots] if len(spelling) == 1 else [range(slot, slot + 1) for slot in slots]
        for name, group in zip(spelling, filter(None, groups), strict=False):
            outputs = sum(shapes[slot][stacked] for slot in group)
            shape = (*shapes[group[0]][: stacked and not apart], outputs, *shapes[group[0]][stacked + 1 :])
            for expert in range(_experts(module)) if apart else [None]:
                place = Place(path, group, shape[::-1] if transposed else shape, expert, transposed)
                yield name.format(expert=expert) + suffix, place
                if stacked and not apart and suffix == ".weight":  # Stacked experts may have no suffix.
                    yield name, place


@lru_cache(maxsize=4)
def _places(spec: Architecture) -> dict[str, Place]:
    places: dict[str, Place] = {}
    for path, module in modules_of(Decoder(spec, jnp.float32)).items():
        places.update(_stored_names(spec, path, module))
        for slot, (name, parameter) in enumerate(zip(_own_names(path, module), parameters(module), strict=True)):
            places[name] = Place(path, range(slot, slot + 1), parameter.shape)
    return places


def _flattened(tree: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value.get_value() if isinstance(value, nnx.Variable) else value


def _pieces(part: Part, module: Linear | Norm) -> Iterator[tuple[int, int]]:
    """Each (slot, expert) that the part fills. A module with no experts counts as expert 0."""
    experts = range(_experts(module) or 1) if part.place.expert is None else [part.place.expert]
    return product(part.place.slots, experts)


def _checked(name: str, array: Any, places: Mapping[str, Place]) -> Part:
    if name not in places:
        numbers = re.findall(r"\d+", name)  # A large mixture has too many names to compare with them all.
        close = difflib.get_close_matches(name[:200], [n for n in places if re.findall(r"\d+", n) == numbers], n=1)
        raise ValueError(f"the model has no weight {name[:200]!r}" + (f"; is it {close[0]!r}?" if close else ""))
    if not isinstance(array, jax.Array | np.ndarray | Quantized):
        raise ValueError(f"the weight {name!r} must be a JAX or NumPy array, not {type(array).__name__}")
    if not isinstance(array, Quantized) and not jnp.issubdtype(array.dtype, jnp.floating):
        raise ValueError(f"the weight {name!r} must be floating-point, not {array.dtype}")
    if array.shape != places[name].shape:
        raise ValueError(f"the weight {name!r} has shape {array.shape}, but the model's is {places[name].shape}")
    return Part(name, places[name], array)


def read_given(model: Decoder, tree: object) -> Given:
    """Checks every name, type and shape. One weight may come twice if it is the same, as a tied head does."""
    if not isinstance(tree, Mapping):
        raise ValueError(f"weights must be NNX state or a mapping of names to arrays, not {type(tree).__name__}")
    spec, modules = model.architecture, modules_of(model)
    places, ignored = _places(spec), FAMILIES[spec.family].weight_names.skipped
    given: Given = {}
    owners: dict[tuple[str, int, int], Part] = {}
    for name, array in _flattened(tree):
        if name.endswith(ignored):
            continue
        part = _checked(name, array, places)
        path = part.place.path
        others = [owners.setdefault((path, *piece), part) for piece in _pieces(part, modules[path])]
        if (other := next((other for other in others if other is not part), None)) is None:
            given.setdefault(path, []).append(part)
        elif other.place != part.place or not (other.array is array or np.array_equal(other.array, array)):
            raise ValueError(f"{name!r} and {other.name!r} are the same weight of this model, but they differ")
    if not given:
        raise ValueError("weights is empty")
    return given


def lacking(path: str, module: Linear | Norm, parts: Sequence[Part]) -> list[str]:
    """The names of the module's slots that these parts do not wholly fill."""
    filled = {piece for part in parts for piece in _pieces(part, module)}
    return [
        name
        for slot, name in enumerate(_own_names(path, module))
        if any((slot, expert) not in filled for expert in range(_experts(module) or 1))
    ]


def check_complete(model: Decoder, given: Given) -> None:
    names = [name for path, module in modules_of(model).items() for name in lacking(path, module, given.get(path, []))]
    if names:
        raise ValueError(f"weights lacks {names[0]!r}" + (f" and {len(names) - 1} more" if names[1:] else ""))


def assembled(
    module: Linear | Norm, parts: Sequence[Part], convert: Callable[[int, Any], Any], held: Sequence[Any] = ()
) -> list[Any]:
    """The value of each slot. `convert(slot, array)` casts or quantises one, and `held` fills the parts' gaps."""
    shapes, stacked = [parameter.shape for parameter in parameters(module)], _experts(module) > 0
    pieces = {}
    for _, (_, slots, _, expert, transposed), array in parts:
        array, outer = array.T if transposed else array, (slice(None),) * (stacked and expert is None)
        spans = pairwise(accumulate((shapes[slot][stacked] for slot in slots), initial=0))
        for slot, span in zip(slots, spans, strict=True):
            pieces[slot, expert] = convert(slot, array[(*outer, slice(*span))] if len(slots) > 1 else array)

    def value(slot: int) -> Any:
        experts = range(_experts(module))
        if not any((slot, expert) in pieces for expert in experts):
            return pieces[slot, None] if (slot, None) in pieces else held[slot]
        each = [pieces[slot, e] if (slot, e) in pieces else jax.tree.map(itemgetter(e), held[slot]) for e in experts]
        return jax.tree.map(lambda *arrays: arrays[0].__array_namespace__().stack(arrays), *each)

    return [value(slot) for slot in range(len(shapes))]
