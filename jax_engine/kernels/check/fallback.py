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
    """Makes a method that calls XLA's if `operation` failed the self-check, and otherwise that of `kernels`."""

    def forward(self: "Fallback", *arguments: Any, **named: Any) -> Any:
        return getattr(_XLA if operation in self.failed else self.kernels, method)(*arguments, **named)

    return forward


@dataclass(frozen=True)
class Fallback(XlaBackend):
    """Runs the `failed` operations on XLA, and the others on `kernels`.

    Weights stay in the packed layout of `kernels`, so a failed matmul repacks them for XLA at every use. Each pool
    has the layout of whichever back end runs its operation.
    """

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
    spans = _forwarded("spans")
    embed = _forwarded("embed")
    route_and_sort = _forwarded("route_and_sort", "route_and_sort")
    combine = _forwarded("combine", "combine")
    norm = _forwarded("norm", "norm")
    pool_shape = _forwarded("pool_shape", "attend")
    new_pool = _forwarded("new_pool", "attend")
    attend = _forwarded("attend", "attend")
    norm_and_attend = _forwarded("norm_and_attend", "attend")
    latent_pool_shape = _forwarded("latent_pool_shape", "attend_latent")
    attend_latent = _forwarded("attend_latent", "attend_latent")
    convolution_pool_shape = _forwarded("convolution_pool_shape", "convolve")
    convolve = _forwarded("convolve", "convolve")
    recurrence_pool_shape = _forwarded("recurrence_pool_shape", "recur")
    recur = _forwarded("recur", "recur")
    gated_norm = _forwarded("gated_norm", "gated_norm")
    sample = _forwarded("sample", "sample")
