"""A back end with some of its operations handed to XLA."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
from jax import Array

from jax_engine.kernels.interface import Dispatch, Packed
from jax_engine.kernels.xla.backend import XlaBackend

_XLA = XlaBackend()


def _forwarded(method: str, operation: str | None = None) -> Callable[..., Any]:
    """A method that runs XLA's code if the operation failed, and otherwise the kernels'."""

    def call(self: "Fallback", *arguments: Any, **named: Any) -> Any:
        return getattr(_XLA if operation in self.failed else self.kernels, method)(*arguments, **named)

    return call


@dataclass(frozen=True)
class Fallback(XlaBackend):
    """Weights stay as `kernels` packs them, so XLA repacks each at every use. A pool belongs to whichever attends."""

    kernels: XlaBackend
    failed: tuple[str, ...]

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", self.kernels.name)

    def describe(self) -> str:
        return f"{self.kernels.describe()}, but xla for {', '.join(self.failed)}, which failed the self-check"

    def _repacked(self, packed: Packed) -> Packed:
        return _XLA.pack(self.kernels.unpack(packed))

    def linear(self, inputs: Array, packed: Packed, live: Array) -> tuple[Array, ...]:
        if "linear" in self.failed:
            return _XLA.linear(inputs, self._repacked(packed), live)
        return self.kernels.linear(inputs, packed, live)

    def grouped_linear(self, inputs: Array, experts: Packed, dispatch: Dispatch) -> Array:
        if "grouped_linear" in self.failed:
            return _XLA.grouped_linear(inputs, jax.vmap(self._repacked)(experts), dispatch)
        return self.kernels.grouped_linear(inputs, experts, dispatch)

    def norm_and_linear(self, *arguments: Any, **named: Any) -> Any:
        if {"norm", "linear", "norm_and_linear"} & set(self.failed):
            return super().norm_and_linear(*arguments, **named)
        return self.kernels.norm_and_linear(*arguments, **named)

    activation_dtype = _forwarded("activation_dtype")
    pack = _forwarded("pack")
    unpack = _forwarded("unpack")
    embed = _forwarded("embed")
    route_and_sort = _forwarded("route_and_sort", "route_and_sort")
    combine = _forwarded("combine", "combine")
    norm = _forwarded("norm", "norm")
    pool_shape = _forwarded("pool_shape", "attend")
    new_pool = _forwarded("new_pool", "attend")
    attend = _forwarded("attend", "attend")
    norm_and_attend = _forwarded("norm_and_attend", "attend")
    sample = _forwarded("sample", "sample")
