"""Llama, which most other families start from."""

from dataclasses import replace

from jax_engine.model.architecture import Architecture
from jax_engine.model.config_fields import ConfigFields
from jax_engine.model.families.common import Family, base_architecture, with_attention_bias
from jax_engine.model.weight_names import WeightNames


def describe(config: ConfigFields) -> Architecture:
    config.require(sliding_window=None)
    architecture = with_attention_bias(base_architecture(config), config)
    return replace(architecture, mlp_bias=config.flag("mlp_bias", False))


# A model that was saved without its head has no "model." in its names.
WEIGHT_NAMES = WeightNames(
    outer={
        "embedding": ["model.embed_tokens", "embed_tokens"],
        "final_norm": ["model.norm", "norm"],
        "head": ["lm_head"],
    },
    layer_prefixes=["model.layers", "layers"],
    layer={
        "attention_norm": ["input_layernorm"],
        "attention.query_key_value": ["self_attn.q_proj self_attn.k_proj self_attn.v_proj"],
        "attention.output": ["self_attn.o_proj"],
        "mlp_norm": ["post_attention_layernorm"],
        "mlp.up": ["mlp.gate_proj mlp.up_proj"],
        "mlp.down": ["mlp.down_proj"],
    },
    skipped=(r"\.rotary_emb\.inv_freq$",),
)

DEFAULTS = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
}

FAMILY = Family("LlamaForCausalLM", describe, WEIGHT_NAMES, DEFAULTS)
