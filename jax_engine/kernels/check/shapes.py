"""One device's view of a model, which is all that the self-check needs to know of it."""

from dataclasses import dataclass

from jax.typing import DTypeLike

from jax_engine.kernels.interface import Normalization, Packed


@dataclass(frozen=True)
class AttentionShape:
    """One kind of attention layer, with the heads that one device has."""

    heads: int
    kv_heads: int
    head_size: int
    window: int
    scale: float
    has_norms: bool


@dataclass(frozen=True)
class RouterShape:
    """One kind of mixture's router."""

    experts: int
    held: int  # the number of experts on one device
    top: int
    renormalized: bool


@dataclass(frozen=True)
class Shapes:
    """The sizes and settings to check the kernels at.

    The matrices are the model's real ones, on the device, with one for each distinct shape and type.
    """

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
