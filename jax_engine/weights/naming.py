"""Applies a family's table of weight names: which tensors hold a module, what shapes they have, and where each goes.

Loading looks for these tensors in a checkpoint, and an update looks up its caller's names among them.
"""

from collections.abc import Iterator
from typing import NamedTuple

from jax_engine.model.architecture import Architecture
from jax_engine.model.families import FAMILIES
from jax_engine.model.layers import Linear, Norm
from jax_engine.model.weight_names import Spelling
from jax_engine.weights.modules import expert_count, parameters

Shape = tuple[int, ...]


class Destination(NamedTuple):
    """What one tensor fills in the decoder, and how it must be reshaped on the way."""

    path: str  # of the module
    indices: range  # of the module's parameters. If there are several, the tensor joins them along their outputs.
    shape: Shape  # of the whole tensor, once any transposition is undone
    expert: int | None = None  # It is set if the tensor holds just one expert of a stack.
    transposed: bool = False

    @property
    def stored_shape(self) -> Shape:
        return (*self.shape[:-2], self.shape[-1], self.shape[-2]) if self.transposed else self.shape


class ExpectedTensor(NamedTuple):
    """A tensor that a spelling calls for."""

    module: str  # the checkpoint's name for its module, with which the names of quantised tensors begin too
    names: tuple[str, ...]  # It may be stored under any one of these. The first is the usual one.
    destination: Destination


def spellings_of(architecture: Architecture, path: str) -> list[Spelling]:
    names = FAMILIES[architecture.family].weight_names
    if architecture.tied_head and path == "embedding":  # A writer may keep the shared tensor under either name.
        return names.spellings(path) + names.spellings("head")
    return names.spellings(path)


def is_skipped(architecture: Architecture, name: str) -> bool:
    return name.endswith(FAMILIES[architecture.family].weight_names.skipped)


def expected_weights(path: str, module: Linear | Norm, spelling: Spelling) -> Iterator[ExpectedTensor]:
    indices = range(len(module.weights))
    for name, destination in _destinations(path, module, spelling, indices, spelling.transposed):
        # In transformers, a stack of experts may be a bare parameter, whose name has no suffix.
        is_stack = len(destination.shape) == 3
        yield ExpectedTensor(name, (f"{name}.weight", name) if is_stack else (f"{name}.weight",), destination)


def expected_biases(path: str, module: Linear | Norm, spelling: Spelling) -> Iterator[ExpectedTensor]:
    indices = range(len(module.weights), len(module.weights) + len(module.biases))
    for name, destination in _destinations(path, module, spelling, indices, transposed=False):
        yield ExpectedTensor(name, (f"{name}.bias",), destination)


def _destinations(
    path: str, module: Linear | Norm, spelling: Spelling, indices: range, transposed: bool
) -> Iterator[tuple[str, Destination]]:
    """Each of the checkpoint's modules that holds some of these parameters, and what its tensor fills."""
    if not indices:
        return
    names = spelling.modules
    groups = [indices] if len(names) == 1 else [range(index, index + 1) for index in indices]
    shapes = [_joined_shape(module, group) for group in groups]
    if "{expert}" not in spelling.names:
        for name, group, shape in zip(names, groups, shapes, strict=True):
            yield name, Destination(path, group, shape, None, transposed)
        return
    for expert in range(expert_count(module)):
        for name, group, shape in zip(names, groups, shapes, strict=True):
            yield name.format(expert=expert), Destination(path, group, shape[1:], expert, transposed)


def _joined_shape(module: Linear | Norm, indices: range) -> Shape:
    shapes = [parameters(module)[index].shape for index in indices]
    output_axis = 1 if expert_count(module) else 0
    outputs = sum(shape[output_axis] for shape in shapes)
    return (*shapes[0][:output_axis], outputs, *shapes[0][output_axis + 1 :])
