"""The text model of Gemma 4's unified checkpoints, such as the 12B. It has neither experts nor per-layer inputs."""

from jax_engine.model.architecture import Architecture
from jax_engine.model.config_fields import ConfigFields
from jax_engine.model.families import gemma4_text
from jax_engine.model.families.common import Family


def describe(config: ConfigFields) -> Architecture:
    return gemma4_text.describe(config.with_values(enable_moe_block=False, hidden_size_per_layer_input=0))


DEFAULTS = gemma4_text.DEFAULTS | {"max_position_embeddings": 262144, "sliding_window": 1024}
DEFAULTS |= {"use_bidirectional_attention": "vision"}

FAMILY = Family("Gemma4UnifiedForCausalLM", describe, gemma4_text.weight_names, DEFAULTS)
