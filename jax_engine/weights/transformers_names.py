"""Chooses, among a family's spellings, the one that transformers saves and the one that its modules have."""

from jax_engine.model.architecture import Architecture
from jax_engine.model.families import weight_names
from jax_engine.model.layers import Linear, Parameters
from jax_engine.weights.naming import Destination, ExpectedTensor, expected_biases, expected_weights

NamedTensors = list[tuple[str, Destination]]
_STACKED = r"^[^{]*$"


def _named(tensor: ExpectedTensor) -> tuple[str, Destination]:
    """A stack of experts that is named like a projection is a bare parameter."""
    is_bare = tensor.module.endswith("_proj") and not tensor.destination.head_rows
    return tensor.names[-1 if is_bare else 0], tensor.destination


def saved_tensors(architecture: Architecture, path: str, module: Linear | Parameters) -> NamedTensors:
    """The tensors that hold the module in a folder that transformers saved."""
    names = weight_names(architecture)
    spelling = names.best_spelling(path, names.saved_as)
    return list(map(_named, (*expected_weights(path, module, spelling), *expected_biases(path, module, spelling))))


def held_weights(architecture: Architecture, path: str, module: Linear) -> NamedTensors:
    """The parameters that hold the module's matrices once transformers has loaded it, which are what PEFT adapts.

    Experts are stacked there. A model that pools is loaded without the class that adds a head.
    """
    names = weight_names(architecture)
    under_head = "" if architecture.pools else r"model\."
    under_wrapper = "" if architecture.family == architecture.text_family else r"(language|text)_model\."
    prefix = rf"^{under_head}{under_wrapper}(?!(model|language_model|transformer|backbone)\.)"
    spelling = names.best_spelling(path, (prefix, _STACKED, *names.held_as))
    return list(map(_named, expected_weights(path, module, spelling)))
