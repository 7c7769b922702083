"""DeepSeek-V3, and GLM-4 MoE, which has its experts."""

from jax_engine.model.families.gguf.common import NAMES, Config, GgufFamily, Metadata, base_config, expert_counts

_SIGMOID = 2  # as expert_gating_func numbers it


def sigmoid_experts(metadata: Metadata) -> Config:
    metadata.require(expert_gating_func=_SIGMOID)
    return expert_counts(metadata, "n_routed_experts") | {
        "moe_intermediate_size": metadata.largest("expert_feed_forward_length"),
        "n_shared_experts": metadata.size("expert_shared_count", 0, lowest=0),
        "first_k_dense_replace": metadata.size("leading_dense_block_count", 0, lowest=0),
        "n_group": metadata.size("expert_group_count", 1, lowest=0) or 1,
        "topk_group": metadata.size("expert_group_used_count", 1, lowest=0) or 1,
        "norm_topk_prob": metadata.flag("expert_weights_norm", False),
        "routed_scaling_factor": metadata.number("expert_weights_scale", 1),
    }


def _glm4_moe(metadata: Metadata) -> Config:
    has_norms = bool(metadata.layers_with("attn_q_norm.weight"))
    return base_config(metadata, "glm4_moe") | sigmoid_experts(metadata) | {"use_qk_norm": has_norms}


def _deepseek2(metadata: Metadata) -> Config:
    if not metadata.layers_with("exp_probs_b.bias"):
        raise ValueError(f"{metadata.place} has DeepSeek-V2's softmax router, which is not supported; V3's is")
    metadata.require(**{"attention.temperature_scale": 0})
    config = base_config(metadata, "deepseek_v3") | sigmoid_experts(metadata)
    if metadata.values.get("rope.scaling.yarn_log_multiplier"):
        strength = round(10 * metadata.number("rope.scaling.yarn_log_multiplier"), 6)
        config["rope_parameters"] |= {"mscale": strength, "mscale_all_dim": strength}
    rotated = metadata.head_size("rope.dimension_count")
    return config | {
        "head_dim": rotated,
        "num_key_value_heads": config["num_attention_heads"],
        "partial_rotary_factor": 1,
        "q_lora_rank": metadata.values.get("attention.q_lora_rank") or None,
        "kv_lora_rank": metadata.size("attention.kv_lora_rank"),
        "qk_rope_head_dim": rotated,
        "qk_nope_head_dim": metadata.size("attention.key_length_mla") - rotated,
        "v_head_dim": metadata.size("attention.value_length_mla"),
    }


_LATENT_NAMES = NAMES.with_layer(
    {
        "latent_attention.input": ["attn_q_a attn_kv_a_mqa", "attn_q attn_kv_a_mqa"],
        "latent_attention.query_norm": ["attn_q_a_norm"],
        "latent_attention.query_up": ["attn_q_b"],
        "latent_attention.latent_norm": ["attn_kv_a_norm"],
        "latent_attention.key_up": ["attn_k_b"],
        "latent_attention.value_up": ["attn_v_b"],
        "latent_attention.output": ["attn_output"],
    }
).skipping(r"\.attn_kv_b\.")  # Some files hold the two stacks a second time, joined.

FAMILIES = {"deepseek2": GgufFamily(_deepseek2, _LATENT_NAMES), "glm4moe": GgufFamily(_glm4_moe)}
