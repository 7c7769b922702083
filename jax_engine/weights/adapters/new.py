"""Makes an adapter to train, with the names and the config that PEFT needs to open it."""

import json
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from jax_engine.core import checks
from jax_engine.model.architecture import Architecture
from jax_engine.model.decoder import Decoder
from jax_engine.weights.adapters.adapter import MAX_RANK, Adapter, Factors
from jax_engine.weights.adapters.config import ALL_LINEAR, MAX_ALPHA, LoraConfig
from jax_engine.weights.adapters.patterns import endings
from jax_engine.weights.adapters.targets import adaptable, targets_of
from jax_engine.weights.naming import Destination
from jax_engine.weights.transformers_names import held_weights, saved_tensors


class _Candidate(NamedTuple):
    """A matrix, or a stack of experts' matrices, that PEFT can adapt."""

    parameter: str  # its name in transformers
    destination: Destination
    modules: tuple[str, ...]  # the names that choose it: its own, and those that it has in a checkpoint

    @property
    def is_router(self) -> bool:
        return self.destination.path.endswith(".router")

    @property
    def is_in_all_linear(self) -> bool:
        """PEFT refuses an adapter on Mamba's output in some families."""
        path = self.destination.path
        return not self.is_router and not path.startswith("scorer.") and not path.endswith(".mamba.output")

    @property
    def is_linear_layer(self) -> bool:
        """PEFT reaches the others only by `target_parameters`."""
        return len(self.destination.shape) == 2 and not self.is_router

    @property
    def name(self) -> str:
        return self.modules[0] if self.is_linear_layer else self.parameter


def _candidates(architecture: Architecture) -> Iterator[_Candidate]:
    for path, module in adaptable(Decoder(architecture, np.float32)).items():
        saved = saved_tensors(architecture, path, module)
        for parameter, destination in held_weights(architecture, path, module):
            same = (name for name, part in saved if part.indices[0] in destination.indices and not part.expert)
            yield _Candidate(parameter, destination, tuple(name.removesuffix(".weight") for name in (parameter, *same)))


def _chosen(architecture: Architecture, target_modules: str | Sequence[str]) -> list[_Candidate]:
    candidates = list(_candidates(architecture))
    if isinstance(target_modules, str) and target_modules.lower() == ALL_LINEAR:
        return [candidate for candidate in candidates if candidate.is_in_all_linear]
    config = LoraConfig({"target_modules": target_modules or []})
    chosen = [candidate for candidate in candidates if any(map(config.targets_module, candidate.modules))]
    found = {ending for candidate in chosen for name in candidate.modules for ending in endings(name)}
    listed = [] if isinstance(target_modules, str) else target_modules or []
    unmatched = [name for name in listed if name not in found]
    if chosen and not unmatched:
        return chosen
    targets = targets_of(architecture)
    for name in sorted(targets.refused):
        if config.targets_module(name) and not any(ending in found for ending in endings(name)):
            targets.destination(name)  # It raises the reason.
    known = dict.fromkeys(candidate.modules[0].rpartition(".")[2] for candidate in candidates)
    raise ValueError(
        f"{checks.shown(unmatched[0] if unmatched else target_modules)} in target_modules matches no matrix; give "
        f"{ALL_LINEAR!r}, a regular expression for whole names, or a list of names such as {', '.join(known)}"
    )


def _initial_factors(generator: np.random.Generator, destination: Destination, rank: int) -> Factors:
    """PEFT's default: A is uniform within ±1/√inputs, and B is zero."""
    *experts, outputs, inputs = destination.shape
    uniform = generator.random((*experts, rank, inputs), np.float32)
    return Factors((2 * uniform - 1) / inputs**0.5, np.zeros((*experts, outputs, rank), np.float32))


def new_adapter(
    architecture: Architecture,
    base: str,
    rank: int,
    alpha: float | None,
    target_modules: str | Sequence[str],
    seed: int,
) -> Adapter:
    """`base` is the name of the model, which the adapter's config records."""
    rank = checks.integer("rank", rank, 1, MAX_RANK)
    alpha = checks.number("alpha", rank if alpha is None else alpha, 0, MAX_ALPHA, above=True)
    generator = np.random.default_rng(checks.integer("seed", seed, 0, checks.INT64_MAX))
    chosen = _chosen(architecture, target_modules)
    layers = [candidate for candidate in chosen if candidate.is_linear_layer]
    # The names are whole, since PEFT takes a short one such as down_proj to mean the experts too.
    config = {
        "peft_type": "LORA",
        "task_type": None if architecture.pools else "CAUSAL_LM",
        "base_model_name_or_path": base,
        "r": rank,
        "lora_alpha": int(alpha) if alpha.is_integer() else alpha,
        "target_modules": [layer.name for layer in layers],
        "target_parameters": [candidate.name for candidate in chosen if not candidate.is_linear_layer] or None,
        "fan_in_fan_out": any(layer.destination.transposed for layer in layers),
    }
    factors = {candidate.name: _initial_factors(generator, candidate.destination, rank) for candidate in chosen}
    scales = tuple((name, alpha / rank) for name in sorted(factors))
    return Adapter(jax.device_put(factors), scales, json.dumps(config))
