"""The base class of workloads, and the comparison of a kernel's result with XLA's."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from benchmarks.gpu_trial.trial import Trial, WrongResultError
from jax_engine.kernels.interface import Backend
from jax_engine.kernels.xla.backend import XlaBackend

XLA = XlaBackend()
_SMALLEST_BUCKET = 8
_TOLERANCE = 0.02  # Rounding both operands of a product to bfloat16 costs about 0.003.


class Arrays(NamedTuple):
    """In a step, all the layers get `shared`, and each has its own `layer` and `state`. A call replaces the state."""

    shared: Any
    layer: Any
    state: Any = None


@dataclass(frozen=True)
class Workload(ABC):
    """One operation at one shape, with random inputs."""

    operation: ClassVar[str]  # as `Fallback` names it
    layers_share_work: ClassVar[bool] = False  # If so, a timing needs many layers, to divide it as a step does.
    rounded_rows: ClassVar[int] = 0  # This many rows' integers may differ from XLA's, since rounding decides them.

    tokens: int  # without the padding

    @property
    def rows(self) -> int:
        return max(_SMALLEST_BUCKET, 1 << (self.tokens - 1).bit_length())

    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    @abstractmethod
    def bytes(self) -> float:
        """The least that a call must read and write."""

    @property
    def flops(self) -> float:
        return 0

    @abstractmethod
    def arrays(self, trial: Trial, backend: Backend) -> Arrays:
        """Every back end gets the same values, in its own layout. Whatever a kernel must not use holds NaN."""

    @abstractmethod
    def call(self, backend: Backend, shared: Any, layer: Any, state: Any) -> tuple[Any, Any]:
        """Gives the result and the new state. A second call gives the same."""

    def compared(self, result: Any) -> dict[str, Array]:
        """The parts of a result that the interface defines."""
        return {f"output {place}": part[: self.tokens] for place, part in enumerate(jax.tree.leaves(result))}

    def baselines(self) -> dict[str, "Workload"]:
        """Returns the alternatives to time the kernel against, by name. Each runs on the XLA back end."""
        return {"XLA": self}

    def compile(self, backend: Backend, arrays: Arrays) -> Callable[..., Any]:
        return jax.jit(partial(self.call, backend), donate_argnums=2).lower(*arrays).compile()

    def expected(self, trial: Trial) -> dict[str, Array]:
        arrays = self.arrays(trial, XLA)
        call = self.compile(XLA, arrays)
        with trial.turn(may_hang=False):
            result, _ = jax.block_until_ready(call(*arrays))
        return jax.jit(self.compared)(result)

    def judge(self, result: Any, expected: dict[str, Array]) -> float:
        """Raises if the result is wrong, and otherwise gives its largest relative error."""
        errors = jax.device_get(_errors(self, result, expected))
        for name, error in errors.items():
            if not jnp.issubdtype(expected[name].dtype, jnp.floating):
                if error > self.rounded_rows:
                    raise WrongResultError(f"{name}: {error} rows differ from XLA's")
            elif not error <= _TOLERANCE:
                raise WrongResultError(f"{name}: a row or column is {error:.3g} of its length away from XLA's")
        return max((float(error) for error in errors.values() if error.dtype == jnp.float32), default=0)


@partial(jax.jit, static_argnums=0)
def _errors(workload: Workload, result: Any, expected: dict[str, Array]) -> dict[str, Array]:
    return jax.tree.map(_error, workload.compared(result), expected)


def _error(got: Array, expected: Array) -> Array:
    """Counts the rows of integers that differ. For floats, returns the worst relative error of a row or column."""
    got, expected = got.reshape(len(got), -1), expected.reshape(len(expected), -1)
    if not jnp.issubdtype(expected.dtype, jnp.floating):
        return (got != expected).any(axis=1).sum()
    got, expected = got.astype(jnp.float32), expected.astype(jnp.float32)
    worst = []
    for axis in (0, 1):
        errors = jnp.linalg.norm(got - expected, axis=axis)
        lengths = jnp.linalg.norm(expected, axis=axis)
        worst.append((errors / (lengths + lengths.mean())).max())
    return jnp.where(jnp.isfinite(got).all(), jnp.maximum(*worst), jnp.nan)
