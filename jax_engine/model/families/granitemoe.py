"""GraniteMoE: Granite with a mixture of experts in every layer."""

from dataclasses import replace

from jax_engine.model.architecture import Architecture
from jax_engine.model.config_fields import ConfigFields
from jax_engine.model.families import granite, llama
from jax_engine.model.families.common import MIXTURE_NAMES, Family, read_experts, with_experts


def describe(config: ConfigFields) -> Architecture:
    architecture = replace(granite.describe(config), mlp_bias=False)
    return with_experts(architecture, read_experts(config, "num_local_experts", "intermediate_size", renormalized=True))


WEIGHT_NAMES = replace(
    llama.WEIGHT_NAMES.with_layer(MIXTURE_NAMES),
    saved_as=("block_sparse_moe", r"(put_linear|router\.layer)$"),
    held_as=("block_sparse_moe", "router$"),
)

DEFAULTS = llama.DEFAULTS | {"num_local_experts": 8, "num_experts_per_tok": 2}

FAMILY = Family("GraniteMoeForCausalLM", describe, WEIGHT_NAMES, DEFAULTS)
