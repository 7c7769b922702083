"""A checkpoint in transformers' format, whose tensors have the family's names and may be quantised."""

import re
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from jax_engine.model.architecture import Architecture
from jax_engine.model.families import weight_names
from jax_engine.model.layers import Linear, Parameters
from jax_engine.model.weight_names import Spelling
from jax_engine.weights.assembly import Part, assemble
from jax_engine.weights.kv_scales import is_calibration, read_kv_scales
from jax_engine.weights.loading import Convert, Reader
from jax_engine.weights.naming import ExpectedTensor, expected_biases, expected_weights, tensor_names
from jax_engine.weights.quantization.choose import Scheme
from jax_engine.weights.quantization.fp8 import FP8
from jax_engine.weights.sources.safetensors import FLOATS, Tensors

_Claim = tuple[ExpectedTensor, Callable[[], Any]]  # a tensor whose header was checked, and a function that reads it
# These serve only to quantise a module's inputs, which the engine does not do by a checkpoint's rule.
_ACTIVATION_SCALE = re.compile(r"[._](input_(scale|scale_ub|global_scale|zero_point)|activation_scale)$")


class HuggingFaceCheckpoint:
    """A `Checkpoint` of safetensors files. It has a `scheme` if its config.json has a quantization_config."""

    def __init__(self, tensors: Tensors, architecture: Architecture, scheme: Scheme | None) -> None:
        self._tensors = tensors
        self._tied_head = architecture.tied_head and not architecture.pools
        self._names = weight_names(architecture)
        self._scheme = scheme
        # If this is set, each plain matrix comes as a `LazyTensor`, which can be cast but not quantised.
        self.reads_lazily = False
        self.kv_scales = read_kv_scales(tensors)

    def claim(self, path: str, module: Linear | Parameters) -> tuple[Reader, Reader]:
        spelling = self._spelling(path)
        lazily = self.reads_lazily and isinstance(module, Linear) and not (spelling.head_rows or spelling.stored_as)
        weights = [(tensor, self._claim_weight(tensor, lazily)) for tensor in expected_weights(path, module, spelling)]
        biases = [(tensor, self._claim_bias(tensor)) for tensor in expected_biases(path, module, spelling)]

        def values(claims: Iterable[_Claim], convert: Convert) -> list[Any]:
            parts = (Part(tensor.names[0], tensor.destination, read()) for tensor, read in claims)
            return assemble(spelling.modules[0], module, parts, lambda _, array: convert(array))

        first_bias = len(module.weights)
        return (
            lambda convert: values(weights, convert)[:first_bias],
            lambda convert: values(biases, convert)[first_bias:] if biases else [],
        )

    def finish(self) -> None:
        if self._tied_head:
            self._claim_copy_of_tied_head()
        self.refuse_unused(lambda _: True)

    def refuse_unused(self, is_checked: Callable[[str], bool]) -> None:
        """Refuses the tensors that no module has claimed, among those whose names `is_checked` picks."""
        if unused := [
            name for name in sorted(filter(is_checked, self._tensors.unclaimed)) if not self._is_harmless(name)
        ]:
            more = f" and {len(unused) - 3} more" if len(unused) > 3 else ""
            raise ValueError(
                f"the checkpoint holds {', '.join(map(repr, unused[:3]))}{more}, which config.json has no place for"
            )

    def _spelling(self, path: str) -> Spelling:
        """The first spelling that the checkpoint has. If it has none, this is the one that the error will name."""
        spellings = self._names.spellings(path)
        for spelling in spellings:
            module = spelling.modules[0].format(expert=0)
            names = (module, *tensor_names(module, "weight"))
            if any(name in self._tensors for name in names) or self._is_quantized(module):
                return spelling
        return spellings[0]

    def _is_quantized(self, module: str) -> bool:
        return self._scheme is not None and self._scheme.holds(self._tensors, module)

    def _claim_weight(self, tensor: ExpectedTensor, lazily: bool) -> Callable[[], Any]:
        destination = tensor.destination
        if self._scheme and len(destination.quantized_shape) >= 2 and self._is_quantized(tensor.module):
            return self._scheme.claim(self._tensors, tensor.module, *destination.quantized_shape)
        if lazily:
            lazy = self._tensors.claim_lazy(self._stored_name(tensor), destination.stored_shape)
            return lambda: lazy
        return self._tensors.claim(self._stored_name(tensor), destination.stored_shape)

    def _claim_bias(self, tensor: ExpectedTensor) -> Callable[[], np.ndarray]:
        return self._tensors.claim(self._stored_name(tensor), tensor.destination.stored_shape)

    def _stored_name(self, tensor: ExpectedTensor) -> str:
        return next((name for name in tensor.names if name in self._tensors), tensor.names[0])

    def _claim_copy_of_tied_head(self) -> None:
        """Some writers store a tied head as well as the embedding. The two must then be equal."""
        head = f"{self._spelling('head').modules[0]}.weight"
        embedding = f"{self._spelling('embedding').modules[0]}.weight"
        if head not in self._tensors.unclaimed:
            return
        shape = self._tensors.shape(embedding)
        if not np.array_equal(self._tensors.claim(head, shape)(), self._tensors.claim(embedding, shape)()):
            raise ValueError(
                f"{head!r} differs from {embedding!r}, but config.json sets tie_word_embeddings; "
                "set that to false to use the stored head"
            )

    def _is_harmless(self, name: str) -> bool:
        """Whether a tensor that no module claimed can be left out with no effect on the model."""
        if self._scheme and _ACTIVATION_SCALE.search(name):
            return True
        module, _, kind = name.rpartition(".")
        if kind in ("bias", "weight_zero_point") and self._is_quantized(module):
            # AutoGPTQ gave every quantised module a bias, of zeros where the model has none. Early versions of
            # compressed-tensors did the same with zero points for FP8.
            return not self._tensors.claim(name, self._tensors.shape(name), (*FLOATS, FP8))().any()
        return self._names.is_skipped(name) or is_calibration(name)
