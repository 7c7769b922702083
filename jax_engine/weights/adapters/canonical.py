"""Turns an adapter's factors into those of the decoder's own matrices, which `forward` and the engine multiply by."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_engine.model.architecture import Architecture
from jax_engine.model.decoder import Decoder
from jax_engine.weights.adapters.adapter import MAX_RANK, Adapter, Factors
from jax_engine.weights.adapters.targets import adaptable, targets_of
from jax_engine.weights.assembly import split_outputs
from jax_engine.weights.naming import Destination

# By a module's path, with an entry for each of its weights. B includes the scale, and has the canonical order of rows.
CanonicalFactors = dict[str, tuple[Factors | None, ...]]


@dataclass(frozen=True, eq=False)
class LoadedAdapter:
    """An adapter that was checked against one model. Its arrays have that model's dtype, and nobody else holds them."""

    digest: bytes  # the SHA-256 of the factors
    rank: int  # the largest
    factors: CanonicalFactors = field(repr=False)

    @cached_property
    def nbytes(self) -> int:
        return sum(factor.nbytes for factor in jax.tree.leaves(self.factors))


def loaded(adapter: Adapter, unfilled: Decoder) -> LoadedAdapter:
    """It uses only NumPy, so that loading an adapter compiles nothing."""
    check_adapter(adapter, unfilled.architecture, is_traceable=False)
    modules = adaptable(unfilled)
    digest = hashlib.sha256()
    factors: CanonicalFactors = {}
    with np.errstate(over="ignore", invalid="ignore"):
        for path, entries in sorted(canonical_factors(adapter, unfilled, np).items()):
            dtype = modules[path].weights[0].dtype
            factors[path] = tuple(
                entry and Factors(*(np.array(factor, dtype, order="C") for factor in entry)) for entry in entries
            )
            digest.update(f"{path} {dtype} {[entry and entry.b.shape for entry in entries]}".encode())
            for factor in jax.tree.leaves(factors[path]):
                if not np.isfinite(factor).all():
                    raise ValueError(f"the adapter's values for {path} are not all finite in {np.dtype(dtype)}")
                digest.update(factor.view(np.uint8).data)
    rank = max(entry.rank for entries in factors.values() for entry in entries if entry)
    return LoadedAdapter(digest.digest(), rank, factors)


def canonical_factors(adapter: Adapter, unfilled: Decoder, xp: ModuleType) -> CanonicalFactors:
    """A checked adapter's factors, in float32. `xp` is numpy, or jax.numpy where they may be traced."""
    modules = adaptable(unfilled)
    targets = targets_of(unfilled.architecture)
    scales = dict(adapter.scales)
    # For each of a module's weights, the factors by expert, or under None if they are for the whole weight.
    pieces: dict[str, list[dict[int | None, Factors]]] = {}
    for name, factors in adapter.factors.items():
        destination = targets.destination(name)
        module = modules[destination.path]
        a, b = (xp.asarray(factor, np.float32) for factor in factors)
        of_module = pieces.setdefault(destination.path, [{} for _ in module.weights])
        for index, rows in zip(destination.indices, split_outputs(module, destination, b * scales[name]), strict=True):
            taken = of_module[index]
            if taken and (destination.expert is None or destination.expert in taken or None in taken):
                raise ValueError(f"the adapter changes the matrix of {name!r} under another name too")
            taken[destination.expert] = Factors(a, rows)
    return {
        path: tuple(_joined(by_expert, modules[path].experts, xp) for by_expert in of_module)
        for path, of_module in pieces.items()
    }


def check_adapter(adapter: object, architecture: Architecture, is_traceable: bool = True) -> None:
    """Checks a caller's adapter against the model. `is_traceable` allows arrays whose values cannot be read yet."""
    if not isinstance(adapter, Adapter):
        raise ValueError(f"adapter must come from new_adapter or load_adapter, and not be a {type(adapter).__name__}")
    if not adapter.factors:
        raise ValueError("the adapter is empty")
    targets = targets_of(architecture)
    scales = dict(adapter.scales)
    for name, factors in adapter.factors.items():
        _check_factors(name, factors, targets.destination(name))
        if name not in scales:
            raise ValueError(f"the adapter has no scale for {name!r}, which it was not made with")
        for factor in factors:
            if isinstance(factor, jax.core.Tracer):
                if not is_traceable:
                    raise ValueError("the adapter is being traced; only forward takes one inside jit or grad")
            elif isinstance(factor, jax.Array) and factor.is_deleted():
                raise ValueError(f"the adapter's factors for {name!r} have been deleted, or donated to a function")


def _check_factors(name: str, factors: Any, destination: Destination) -> None:
    is_pair = isinstance(factors, tuple) and len(factors) == 2
    if not is_pair or not all(isinstance(factor, jax.Array | np.ndarray) for factor in factors):
        raise ValueError(f"the adapter's factors for {name!r} must be two JAX or NumPy arrays")
    a, b = factors
    if not all(jnp.issubdtype(factor.dtype, jnp.floating) for factor in factors):
        raise ValueError(f"the adapter's factors for {name!r} must be floating-point, not {a.dtype} and {b.dtype}")
    *experts, outputs, inputs = destination.shape
    rank = b.shape[-1] if b.ndim else 0
    if (a.shape, b.shape) != ((*experts, rank, inputs), (*experts, outputs, rank)) or not 0 < rank <= MAX_RANK:
        raise ValueError(
            f"the adapter's factors for {name!r} have shapes {a.shape} and {b.shape}, "
            f"which do not fit the model's matrix of {destination.shape}"
        )


def _joined(by_expert: Mapping[int | None, Factors], experts: int, xp: ModuleType) -> Factors | None:
    """Stacks the experts' factors. Zeros stand for an expert that is not adapted, and fill up a lower rank."""
    if not by_expert or None in by_expert:
        return by_expert.get(None)
    largest = max(by_expert.values(), key=lambda factors: factors.rank)
    nothing = Factors(largest.a[:0], largest.b[:, :0])
    each = [by_expert.get(expert, nothing) for expert in range(experts)]
    return Factors(
        xp.stack([xp.pad(factors.a, ((0, largest.rank - factors.rank), (0, 0))) for factors in each]),
        xp.stack([xp.pad(factors.b, ((0, 0), (0, largest.rank - factors.rank))) for factors in each]),
    )
