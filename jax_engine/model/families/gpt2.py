"""GPT-2: layer norms, learned positions in place of RoPE, biases everywhere, and an MLP with no gate."""

from dataclasses import replace

from jax_engine.kernels.interface import Fusion, Normalization
from jax_engine.model.architecture import Architecture
from jax_engine.model.config_fields import ConfigFields
from jax_engine.model.families.common import ACTIVATIONS, Family, base_architecture, map_attention
from jax_engine.model.mixers.attention import AttentionKind
from jax_engine.model.rope import Rope
from jax_engine.model.weight_names import Spelling, WeightNames

ALIASES = {
    "hidden_size": "n_embd",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
    "max_position_embeddings": "n_positions",
}


def _spelt_as_llama(config: ConfigFields) -> ConfigFields:
    """The sizes under Llama's keys. Llama's other keys are left out, since transformers ignores them for GPT-2."""
    width = config.size("n_embd")
    values = {key: config.values.get(key) for key in ("vocab_size", "tie_word_embeddings")}
    values |= {llama_key: config.size(gpt2_key) for llama_key, gpt2_key in ALIASES.items()}
    values["intermediate_size"] = config.size("n_inner", 4 * width)
    return ConfigFields(values)


def describe(config: ConfigFields) -> Architecture:
    config.require(scale_attn_by_inverse_layer_idx=False, add_cross_attention=False)
    is_scaled = config.flag("scale_attn_weights", True)

    def adapted(_: int, attention: AttentionKind) -> AttentionKind:
        no_rotation = Rope(frequencies=(0.0,) * (attention.head_size // 2))
        scale = attention.scale if is_scaled else 1
        return replace(attention, rope=no_rotation, scale=scale, qkv_bias=True, output_bias=True)

    return replace(
        map_attention(base_architecture(_spelt_as_llama(config)), adapted),
        mlp_fusion=Fusion(config.choice("activation_function", ACTIVATIONS, "gelu_new")),
        norm=Normalization(config.number("layer_norm_epsilon", 1e-5), centred=True),
        mlp_bias=True,
        learned_positions=True,
    )


WEIGHT_NAMES = WeightNames(
    outer={
        "embedding": ["transformer.wte", "wte"],
        "position_embedding": ["transformer.wpe", "wpe"],
        "final_norm": ["transformer.ln_f", "ln_f"],
        "head": ["lm_head"],
    },
    layer_prefixes=["transformer.h", "h"],
    layer={
        "attention_norm": ["ln_1"],
        "attention.query_key_value": [Spelling("attn.c_attn", transposed=True)],
        "attention.output": [Spelling("attn.c_proj", transposed=True)],
        "mlp_norm": ["ln_2"],
        "mlp.up": [Spelling("mlp.c_fc", transposed=True)],
        "mlp.down": [Spelling("mlp.c_proj", transposed=True)],
    },
    skipped=(r"\.attn\.(masked_)?bias$",),  # the causal mask
)

DEFAULTS = {
    "vocab_size": 50257,
    "n_embd": 768,
    "n_head": 12,
    "n_layer": 12,
    "n_positions": 1024,
    "tie_word_embeddings": True,
}

FAMILY = Family("GPT2LMHeadModel", describe, WEIGHT_NAMES, DEFAULTS, ALIASES)
