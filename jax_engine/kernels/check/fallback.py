"""A back end with some of its operations handed to XLA."""

from dataclasses import dataclass
from typing import Any

from jax_engine.kernels.xla.backend import XlaBackend


@dataclass(frozen=True)
class Fallback(XlaBackend):
    """`kernels` packs weights as XLA does, so either can multiply them. A pool belongs to whichever attends."""

    kernels: XlaBackend
    failed: tuple[str, ...]

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", self.kernels.name)

    def _for(self, operation: str) -> XlaBackend:
        return XlaBackend() if operation in self.failed else self.kernels

    def describe(self) -> str:
        return f"{self.kernels.describe()}, but xla for {', '.join(self.failed)}, which failed the self-check"

    def linear(self, *arguments: Any, **named: Any) -> Any:
        return self._for("linear").linear(*arguments, **named)

    def grouped_linear(self, *arguments: Any, **named: Any) -> Any:
        return self._for("grouped_linear").grouped_linear(*arguments, **named)

    def pool_shape(self, *arguments: Any, **named: Any) -> Any:
        return self._for("attend").pool_shape(*arguments, **named)

    def new_pool(self, *arguments: Any, **named: Any) -> Any:
        return self._for("attend").new_pool(*arguments, **named)

    def attend(self, *arguments: Any, **named: Any) -> Any:
        return self._for("attend").attend(*arguments, **named)

    def sample(self, *arguments: Any, **named: Any) -> Any:
        return self._for("sample").sample(*arguments, **named)
