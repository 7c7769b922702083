"""What a family's GGUF form consists of, and the metadata and tensor names that the families share."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jax_engine.model.architecture import Architecture
from jax_engine.model.config_fields import ConfigFields
from jax_engine.model.families.common import MAX_LAYERS
from jax_engine.model.mixers.attention import AttentionKind
from jax_engine.model.mixers.interface import MixerKind
from jax_engine.model.rope import ORIGINAL_LENGTH
from jax_engine.model.weight_names import Spelling, WeightNames

Config = dict[str, Any]  # as config.json has it

ROPE_DIVISORS = "rope_freqs.weight"
LONG_FACTORS = "rope_factors_long.weight"
SHORT_FACTORS = "rope_factors_short.weight"
ROPE_TENSORS = (ROPE_DIVISORS, LONG_FACTORS, SHORT_FACTORS)  # They are settings, and go into the config.
NEGATED_EXPONENTIAL = "ssm_a"  # It holds -exp(A_log).
NORM_BY_GROUP = "ssm_norm.weight"  # Mamba's has a row for each group.

_MAX_HEAD_SIZE = 2**16
_YARN_KEYS = {"attn_factor": "attention_factor", "beta_fast": "beta_fast", "beta_slow": "beta_slow"}
_YARN_KEYS |= {"truncate": "truncate"}


class Metadata(ConfigFields):
    """A file's keys for its own architecture, without that prefix, and what its tensors add to them."""

    def __init__(
        self,
        metadata: Mapping[str, Any],
        file: str,
        shapes: Mapping[str, tuple[int, ...]],
        rope_factors: Mapping[str, list[float]],
    ) -> None:
        prefix = f"{metadata['general.architecture']}."
        super().__init__({key.removeprefix(prefix): metadata[key] for key in metadata if key.startswith(prefix)}, file)
        self.shapes = shapes
        self.rope_factors = rope_factors  # the values of those among ROPE_TENSORS that the file has
        self.draft_layers = self.size("nextn_predict_layers", 0, lowest=0)
        blocks = self.size("block_count")
        if not self.draft_layers < blocks <= MAX_LAYERS:
            raise ValueError(f"block_count {blocks} in {file} must be from {self.draft_layers + 1} to {MAX_LAYERS}")
        self.layers = blocks - self.draft_layers

    def shape(self, name: str, axes: int) -> tuple[int, ...]:
        if name not in self.shapes:
            raise ValueError(f"{self.place} lacks the tensor {name!r}")
        if len(self.shapes[name]) != axes:
            raise ValueError(f"the tensor {name!r} in {self.place} has shape {self.shapes[name]}, and not {axes} axes")
        return self.shapes[name]

    def layers_with(self, *names: str) -> list[int]:
        """The layers that have any of these tensors."""
        return [index for index in range(self.layers) if any(f"blk.{index}.{name}" in self.shapes for name in names)]

    def by_layer(self, key: str, default: int | None = None) -> list[int]:
        """A key may have one value, or a list with one for each layer."""
        listed = self.values.get(key)
        if not isinstance(listed, list):
            return [self.size(key, default, lowest=0)] * self.layers
        if len(listed) < self.layers or not all(isinstance(item, int) and item >= 0 for item in listed):
            raise ValueError(f"{key} in {self.place} must have a whole number for each of the {self.layers} layers")
        return [int(item) for item in listed[: self.layers]]

    def largest(self, key: str, default: int | None = None) -> int:
        """The value of a size that is 0 in the layers that have no use for it."""
        return max(self.by_layer(key, default))

    def head_size(self, key: str, default: int | None = None) -> int:
        """RoPE's frequencies are made before any tensor's shape is checked, so this size needs a limit of its own."""
        if (size := self.size(key, default)) > _MAX_HEAD_SIZE:
            raise ValueError(f"{key} {size} in {self.place} is above the limit of {_MAX_HEAD_SIZE}")
        return size


def fraction(part: int, whole: int) -> float:
    """A number whose product with `whole` rounds down to `part`."""
    return part / whole if int(part / whole * whole) == part else math.nextafter(part / whole, math.inf)


def rope_parameters(metadata: Metadata) -> Config:
    metadata.require(**{"rope.scaling.yarn_ext_factor": 1, "rope.scaling.alpha": 0})
    rope: Config = {"rope_type": "default", "rope_theta": metadata.number("rope.freq_base", 10_000)}
    kind = metadata.choice(
        "rope.scaling.type", {name: name for name in ("none", "linear", "yarn", "longrope")}, "linear"
    )
    factor = metadata.values.get("rope.scaling.factor") or metadata.values.get("rope.scale_linear") or 1
    original_length = metadata.size("rope.scaling.original_context_length", metadata.size("context_length"))
    if LONG_FACTORS in metadata.rope_factors or kind == "longrope":
        return rope | {
            "rope_type": "longrope",
            "long_factor": metadata.rope_factors.get(LONG_FACTORS),
            "short_factor": metadata.rope_factors.get(SHORT_FACTORS),
            "attention_factor": metadata.number("rope.scaling.attn_factor", 1),
            ORIGINAL_LENGTH: original_length,
        }
    metadata.require(**{"rope.scaling.attn_factor": 1})
    is_scaled = kind != "none" and factor != 1
    if ROPE_DIVISORS in metadata.rope_factors:
        if is_scaled:
            raise ValueError(f"{metadata.place} has both {ROPE_DIVISORS} and rope.scaling, which is not supported")
        return rope | {"rope_type": "divided", "divisors": metadata.rope_factors[ROPE_DIVISORS]}
    if kind == "yarn":
        stored = {name: metadata.values.get(f"rope.scaling.yarn_{key}") for key, name in _YARN_KEYS.items()}
        rope |= {name: value for name, value in stored.items() if value is not None}
        return rope | {"rope_type": "yarn", "factor": factor, ORIGINAL_LENGTH: original_length}
    return rope | {"rope_type": "linear", "factor": factor} if is_scaled else rope


