"""A model as data: everything that the one decoder needs to know. families.py reads it from config.json."""

from dataclasses import dataclass

from jax_engine.kernels.interface import Fusion, Normalization
from jax_engine.model.rope import Rope


@dataclass(frozen=True)
class Experts:
    count: int
    per_token: int
    width: int
    renormalized: bool  # The chosen experts' weights sum to 1, rather than those of all the experts.
    shared_width: int = 0  # of an expert that every token also takes, behind a gate of its own


@dataclass(frozen=True)
class LayerKind:
    rope: Rope
    window: int | None = None  # A token sees this many positions, its own included.
    experts: Experts | None = None  # in place of the MLP


@dataclass(frozen=True)
class Architecture:
    family: str
    class_name: str  # in transformers
    vocabulary: int
    width: int
    layers: tuple[LayerKind, ...]
    heads: int
    kv_heads: int
    head_size: int
    mlp_width: int
    mlp_fusion: Fusion
    max_length: int
    norm: Normalization
    attention_scale: float
    tied_head: bool
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False  # on each head's query and key, before RoPE
    output_norms: bool = False  # on what attention and the MLP add to the residual stream
    learned_positions: bool = False
    embedding_scale: float = 1
    logit_scale: float = 1

    @property
    def ropes(self) -> tuple[Rope, ...]:
        return tuple(dict.fromkeys(layer.rope for layer in self.layers))

    @property
    def has_experts(self) -> bool:
        return any(layer.experts for layer in self.layers)

    def window(self, layer: int) -> int:
        return self.layers[layer].window or self.max_length
