"""An encoder's self-attention, in which every token sees its whole sequence, so nothing can be cached."""

from dataclasses import dataclass

from flax import nnx
from jax.typing import DTypeLike

from jax_engine.kernels.interface import Normalization
from jax_engine.model.layers import Linear
from jax_engine.model.mixers.interface import CacheGroupName, MixerKind, PoolLayout
from jax_engine.model.operations import Hidden, Operations


@dataclass(frozen=True)
class BidirectionalAttentionKind(MixerKind):
    """The sizes of one layer's attention. Each head has its own keys, and every projection has a bias."""

    name = "attention"

    heads: int
    head_size: int

    def module(self, width: int, norm: Normalization, dtype: DTypeLike) -> "BidirectionalAttention":
        return BidirectionalAttention(self, width, dtype)

    def is_divisible_by(self, devices: int) -> bool:
        return self.heads % devices == 0

    @property
    def cache_group(self) -> CacheGroupName:
        return "full"

    def pool_shapes(self, layout: PoolLayout) -> None:
        return None

    def kernel_shapes(self, devices: int, max_length: int) -> tuple[object, ...]:
        return ()  # An accelerator runs the XLA form, which is the self-check's own reference.

    @property
    def widest_product(self) -> int:
        return 3 * self.heads * self.head_size

    @property
    def writes_cache(self) -> bool:
        return False


class BidirectionalAttention(nnx.Module):
    """Holds the projections. Its `EncoderLayer` norms the result, so it is called with no norm."""

    def __init__(self, kind: BidirectionalAttentionKind, width: int, dtype: DTypeLike) -> None:
        inner = kind.heads * kind.head_size
        self.head_size = kind.head_size
        self.query_key_value = Linear(width, [inner] * 3, "outputs", dtype, bias=True, head_sizes=[kind.head_size] * 3)
        self.output = Linear(inner, [width], "inputs", dtype, bias=True)

    def __call__(self, hidden: Hidden, ops: Operations) -> Hidden:
        token_axes = hidden.shape[:-1]
        projections = ops.linear(hidden, self.query_key_value)
        queries, keys, values = (projection.reshape(*token_axes, -1, self.head_size) for projection in projections)
        attended = ops.attend_bidirectional(queries, keys, values, scale=self.head_size**-0.5)
        return ops.linear(attended.reshape(*token_axes, -1), self.output)[0]
