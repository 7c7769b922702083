"""What the decoder and the runner know of a mixer. Nothing outside a mixer's file asks which kind it is."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, Literal, NamedTuple

from flax import nnx
from jax.typing import DTypeLike

from jax_engine.kernels.interface import Backend, Normalization
from jax_engine.model.rope import Rope

# How long a layer's state is kept: every page, the pages inside a window, or one slot for a sequence.
CacheGroupName = Literal["full", "window", "recurrent"]


class PoolLayout(NamedTuple):
    """What the shapes of a layer's pools depend on, besides the layer."""

    backend: Backend
    devices: int
    entries: int  # the pages or slots of the layer's cache group, with the null one
    page_size: int
    dtype: DTypeLike  # of the keys and values in the cache


class MixerKind(ABC):
    """The description of one layer's mixer. Each subclass is a frozen dataclass of sizes and options."""

    name: ClassVar[str]  # of the mixer's module in its layer, and so a part of its weights' paths

    @abstractmethod
    def module(self, width: int, norm: Normalization, dtype: DTypeLike) -> nnx.Module:
        """An unfilled module, which is called with (hidden, update, norm, layer, ops) and returns a `Residual`.

        In an `EncoderLayer` it is called with (hidden, ops), and returns only the update.

        It sees one device's shard of each weight, so it takes its numbers of heads from the arrays' shapes. The
        `Linear` that multiplies the norm's output is called `input` or `query_key_value`, for the quantiser to find.
        """

    @abstractmethod
    def is_divisible_by(self, devices: int) -> bool: ...

    @property
    @abstractmethod
    def cache_group(self) -> CacheGroupName: ...

    @abstractmethod
    def pool_shapes(self, layout: PoolLayout) -> Any:
        """One device's pools, as the pytree that the mixer's `Operations` expect. Each first axis is the entry."""

    @abstractmethod
    def kernel_shapes(self, devices: int, max_length: int) -> tuple[object, ...]:
        """The calls that one device makes, as the types in kernels/check/shapes.py, for the self-check."""

    @property
    @abstractmethod
    def widest_product(self) -> int:
        """The most outputs that any one of its matmuls gives for a token."""

    @property
    def ropes(self) -> tuple[Rope, ...]:
        return ()

    @property
    def writes_cache(self) -> bool:
        """Whether it keeps anything of a token for later ones, rather than only reading an earlier layer's pool."""
        return True

    @property
    def window_tokens(self) -> int:
        """How many positions a token sees, if the mixer is in the window group."""
        return 0


def heads_per_device(heads: int, devices: int) -> int:
    """With fewer shared heads than devices, neighbouring devices each keep a copy of the one that they read."""
    return max(1, heads // devices)


def divides_heads(devices: int, heads: int, shared_heads: int) -> bool:
    """Whether each device can take whole heads, together with the shared heads (such as KV heads) that they read."""
    return heads % devices == 0 and (shared_heads % devices == 0 or devices % shared_heads == 0)
