"""One device's view of a model, which is all that the self-check needs to know of it."""

from dataclasses import dataclass

from jax.typing import DTypeLike

from jax_engine.kernels.interface import Normalization, Packed


@dataclass(frozen=True)
class AttentionShape:
    heads: int
    kv_heads: int
    head_size: int
    window: int
    scale: float
    has_norms: bool


@dataclass(frozen=True)
class RouterShape:
    experts: int
    held: int  # by one device
    top: int
    renormalized: bool


@dataclass(frozen=True)
class Shapes:
    """The matrices are the model's own, on the device, and one of each shape and form is enough."""

    dense: tuple[Packed, ...]
    experts: tuple[Packed, ...]
    routers: tuple[RouterShape, ...]
    attention: tuple[AttentionShape, ...]
    width: int
    norm: Normalization
    page_size: int
    dtype: DTypeLike  # the model's
    vocabulary: int
    top_count: int
    processed_logprobs: bool
    step_tokens: int  # in the largest step
