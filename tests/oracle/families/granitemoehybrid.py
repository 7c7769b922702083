"""Granite 4."""

from tests.oracle.configs import DIVISIBLE_SIZES, family

SCALES = {"embedding_multiplier": 3.0, "residual_multiplier": 0.6, "attention_multiplier": 0.1, "logits_scaling": 2.0}
SIZES = DIVISIBLE_SIZES | {"shared_intermediate_size": 52, "mamba_n_heads": 8, "mamba_d_state": 12}
BASE = family("granitemoehybrid", "GraniteMoeHybridForCausalLM", **SCALES, **SIZES)

TINY = {
    # As in the published models, there is one group, so the gated norm spans all the devices.
    "granitemoehybrid": BASE
    | {
        "layer_types": ["mamba", "attention"],
        "position_embedding_type": "nope",
        "intermediate_size": 40,
        "num_local_experts": 4,
        "tie_word_embeddings": True,
    },
    "granitemoehybrid_with_rope": BASE
    | {
        "layer_types": ["attention", "mamba"],
        "position_embedding_type": "rope",
        "rope_theta": 1e7,
        "num_local_experts": 0,
        "num_experts_per_tok": 0,
        "mamba_n_groups": 2,
        "mamba_expand": 1,
        "mamba_d_conv": 3,
        "mamba_conv_bias": False,
        "mamba_proj_bias": True,
    },
}
THOROUGH = ["granitemoehybrid"]
