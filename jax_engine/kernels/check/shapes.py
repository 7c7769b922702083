"""One device's view of a model, which is all that the self-check needs to know of it."""

from dataclasses import dataclass

from jax.typing import DTypeLike

from jax_engine.kernels.interface import Packed


@dataclass(frozen=True)
class AttentionShape:
    heads: int
    kv_heads: int
    head_size: int
    window: int
    scale: float


@dataclass(frozen=True)
class Shapes:
    """The matrices are the model's own, on the device, and one of each shape and form is enough."""

    dense: tuple[Packed, ...]
    experts: tuple[Packed, ...]
    experts_per_token: int
    attention: tuple[AttentionShape, ...]
    page_size: int
    pool_dtype: DTypeLike
    vocabulary: int
    top_count: int
    processed_logprobs: bool
    step_tokens: int  # in the largest step
