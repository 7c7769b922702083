"""Qwen3.5 and Qwen3-Next."""

from tests.oracle.configs import DIVISIBLE_SIZES, family, wrapped

DELTA_NET = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 10,
    "full_attention_interval": 2,
}
SIZES = DIVISIBLE_SIZES | DELTA_NET
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 40}
EXPERTS |= {"shared_expert_intermediate_size": 52}
ROPE = {"rope_type": "default", "rope_theta": 1e7, "mrope_section": [2, 1, 1], "mrope_interleaved": True}
TOWER = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": 72}
TOWER |= {"patch_size": 2, "num_position_embeddings": 4}

DENSE = family("qwen3_5_text", "Qwen3_5ForCausalLM", **SIZES)
MIXTURE = family("qwen3_5_moe_text", "Qwen3_5MoeForCausalLM", **SIZES, **EXPERTS)

TINY = {
    "qwen3_5": wrapped(
        "qwen3_5",
        "Qwen3_5ForConditionalGeneration",
        DENSE | {"rope_parameters": ROPE | {"partial_rotary_factor": 0.5}, "partial_rotary_factor": 0.5},
        vision_config=TOWER,
        tie_word_embeddings=True,
    ),
    "qwen3_5_text": DENSE
    | {
        "layer_types": ["full_attention", "linear_attention"],
        "linear_num_key_heads": 3,
        "linear_num_value_heads": 3,
        "linear_conv_kernel_dim": 3,
        "attention_bias": True,
        "rope_parameters": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256},
    },
    "qwen3_5_moe_stacked": wrapped("qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration", MIXTURE, vision_config=TOWER),
    "qwen3_next": family(
        "qwen3_next", "Qwen3NextForCausalLM", **SIZES, **EXPERTS, norm_topk_prob=False, mlp_only_layers=[1]
    ),
}
THOROUGH = ["qwen3_next"]
