"""DeepSeek-V3 and R1: latent attention, and experts with a sigmoid router after the first few layers."""

import math
from dataclasses import replace

from jax_engine.model.architecture import Architecture
from jax_engine.model.config_fields import ConfigFields
from jax_engine.model.families import glm4_moe
from jax_engine.model.families.common import Family, base_architecture
from jax_engine.model.mixers.latent_attention import LatentAttentionKind
from jax_engine.model.rope import Rope, rope_settings, rope_type
from jax_engine.model.weight_names import HeadRows, Spelling, WeightNames

_LATENT_EPSILON = 1e-6  # The latents' norms ignore rms_norm_eps.


def _score_gain(config: ConfigFields) -> float:
    """With mscale_all_dim, a scaled RoPE sharpens the whole of each score, and not just its rotated part."""
    settings = ConfigFields(rope_settings(config), f"the RoPE settings of {config.place}")
    if rope_type(config) == "default" or not settings.values.get("mscale_all_dim"):
        return 1
    return (1 + 0.1 * settings.number("mscale_all_dim") * math.log(max(settings.number("factor"), 1))) ** 2


def _latent_attention(config: ConfigFields, rope: Rope) -> LatentAttentionKind:
    query_rank = 0 if config.values["q_lora_rank"] is None else config.size("q_lora_rank")
    bias = config.flag("attention_bias", False)
    if bias and not query_rank:
        raise ValueError("attention_bias in config.json is not supported without a q_lora_rank")
    unrotated_size = config.size("qk_nope_head_dim")
    return LatentAttentionKind(
        heads=config.size("num_attention_heads"),
        query_rank=query_rank,
        latent_size=config.size("kv_lora_rank"),
        unrotated_size=unrotated_size,
        value_size=config.size("v_head_dim"),
        scale=(unrotated_size + rope.size) ** -0.5 * _score_gain(config),
        rope=rope,
        pairs_neighbours=config.flag("rope_interleave", False),
        epsilon=_LATENT_EPSILON,
        bias=bias,
    )


def describe(config: ConfigFields) -> Architecture:
    if (rotated_size := config.size("qk_rope_head_dim")) % 2:
        raise ValueError(f"qk_rope_head_dim {rotated_size} in config.json must be even")
    # Every head has a key of its own, whatever num_key_value_heads says.
    architecture = base_architecture(config.with_values(head_dim=rotated_size, num_key_value_heads=None))
    attention = _latent_attention(config, *architecture.ropes)
    layers = tuple(replace(layer, mixer=attention) for layer in architecture.layers)
    return glm4_moe.with_sigmoid_experts(replace(architecture, layers=layers), config)


def weight_names(architecture: Architecture) -> WeightNames:
    attention = architecture.mixers[0]
    assert isinstance(attention, LatentAttentionKind)
    queries = "self_attn.q_a_proj" if attention.query_rank else "self_attn.q_proj"
    # In kv_b_proj, each head has its key's rows and then its value's.
    rows = attention.unrotated_size + attention.value_size
    key_rows = HeadRows(0, attention.unrotated_size, rows)
    value_rows = HeadRows(attention.unrotated_size, rows, rows)
    return glm4_moe.weight_names(architecture).with_layer(
        {
            "latent_attention.input": [f"{queries} self_attn.kv_a_proj_with_mqa"],
            "latent_attention.query_norm": ["self_attn.q_a_layernorm"],
            "latent_attention.query_up": ["self_attn.q_b_proj"],
            "latent_attention.latent_norm": ["self_attn.kv_a_layernorm"],
            "latent_attention.key_up": [Spelling("self_attn.kv_b_proj", transposed=True, head_rows=key_rows)],
            "latent_attention.value_up": [Spelling("self_attn.kv_b_proj", head_rows=value_rows)],
            "latent_attention.output": ["self_attn.o_proj"],
        }
    )


DEFAULTS = {
    "vocab_size": 129280,
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "num_hidden_layers": 61,
    "num_attention_heads": 128,
    "max_position_embeddings": 4096,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "rope_interleave": True,
    "first_k_dense_replace": 3,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 2048,
    "n_group": 8,
    "topk_group": 4,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "num_mtp_layers": 1,
}

FAMILY = Family("DeepseekV3ForCausalLM", describe, weight_names, DEFAULTS, glm4_moe.ALIASES)
