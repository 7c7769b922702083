"""The GPU back end."""

from dataclasses import dataclass

from jax_engine.kernels.xla.backend import XlaBackend


@dataclass(frozen=True)
class GpuBackend(XlaBackend):
    """If `interpret` is set, the kernels run as plain JAX on any device, which is slow and only good for tests."""

    name = "gpu"

    interpret: bool = False

    def describe(self) -> str:
        return "gpu (Pallas, interpreted)" if self.interpret else "gpu (Pallas, Triton)"
