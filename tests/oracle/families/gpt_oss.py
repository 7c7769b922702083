"""gpt-oss."""

from tests.oracle.configs import DIVISIBLE_SIZES, family

# The limit is low enough to clamp many activations.
SETTINGS = {"sliding_window": 19, "num_local_experts": 4, "num_experts_per_tok": 2, "swiglu_limit": 1.0}
YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 32, "truncate": False}

TINY = {"gpt_oss": family("gpt_oss", "GptOssForCausalLM", **DIVISIBLE_SIZES, **SETTINGS, rope_scaling=YARN)}
THOROUGH = ["gpt_oss"]
