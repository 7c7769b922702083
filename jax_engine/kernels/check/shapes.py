"""One device's view of a model, which is all that the self-check needs to know of it."""

from dataclasses import dataclass
from typing import Literal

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
    rotated: int | None = None  # how many of a head's features RoPE turns; None for all of them
    has_sinks: bool = False
    shares_pool: bool = False  # whether the layer has no keys and values, and reads the pool of an earlier one
    has_horizons: bool = False  # whether its batches have them, so that an image's tokens see each other


@dataclass(frozen=True)
class LatentAttentionShape:
    """One kind of `attend_latent` layer. A key is `rotated` features followed by the latent."""

    heads: int
    rotated: int
    latent_size: int
    scale: float


@dataclass(frozen=True)
class ConvolutionShape:
    """One kind of call of `convolve`."""

    channels: tuple[int, ...]  # of each part
    taps: int
    has_biases: bool
    activation: Literal["none", "silu"]


@dataclass(frozen=True)
class RecurrenceShape:
    """One kind of call of `recur`."""

    rule: Literal["delta", "mamba"]
    key_heads: int
    heads: int
    key_size: int
    value_size: int


@dataclass(frozen=True)
class GatedNormShape:
    """One kind of call of `gated_norm`."""

    groups: int
    size: int
    epsilon: float
    gate_first: bool


@dataclass(frozen=True)
class RouterShape:
    """One kind of mixture's router."""

    experts: int
    held: int  # the number of experts on one device
    top: int
    renormalized: bool
    sigmoid_groups: tuple[int, int] | None = None  # a `SigmoidRouter`'s groups and top_groups; None for a softmax


@dataclass(frozen=True)
class KernelShapes:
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
    latent_attention: tuple[LatentAttentionShape, ...] = ()
    convolutions: tuple[ConvolutionShape, ...] = ()
    recurrences: tuple[RecurrenceShape, ...] = ()
    gated_norms: tuple[GatedNormShape, ...] = ()
    cache_dtype: DTypeLike | None = None  # None for the model's
