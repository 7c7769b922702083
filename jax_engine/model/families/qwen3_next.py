"""Qwen3-Next: the maths of Qwen3.5's mixture, with DeltaNet's projections interleaved by key head."""

from jax_engine.model.architecture import Architecture
from jax_engine.model.config_fields import ConfigFields
from jax_engine.model.families import qwen2_moe, qwen3_5_moe_text, qwen3_5_text
from jax_engine.model.families.common import Family
from jax_engine.model.weight_names import Spelling


def describe(config: ConfigFields) -> Architecture:
    architecture = qwen3_5_text.describe(config)
    if not config.size("num_experts", lowest=0):
        return architecture
    experts = qwen2_moe.read_shared_mixture(config, config.flag("norm_topk_prob", True))
    return qwen2_moe.with_sparse_layers(architecture, config, experts)


WEIGHT_NAMES = qwen3_5_text.HYBRID_NAMES.with_layer(
    {
        **qwen2_moe.SHARED_MIXTURE_NAMES,
        "delta_net.input": [
            Spelling("linear_attn.in_proj_qkvz linear_attn.in_proj_ba", counts=(4, 2), interleaved=True)
        ],
    }
)

DEFAULTS = qwen3_5_moe_text.DEFAULTS | {
    "vocab_size": 151936,
    "intermediate_size": 5632,
    "num_hidden_layers": 48,
    "num_experts": 512,
    "num_experts_per_tok": 10,
}

FAMILY = Family("Qwen3NextForCausalLM", describe, WEIGHT_NAMES, DEFAULTS)
