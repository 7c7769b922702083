"""A model as data: everything that the one decoder needs to know. A family reads it from config.json."""

from dataclasses import dataclass

from jax_engine.kernels.interface import Fusion, Normalization
from jax_engine.model.rope import Rope


@dataclass(frozen=True)
class Experts:
    """The sizes and the routing of one layer's mixture of experts."""

    count: int
    per_token: int
    width: int
    renormalized: bool  # The chosen experts' weights sum to 1, rather than those of all the experts.
    shared_width: int = 0  # If not 0, every token also takes a shared expert of this width, which has its own gate.


@dataclass(frozen=True)
class LayerKind:
    """The settings that may differ from one layer to the next."""

    rope: Rope
    window: int | None = None  # A token sees this many positions, its own included.
    experts: Experts | None = None  # in place of the MLP


@dataclass(frozen=True)
class Architecture:
    """The sizes and options of one model, with its family's spellings and defaults resolved."""

    vocabulary: int
    width: int  # of the hidden states
    layers: tuple[LayerKind, ...]
    heads: int
    kv_heads: int
    head_size: int
    mlp_width: int
    mlp_fusion: Fusion  # the MLP's activation, and whether it is gated
    max_length: int
    norm: Normalization
    attention_scale: float  # the whole factor on the scores, usually head_size**-0.5
    tied_head: bool
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False  # on each head's query and key, before RoPE
    output_norms: bool = False  # on what attention and the MLP add to the residual stream
    learned_positions: bool = False
    embedding_scale: float = 1
    logit_scale: float = 1
    # `read_architecture` sets these two, so that one family's description can build on another's.
    family: str = ""  # the model_type in config.json
    class_name: str = ""  # the model's class in transformers

    @property
    def ropes(self) -> tuple[Rope, ...]:
        """The distinct RoPEs that the layers use."""
        return tuple(dict.fromkeys(layer.rope for layer in self.layers))

    @property
    def has_experts(self) -> bool:
        return any(layer.experts for layer in self.layers)

    def window(self, layer: int) -> int:
        return self.layers[layer].window or self.max_length
