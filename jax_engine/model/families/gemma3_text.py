"""Gemma 3's text model: local and global layers that each have their own RoPE, and a norm after every block."""

from dataclasses import replace

from jax_engine.model.architecture import Architecture
from jax_engine.model.config_fields import ConfigFields
from jax_engine.model.families import llama
from jax_engine.model.families.common import Family, base_architecture, map_attention, with_attention_bias, with_windows
from jax_engine.model.mixers.attention import AttentionKind
from jax_engine.model.rope import read_rope


def _configs_by_layer_type(config: ConfigFields) -> tuple[ConfigFields, ConfigFields]:
    """Spells the config as Llama's would be: in whole for the global layers, and just its RoPE for the local ones."""
    ropes = ConfigFields(config.values.get("rope_parameters") or {}, "rope_parameters in config.json").values
    if ropes.keys() - {"full_attention", "sliding_attention"}:
        raise ValueError("rope_parameters in config.json may hold only full_attention and sliding_attention")
    full_rope = ConfigFields(ropes.get("full_attention") or {}, "rope_parameters.full_attention in config.json").values
    scaling = ConfigFields(config.values.get("rope_scaling") or {}, "rope_scaling in config.json").values
    global_config = config.with_values(
        rope_parameters={**full_rope, **scaling}, rope_scaling=None, hidden_act=config.values["hidden_activation"]
    )
    local_config = ConfigFields(
        {"rope_theta": config.values.get("rope_local_base_freq"), "rope_parameters": ropes.get("sliding_attention")}
    )
    return global_config, local_config


def describe(config: ConfigFields) -> Architecture:
    config.require(final_logit_softcapping=None, attn_logit_softcapping=None)
    global_config, local_config = _configs_by_layer_type(config)
    period = config.size("sliding_window_pattern", 6)  # The last layer of each period is global.
    architecture = with_attention_bias(base_architecture(global_config), config)
    architecture = with_windows(architecture, config, lambda index: (index + 1) % period > 0)
    scale = config.number("query_pre_attn_scalar") ** -0.5
    local_rope = read_rope(local_config, config.size("head_dim"), architecture.max_length)

    def adapted(_: int, attention: AttentionKind) -> AttentionKind:
        return replace(attention, rope=local_rope if attention.window else attention.rope, scale=scale, qk_norm=True)

    return replace(
        map_attention(architecture, adapted),
        norm=replace(architecture.norm, weight_offset=1),
        embedding_scale=architecture.width**0.5,
        output_norms=True,
    )


WEIGHT_NAMES = llama.WEIGHT_NAMES.with_layer(
    {
        "attention.query_norm": ["self_attn.q_norm"],
        "attention.key_norm": ["self_attn.k_norm"],
        "attention_output_norm": ["post_attention_layernorm"],
        "mlp_norm": ["pre_feedforward_layernorm"],
        "mlp_output_norm": ["post_feedforward_layernorm"],
    }
)

DEFAULTS = {
    "vocab_size": 262208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
    "default_theta": 1e6,
    "tie_word_embeddings": True,
    "hidden_activation": "gelu_pytorch_tanh",
}

FAMILY = Family("Gemma3ForCausalLM", describe, WEIGHT_NAMES, DEFAULTS)
