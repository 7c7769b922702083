"""Qwen2-MoE: Qwen2 with routed experts, and a shared expert that every token takes."""

from dataclasses import replace

from jax_engine.model.architecture import Architecture, Experts
from jax_engine.model.config_fields import ConfigFields
from jax_engine.model.families import llama, qwen2
from jax_engine.model.families.common import MIXTURE_NAMES, Family, read_experts, with_attention, with_experts


def read_shared_mixture(config: ConfigFields, renormalized: bool) -> Experts:
    experts = read_experts(config, "num_experts", "moe_intermediate_size", renormalized)
    return replace(experts, shared_width=config.size("shared_expert_intermediate_size"), shared_gate=True)


def with_sparse_layers(architecture: Architecture, config: ConfigFields, experts: Experts) -> Architecture:
    """Puts the experts in every layer but those in which a Qwen mixture keeps a plain MLP."""
    period = config.size("decoder_sparse_step", 1)
    dense = config.values.get("mlp_only_layers") or []
    if not isinstance(dense, list):
        raise ValueError(f"mlp_only_layers in config.json must be a list, not {dense!r}")
    return with_experts(architecture, experts, lambda index: (index + 1) % period == 0 and index not in dense)


def describe(config: ConfigFields) -> Architecture:
    architecture = qwen2.windowed_architecture(config, lambda index, boundary: index % 2 == 0 and index < boundary)
    architecture = with_attention(architecture, qkv_bias=config.flag("qkv_bias", True))
    return with_sparse_layers(architecture, config, read_shared_mixture(config, config.flag("norm_topk_prob", False)))


SHARED_MIXTURE_NAMES = {
    **MIXTURE_NAMES,
    "mlp.shared.up": ["mlp.shared_expert.gate_proj mlp.shared_expert.up_proj"],
    "mlp.shared.down": ["mlp.shared_expert.down_proj"],
    "mlp.shared_gate": ["mlp.shared_expert_gate"],
}
WEIGHT_NAMES = llama.WEIGHT_NAMES.with_layer(SHARED_MIXTURE_NAMES)

DEFAULTS = qwen2.DEFAULTS | {
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "num_experts": 60,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 1408,
    "shared_expert_intermediate_size": 5632,
}

FAMILY = Family("Qwen2MoeForCausalLM", describe, WEIGHT_NAMES, DEFAULTS)
