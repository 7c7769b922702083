"""Granite: Llama with scales on the embedding, the attention scores, the residual updates and the logits."""

from dataclasses import replace

from jax_engine.model.architecture import Architecture
from jax_engine.model.config_fields import ConfigFields
from jax_engine.model.families import llama
from jax_engine.model.families.common import Family, with_attention


def describe(config: ConfigFields) -> Architecture:
    architecture = llama.describe(config)
    return replace(
        with_attention(architecture, scale=config.number("attention_multiplier", 1)),
        norm=replace(architecture.norm, update_scale=config.number("residual_multiplier", 1)),
        embedding_scale=config.number("embedding_multiplier", 1),
        logit_scale=1 / config.number("logits_scaling", 1),
    )


FAMILY = Family("GraniteForCausalLM", describe, llama.WEIGHT_NAMES, llama.DEFAULTS)
