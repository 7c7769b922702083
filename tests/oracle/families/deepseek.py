"""DeepSeek-V3, and GLM-4 MoE, which has its experts."""

from tests.oracle.configs import DIVISIBLE_SIZES, family

EXPERTS = {"n_routed_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 20, "first_k_dense_replace": 1}
LATENT = {"kv_lora_rank": 22, "qk_nope_head_dim": 14, "qk_rope_head_dim": 12, "v_head_dim": 10, "head_dim": 12}
YARN = {"type": "yarn", "factor": 8.0, "original_max_position_embeddings": 128, "mscale": 0.7, "mscale_all_dim": 1.0}

DEEPSEEK = family("deepseek_v3", "DeepseekV3ForCausalLM", **DIVISIBLE_SIZES | LATENT, **EXPERTS, num_key_value_heads=8)

TINY = {
    "glm4_moe": family("glm4_moe", "Glm4MoeForCausalLM", **EXPERTS, head_dim=24, attention_bias=True, use_qk_norm=True),
    "deepseek_v3": DEEPSEEK
    | {"q_lora_rank": 26, "n_group": 4, "topk_group": 2, "rope_scaling": YARN, "attention_bias": True},
    "deepseek_v3_stacked": DEEPSEEK
    | {
        "q_lora_rank": None,
        "n_group": 1,
        "topk_group": 1,
        "n_shared_experts": 2,
        "norm_topk_prob": False,
        "rope_interleave": False,
        "rms_norm_eps": 0.1,
    },
}
THOROUGH = ["deepseek_v3"]
