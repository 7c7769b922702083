"""Mixtral: Mistral with a mixture of experts in every layer."""

from dataclasses import replace

from jax_engine.model.architecture import Architecture
from jax_engine.model.config_fields import ConfigFields
from jax_engine.model.families import llama, mistral
from jax_engine.model.families.common import MIXTURE_NAMES, Family, read_experts, with_experts


def describe(config: ConfigFields) -> Architecture:
    config.require(layer_types=None)
    architecture = mistral.describe(config)
    return with_experts(architecture, read_experts(config, "num_local_experts", "intermediate_size", renormalized=True))


WEIGHT_NAMES = replace(llama.WEIGHT_NAMES.with_layer(MIXTURE_NAMES), saved_as=("block_sparse_moe", r"\.w\d$"))

DEFAULTS = mistral.DEFAULTS | {
    "sliding_window": None,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
    "rms_norm_eps": 1e-5,
    "default_theta": 1e6,
}

FAMILY = Family("MixtralForCausalLM", describe, WEIGHT_NAMES, DEFAULTS, aliases={"num_experts": "num_local_experts"})
