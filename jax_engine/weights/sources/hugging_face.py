"""Finds each module's weights among a checkpoint's tensors: plain or quantised, joined or apart, stacked or not."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, pairwise
from operator import itemgetter
from typing import Any

import numpy as np

from jax_engine.kernels.quantized import along_outputs
from jax_engine.model.layers import Linear, Norm
from jax_engine.model.weight_names import WeightNames
from jax_engine.weights.lazy_tensor import LazyTensor, end_to_end
from jax_engine.weights.quantization.choose import Scheme
from jax_engine.weights.quantization.matching import Weight, stack
from jax_engine.weights.sources.safetensors import Tensors

Shape = tuple[int, ...]
Convert = Callable[[np.ndarray], Weight]  # casts or quantises a stored array
Reader = Callable[[Convert], list[Weight]]


def _stacked(experts: Sequence[Any], name: str) -> Any:
    if isinstance(experts[0], LazyTensor):
        return end_to_end([expert.with_first_axis() for expert in experts])
    return stack(experts, name)


class HuggingFaceCheckpoint:
    def __init__(self, tensors: Tensors, names: WeightNames, scheme: Scheme | None, tied_head: bool) -> None:
        self._tensors = tensors
        self._names = names
        self._scheme = scheme
        self._tied_head = tied_head
        self.leaves_unread = False  # whether plain matrices come as `LazyTensor`, which can be cast but not quantised

    def claim(self, path: str, module: Linear | Norm) -> tuple[Reader, Reader]:
        """Checks that the module's tensors are there, and returns readers of its weights and of its biases."""
        names = self._spelling(path)
        transposed = self._names.transposed and path not in self._names.outer
        weights, biases = ([parameter.shape for parameter in each] for each in (module.weights, module.biases))
        return (
            self._claim_all(names, weights, partial(self._claim_weight, transposed=transposed)),
            self._claim_all(names, biases, lambda name, shape: self._tensors.claim(f"{name}.bias", shape)),
        )

    def finish(self) -> None:
        """Refuses a checkpoint with a tensor that no module claimed. It may hold a copy of a tied head."""
        head, embedding = (f"{self._spelling(path)[0]}.weight" for path in ("head", "embedding"))
        if self._tied_head and head in self._tensors.unclaimed:
            shape = self._tensors.shape(embedding)
            if not np.array_equal(self._tensors.claim(head, shape)(), self._tensors.claim(embedding, shape)()):
                raise ValueError(
                    f"{head!r} differs from {embedding!r}, but config.json sets tie_word_embeddings; "
                    "set that to false to use the stored head"
                )
        if unused := [name for name in sorted(self._tensors.unclaimed) if not self._is_harmless(name)]:
            more = f" and {len(unused) - 3} more" if len(unused) > 3 else ""
            raise ValueError(
                f"the checkpoint holds {', '.join(map(repr, unused[:3]))}{more}, which config.json has no place for"
            )

    def _is_harmless(self, name: str) -> bool:
        if name.endswith(".bias") and self._is_quantized(name.removesuffix(".bias")):
            # AutoGPTQ gave every quantised module a bias, of zeros where the model has none.
            return not self._tensors.claim(name, self._tensors.shape(name))().any()
        return name.endswith(self._names.skipped)

    def _is_quantized(self, name: str) -> bool:
        return self._scheme is not None and self._scheme.holds(self._tensors, name)

    def _spelling(self, path: str) -> list[str]:
        spellings = self._names.spellings(path)
        if self._tied_head and path == "embedding":  # A writer may keep the shared tensor under either name.
            spellings += self._names.spellings("head")
        for names in spellings:
            first = names[0].format(expert=0)
            if first in self._tensors or f"{first}.weight" in self._tensors or self._is_quantized(first):
                return names
        return spellings[0]

    def _claim_weight(self, name: str, shape: Shape, transposed: bool) -> Callable[[], Any]:
        if self._scheme and len(shape) == 2 and self._is_quantized(name):
            return self._scheme.claim(self._tensors, name, *shape)
        stored = name if name in self._tensors else f"{name}.weight"  # Stacked experts may have no suffix.
        shape = shape[::-1] if transposed else shape
        if self.leaves_unread and len(shape) > 1:
            unread = self._tensors.claim_unread(stored, shape)
            return lambda: unread.T if transposed else unread
        read = self._tensors.claim(stored, shape)
        return (lambda: read().T) if transposed else read

    def _claim_all(
        self, names: list[str], shapes: list[Shape], claim: Callable[[str, Shape], Callable[[], Weight]]
    ) -> Reader:
        if not shapes:
            return lambda _: []
        if "{expert}" in names[0]:
            inner = [shape[1:] for shape in shapes]
            each = [self._claim_all([n.format(expert=e) for n in names], inner, claim) for e in range(shapes[0][0])]
            return lambda convert: [
                _stacked(part, names[0]) for part in zip(*(read(convert) for read in each), strict=True)
            ]

        def converted(read: Callable[[], Any], convert: Convert) -> Any:
            if isinstance(stored := read(), LazyTensor):
                return stored.cast(convert)
            return convert(stored) if isinstance(stored, np.ndarray) else stored

        if len(names) == len(shapes):
            reads = [claim(name, shape) for name, shape in zip(names, shapes, strict=True)]
            return lambda convert: [converted(read, convert) for read in reads]
        axis = int(len(shapes[0]) == 3)  # that of the outputs
        ends = list(accumulate((shape[axis] for shape in shapes), initial=0))
        joined = claim(names[0], (*shapes[0][:axis], ends[-1], *shapes[0][axis + 1 :]))

        def split(convert: Convert) -> list[Weight]:
            whole = converted(joined, convert)
            return [
                along_outputs(itemgetter((slice(None),) * axis + (slice(*span),)), whole) for span in pairwise(ends)
            ]

        return split
