"""Makes a module's canonical weights from the tensors that hold them: transposes, converts, splits and stacks.

Every rule for reshaping a tensor is here, for loading and for updates alike. A tensor may be a NumPy array, a JAX array
or tracer, a `LazyTensor` or a `Quantized`, so a rule can use only what they all offer.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, pairwise
from operator import itemgetter
from typing import Any

import jax
import numpy as np

from jax_engine.kernels.quantized import Quantized, along_outputs, values_of
from jax_engine.model.layers import Linear, Parameters
from jax_engine.weights.lazy_tensor import LazyTensor, concatenate
from jax_engine.weights.modules import expert_count, parameters
from jax_engine.weights.naming import Destination
from jax_engine.weights.quantization.matching import stack_quantized

# Casts or quantises an array of floats, for the module's parameter of this index.
ConvertParameter = Callable[[int, Any], Any]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Part:
    """One tensor from a source, and where it goes."""

    name: str = field(metadata={"static": True})
    destination: Destination = field(metadata={"static": True})
    tensor: Any


def assemble(name: str, module: Linear | Parameters, parts: Iterable[Part], convert: ConvertParameter) -> list[Any]:
    """The value of each of the module's parameters, once these parts are put in. `name` is for error messages.

    A parameter or an expert that no part fills keeps the module's value. Each part is released as soon as it is
    converted, so a source that reads them on demand holds only one unconverted tensor at a time.
    """
    pieces: dict[tuple[int, int | None], Any] = {}
    for pieces_of_part in map(partial(_canonical_pieces, module, convert), parts):
        pieces |= pieces_of_part

    def value(index: int, current: Any) -> Any:
        experts = range(expert_count(module))
        if not any((index, expert) in pieces for expert in experts):
            return pieces.get((index, None), current)
        matrices = [
            pieces[index, expert] if (index, expert) in pieces else jax.tree.map(itemgetter(expert), current)
            for expert in experts
        ]
        return _stack(matrices, name)

    return [value(index, parameter.get_value()) for index, parameter in enumerate(parameters(module))]


def _canonical_pieces(
    module: Linear | Parameters, convert: ConvertParameter, part: Part
) -> dict[tuple[int, int | None], Any]:
    """The part's tensor in canonical layout, cut into one piece for each (parameter index, expert) that it fills."""
    destination = part.destination
    tensor = part.tensor
    if rows := destination.head_rows:
        # A quantised matrix cannot be transposed, so one that is cut into heads is kept as floats.
        heads, _, inputs = destination.untransposed_shape
        tensor = values_of(tensor).reshape(heads, rows.total, inputs)[:, rows.start : rows.stop]
    if not isinstance(tensor, Quantized):  # A quantised matrix is [outputs, inputs], whatever the family.
        tensor = tensor if destination.stored_as is None else tensor.reshape(destination.shape)
        tensor = tensor[:, 0] if destination.middle_axis else tensor
        tensor = tensor.mT if destination.transposed else tensor
        convert_array = partial(convert, destination.indices[0])
        tensor = tensor.cast(convert_array) if isinstance(tensor, LazyTensor) else convert_array(tensor)
    pieces = split_outputs(module, destination, tensor)
    return {(index, destination.expert): piece for index, piece in zip(destination.indices, pieces, strict=True)}


def split_outputs(module: Linear | Parameters, destination: Destination, tensor: Any) -> list[Any]:
    """Cuts a tensor that joins several parameters along their outputs."""
    if len(destination.indices) == 1:
        return [tensor]
    output_axis = 1 if expert_count(module) else 0
    widths = [parameters(module)[index].shape[output_axis] for index in destination.indices]
    all_experts = (slice(None),) if expert_count(module) and destination.expert is None else ()
    return [along_outputs(itemgetter((*all_experts, rows)), tensor) for rows in joined_rows(widths, destination.turns)]


def joined_rows(widths: Sequence[int], turns: int) -> Sequence[slice | np.ndarray]:
    """The rows that each parameter has in a tensor that joins them."""
    spans = [slice(*span) for span in pairwise(accumulate((width // turns for width in widths), initial=0))]
    if turns == 1:
        return spans
    rows = np.arange(sum(widths)).reshape(turns, -1)
    return [rows[:, span].ravel() for span in spans]


def _stack(experts: Sequence[Any], name: str) -> Any:
    if any(isinstance(expert, Quantized) for expert in experts):
        return stack_quantized(experts, name)
    if isinstance(experts[0], LazyTensor):
        return concatenate([expert.with_first_axis() for expert in experts])
    return experts[0].__array_namespace__().stack(experts)