def base_config(metadata: Metadata, model_type: str) -> Config:
    """The keys of Llama's config, which most families share."""
    metadata.require(**{"attention.causal": True})
    width = metadata.size("embedding_length")
    heads = metadata.largest("attention.head_count") or 1
    head_size = metadata.head_size("attention.key_length", width // heads)
    rotated = metadata.head_size("rope.dimension_count", head_size)
    epsilon_key = "attention.layer_norm_rms_epsilon"
    return {
        "model_type": model_type,
        "vocab_size": metadata.shape("token_embd.weight", axes=2)[0],
        "hidden_size": width,
        "intermediate_size": metadata.largest("feed_forward_length", 0) or 1,  # A mixture may have no plain MLP.
        "num_hidden_layers": metadata.layers,
        "num_attention_heads": heads,
        "num_key_value_heads": metadata.largest("attention.head_count_kv", heads) or heads,
        "head_dim": head_size,
        "partial_rotary_factor": fraction(rotated, head_size),
        "max_position_embeddings": metadata.size("context_length"),
        "rms_norm_eps": metadata.number(
            epsilon_key if epsilon_key in metadata.values else "attention.layer_norm_epsilon"
        ),
        "rope_parameters": rope_parameters(metadata),
        "tie_word_embeddings": "output.weight" not in metadata.shapes,
        "attention_bias": bool(metadata.layers_with("attn_q.bias", "attn_qkv.bias", "attn_output.bias")),
        "mlp_bias": bool(metadata.layers_with("ffn_down.bias")),
        "sliding_window": None,
        "pad_token_id": None,  # transformers' default for a family may lie outside this vocabulary.
    }


def expert_counts(metadata: Metadata, count_key: str) -> Config:
    return {count_key: metadata.size("expert_count"), "num_experts_per_tok": metadata.largest("expert_used_count")}


@dataclass(frozen=True)
class Reordering:
    """By a tensor's name in its layer, the index in the file of each of the rows or columns that transformers has."""

    rows: Mapping[str, np.ndarray] = field(default_factory=dict)
    columns: Mapping[str, np.ndarray] = field(default_factory=dict)


def deinterleaved(turns: int, widths: Sequence[int]) -> np.ndarray:
    """The order that makes whole blocks of rows that take turns, with `widths` rows of each in every turn."""
    rows = np.arange(turns * sum(widths)).reshape(turns, -1)
    return np.concatenate([block.ravel() for block in np.split(rows, np.cumsum(widths)[:-1], axis=1)])


def joined(*orders: np.ndarray) -> np.ndarray:
    """The order of a tensor that joins several, each with an order of its own."""
    starts = np.cumsum([0, *map(len, orders)])
    return np.concatenate([order + start for order, start in zip(orders, starts, strict=False)])


def paired_halves(mixer: MixerKind) -> Reordering:
    """llama.cpp's RoPE turns neighbours in some families, so it interleaves the halves of each query and key."""
    if not isinstance(mixer, AttentionKind):
        return Reordering()
    head = deinterleaved(mixer.head_size // 2, [1, 1])
    queries = joined(*[head] * mixer.heads)
    keys = joined(*[head] * mixer.kv_heads)
    return Reordering({"attn_q": queries, "attn_k": keys, "attn_qkv": joined(queries, keys, np.arange(len(keys)))})


# A tensor fills only one module, so a later spelling cannot take a tensor that has another job in the layer.
NAMES = WeightNames(
    outer={
        "embedding": ["token_embd"],
        "position_embedding": ["position_embd"],
        "final_norm": ["output_norm", "token_embd_norm"],
        "head": ["output"],
    },
    layer_prefixes=["blk"],
    layer={
        "attention_norm": ["attn_norm"],
        "attention.query_key_value": ["attn_q attn_k attn_v", "attn_qkv"],
        "attention.query_norm": ["attn_q_norm"],
        "attention.key_norm": ["attn_k_norm"],
        "attention.sinks": ["attn_sinks"],
        "attention.output": ["attn_output"],
        "mlp_norm": ["ffn_norm", "post_attention_norm"],
        "mlp.up": ["ffn_gate ffn_up"],
        "mlp.down": ["ffn_down"],
        "mlp.router": ["ffn_gate_inp"],
        "mlp.choice_bias": [Spelling("exp_probs_b.bias", bare=True)],
        "mlp.experts.up": ["ffn_gate_exps ffn_up_exps", "ffn_gate_up_exps"],
        "mlp.experts.down": ["ffn_down_exps"],
        "mlp.shared.up": ["ffn_gate_shexp ffn_up_shexp"],
        "mlp.shared.down": ["ffn_down_shexp"],
        "mlp.shared_gate": ["ffn_gate_inp_shexp"],
    },
)


@dataclass(frozen=True)
class GgufFamily:
    """Everything that the engine knows about one `general.architecture`."""

    config: Callable[[Metadata], Config]
    names: WeightNames = NAMES
    reordering: Callable[[MixerKind], Reordering] = lambda _: Reordering()
    unused: Callable[[Architecture], Sequence[str]] = lambda _: ()  # regular expressions for tensors that are not read
    special_tokens: tuple[str, ...] = ()  # These are special, though the converter marks them as plain added tokens.
    strips_after_markers: bool = False  # SentencePiece's added tokens take in the white space that follows them.
