"""Gemma 4, and Gemma 3's multimodal checkpoints."""

from tests import tiny
from tests.oracle.configs import DIVISIBLE_SIZES, family, wrapped

LOCAL = "sliding_attention"
GLOBAL = "full_attention"
TOWER = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 2}
GEMMA4_TOWER = TOWER | {"num_key_value_heads": 2, "head_dim": 4, "position_embedding_size": 4}

GEMMA4 = family(
    "gemma4_text",
    "Gemma4ForCausalLM",
    sliding_window=19,
    global_head_dim=24,
    layer_types=[LOCAL, GLOBAL],
    hidden_size_per_layer_input=0,
)
# It has the options of both the small models and the large ones.
EVERY_OPTION = GEMMA4 | DIVISIBLE_SIZES
EVERY_OPTION |= {
    "num_hidden_layers": 4,
    "layer_types": [LOCAL, GLOBAL, LOCAL, GLOBAL],
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 10,
    "vocab_size_per_layer_input": tiny.VOCAB,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "enable_moe_block": True,
    "num_experts": 4,
    "top_k_experts": 2,
    "moe_intermediate_size": 40,
    "final_logit_softcapping": 5.0,
    "use_bidirectional_attention": "vision",
    "tie_word_embeddings": True,
}
GEMMA3 = family("gemma3_text", "Gemma3ForCausalLM", sliding_window=19, sliding_window_pattern=2)
GEMMA3 |= {"query_pre_attn_scalar": 30, "tie_word_embeddings": True}

TINY = {
    "gemma4": wrapped("gemma4", "Gemma4ForConditionalGeneration", EVERY_OPTION, vision_config=GEMMA4_TOWER),
    "gemma4_text": GEMMA4
    | {
        "layer_types": [LOCAL, LOCAL],  # The last layer is global all the same.
        "num_global_key_value_heads": 1,  # It has no effect without attention_k_eq_v.
        "attention_bias": True,
        "rope_parameters": {
            LOCAL: {"rope_type": "default", "rope_theta": 500.0},
            GLOBAL: {"rope_type": "proportional", "rope_theta": 1e4, "partial_rotary_factor": 0.45, "factor": 2.0},
        },
    },
    "gemma4_unified": wrapped(
        "gemma4_unified",
        "Gemma4UnifiedForConditionalGeneration",
        GEMMA4 | {"model_type": "gemma4_unified_text", "attention_k_eq_v": True, "tie_word_embeddings": True},
        vision_config={"patch_size": 2, "mm_embed_dim": 8, "mm_posemb_size": 4, "output_proj_dims": 8},
    ),
    "gemma3": wrapped(
        "gemma3",
        "Gemma3ForConditionalGeneration",
        GEMMA3,
        vision_config=TOWER | {"image_size": 4, "vision_use_head": False},
        mm_tokens_per_image=4,
    ),
}
THOROUGH = ["gemma4"]
