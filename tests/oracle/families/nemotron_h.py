"""Nemotron-H."""

from tests.oracle.configs import DIVISIBLE_SIZES, family

MAMBA = {"mamba_num_heads": 8, "mamba_head_dim": 10, "ssm_state_size": 12, "n_groups": 2}
EXPERTS = {"n_routed_experts": 8, "moe_intermediate_size": 40, "moe_shared_expert_intermediate_size": 52}
BASE = family("nemotron_h", "NemotronHForCausalLM", **DIVISIBLE_SIZES, **MAMBA, **EXPERTS)

TINY = {
    "nemotron_h": BASE
    | {
        "hybrid_override_pattern": "M-*E",
        "num_hidden_layers": 4,
        "time_step_min": 0.05,  # It is only for initialising, and must not become a floor.
        "n_group": 4,
        "topk_group": 2,
        "num_experts_per_tok": 3,
        "routed_scaling_factor": 2.5,
    },
    # No layer attends, so no layer has pages. transformers can run that only with no cache.
    "nemotron_h_stacked": BASE
    | {
        "layers_block_type": ["moe", "mamba"],
        "norm_topk_prob": False,
        "use_bias": True,
        "moe_latent_size": 28,
        "use_cache": False,
    },
}
THOROUGH = []
