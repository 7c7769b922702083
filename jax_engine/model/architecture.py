"""A model family as data: the sizes and options that config.json gives, and the names of its tensors."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from jax_engine.kernels.interface import Activation
from jax_engine.model.fields import Fields
from jax_engine.model.rope import Rope, read_rope

# From each module of the decoder to the checkpoint's modules that fill it. {} is the layer's number.
_LLAMA_NAMES = {
    "embedding": ("model.embed_tokens",),
    "layers.{}.attention_norm": ("model.layers.{}.input_layernorm",),
    "layers.{}.query_key_value": tuple(f"model.layers.{{}}.self_attn.{part}_proj" for part in "qkv"),
    "layers.{}.attention_output": ("model.layers.{}.self_attn.o_proj",),
    "layers.{}.mlp_norm": ("model.layers.{}.post_attention_layernorm",),
    "layers.{}.gate_up": ("model.layers.{}.mlp.gate_proj", "model.layers.{}.mlp.up_proj"),
    "layers.{}.down": ("model.layers.{}.mlp.down_proj",),
    "final_norm": ("model.norm",),
    "head": ("lm_head",),
}
_FAMILIES = {"llama": ("LlamaForCausalLM", _LLAMA_NAMES)}


@dataclass(frozen=True)
class Architecture:
    family: str
    vocabulary: int
    width: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    mlp_width: int
    activation: Activation
    max_length: int
    norm_epsilon: float
    attention_bias: bool
    mlp_bias: bool
    tied_head: bool
    rope: Rope

    @property
    def class_name(self) -> str:
        return _FAMILIES[self.family][0]

    @property
    def attention_scale(self) -> float:
        return self.head_size**-0.5

    def stored_names(self, path: tuple[str | int, ...]) -> tuple[str, ...]:
        """The checkpoint's names for the module at this path in the decoder."""
        pattern = ".".join("{}" if isinstance(part, int) else part for part in path)
        numbers = [part for part in path if isinstance(part, int)]
        return tuple(name.format(*numbers) for name in _FAMILIES[self.family][1][pattern])


def read_architecture(config: Mapping[str, Any]) -> Architecture:
    fields = Fields(config)
    class_name, _ = fields.choice("model_type", _FAMILIES)
    fields.require(architectures=[class_name], quantization_config=None, auto_map={})
    fields.require(rope_interleaved=False, sliding_window=None, is_causal=True)
    width, heads = fields.size("hidden_size"), fields.size("num_attention_heads")
    kv_heads, head_size = fields.size("num_key_value_heads", heads), fields.size("head_dim", width // heads)
    if heads % kv_heads:
        raise ValueError(f"num_key_value_heads {kv_heads} in config.json must divide num_attention_heads {heads}")
    if head_size % 2:
        raise ValueError(f"head_dim {head_size} in config.json must be even")
    max_length = fields.size("max_position_embeddings", 2048)
    return Architecture(
        family=config["model_type"],
        vocabulary=fields.size("vocab_size"),
        width=width,
        layers=fields.size("num_hidden_layers"),
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        mlp_width=fields.size("intermediate_size"),
        activation=fields.choice("hidden_act", {"silu": "silu", "swish": "silu"}, "silu"),
        max_length=max_length,
        norm_epsilon=fields.number("rms_norm_eps", 1e-6),
        attention_bias=fields.flag("attention_bias", False),
        mlp_bias=fields.flag("mlp_bias", False),
        tied_head=fields.flag("tie_word_embeddings", False),
        rope=read_rope(fields, head_size, max_length),
    )
