"""Applies a family's table of weight names: which tensors hold a module, what shapes they have, and where each goes.

Loading looks for these tensors in a checkpoint, and an update looks up its caller's names among them.
"""

from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import Literal, NamedTuple

from jax_engine.model.layers import Linear, Parameters
from jax_engine.model.weight_names import HeadRows, Spelling
from jax_engine.weights.modules import expert_count, parameters

Shape = tuple[int, ...]


class Destination(NamedTuple):
    """What one tensor fills in the decoder, and how it must be reshaped on the way."""

    path: str  # of the module
    indices: range  # of the module's parameters. If there are several, the tensor joins them along their outputs.
    shape: Shape  # of the parameters that it fills, when they are joined
    expert: int | None = None  # It is set if the tensor holds just one expert of a stack.
    transposed: bool = False
    turns: int = 1  # Joined parameters take this many turns along the outputs, each with an equal part of its own.
    middle_axis: bool = False
    head_rows: HeadRows | None = None
    stored_as: Shape | None = None

    @property
    def untransposed_shape(self) -> Shape:
        return (*self.shape[:-2], self.shape[-1], self.shape[-2]) if self.transposed else self.shape

    @property
    def stored_shape(self) -> Shape:
        shape = self.untransposed_shape
        if self.stored_as is not None:
            return self.stored_as
        if self.head_rows:
            heads, _, inputs = shape
            return heads * self.head_rows.total, inputs
        return (shape[0], 1, *shape[1:]) if self.middle_axis else shape

    @property
    def quantized_shape(self) -> Shape:
        """The shape of a `Quantized` under the tensor's name. It is [outputs, inputs] even if floats are transposed."""
        return self.stored_shape if self.head_rows else self.shape


class ExpectedTensor(NamedTuple):
    """A tensor that a spelling calls for."""

    module: str  # the checkpoint's name for its module, with which the names of quantised tensors begin too
    names: tuple[str, ...]  # It may be stored under any one of these. The first is the usual one.
    destination: Destination


def tensor_names(module: str, kind: Literal["weight", "bias"]) -> tuple[str, ...]:
    """The usual name, and then the one that the first BERT checkpoints give a layer norm's tensor."""
    older = {"weight": "gamma", "bias": "beta"}[kind]
    return (f"{module}.{kind}", f"{module}.{older}") if module.endswith("LayerNorm") else (f"{module}.{kind}",)


def expected_weights(path: str, module: Linear | Parameters, spelling: Spelling) -> Iterator[ExpectedTensor]:
    whole = Destination(
        path,
        range(len(module.weights)),
        shape=(),
        transposed=spelling.transposed,
        middle_axis=spelling.middle_axis,
        head_rows=spelling.head_rows,
        stored_as=spelling.stored_as,
    )
    for name, destination in _destinations(module, spelling, whole):
        names = (name,) if spelling.bare else tensor_names(name, "weight")
        # In transformers, a stack of experts may be a bare parameter, whose name has no suffix.
        is_stack = len(destination.shape) == 3
        yield ExpectedTensor(name, (*names, name) if is_stack else names, destination)


def expected_biases(path: str, module: Linear | Parameters, spelling: Spelling) -> Iterator[ExpectedTensor]:
    whole = Destination(path, range(len(module.weights), len(parameters(module))), shape=())
    for name, destination in _destinations(module, spelling, whole):
        is_stack = len(destination.shape) == 2
        names = tensor_names(name, "bias")
        yield ExpectedTensor(name, (*names, f"{name}_bias") if is_stack else names, destination)


def _destinations(
    module: Linear | Parameters, spelling: Spelling, whole: Destination
) -> Iterator[tuple[str, Destination]]:
    """Each of the checkpoint's modules that holds some of the parameters of `whole`, and what its tensor fills."""
    names = spelling.modules
    counts = spelling.counts or ([len(whole.indices)] if len(names) == 1 else [1] * len(names))
    groups = [whole.indices[start:stop] for start, stop in pairwise(accumulate(counts, initial=0))]
    turns = _head_count(module) if spelling.interleaved else 1
    destinations = [
        (name, whole._replace(indices=group, shape=_joined_shape(module, group), turns=turns if len(group) > 1 else 1))
        for name, group in zip(names, groups, strict=True)
        if group
    ]
    if "{expert}" not in spelling.names:
        yield from destinations
        return
    for expert in range(expert_count(module)):
        for name, stack in destinations:
            yield name.format(expert=expert), stack._replace(shape=stack.shape[1:], expert=expert)


def _head_count(module: Linear | Parameters) -> int:
    """The heads of the module's first weight, or its rows if it has no heads."""
    outputs: int = module.weights[0].shape[1 if expert_count(module) else 0]
    return outputs // module.head_sizes[0] if module.head_sizes else outputs


def _joined_shape(module: Linear | Parameters, indices: range) -> Shape:
    shapes = [parameters(module)[index].shape for index in indices]
    output_axis = 1 if expert_count(module) else 0
    outputs = sum(shape[output_axis] for shape in shapes)
    return (*shapes[0][:output_axis], outputs, *shapes[0][output_axis + 1 :])
