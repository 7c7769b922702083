"""Ministral 3: Mistral, with queries that grow each time the position passes a multiple of the original context."""

import math

from jax_engine.model.architecture import Architecture
from jax_engine.model.config_fields import ConfigFields
from jax_engine.model.families import llama, mistral
from jax_engine.model.families.common import Family, with_attention
from jax_engine.model.mixers.attention import QueryScales
from jax_engine.model.rope import ORIGINAL_LENGTH, rope_settings, with_default_rope, without_rope_keys

_BETA = "llama_4_scaling_beta"
_MAX_PERIODS = 2**16
_DEFAULT_ROPE = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 16, "mscale": 1, "mscale_all_dim": 1}
_DEFAULT_ROPE |= {ORIGINAL_LENGTH: 16384, _BETA: 0.1}


def _query_scales(config: ConfigFields, max_length: int) -> QueryScales | None:
    settings = ConfigFields(rope_settings(config), f"the RoPE settings of {config.place}")
    if settings.values.get(_BETA, 0) == 0:
        return None
    period = settings.size(ORIGINAL_LENGTH, config.size("max_position_embeddings"))
    periods = -(-max_length // period)
    if periods > _MAX_PERIODS:
        raise ValueError(f"{ORIGINAL_LENGTH} {period} in {settings.place} is too short for a context of {max_length}")
    beta = settings.number(_BETA)
    return QueryScales(period, tuple(1 + beta * math.log(1 + index) for index in range(periods)))


def describe(config: ConfigFields) -> Architecture:
    config.require(layer_types=None)
    config = with_default_rope(config, _DEFAULT_ROPE)
    architecture = mistral.describe(without_rope_keys(config, _BETA))
    return with_attention(architecture, query_scales=_query_scales(config, architecture.max_length))


DEFAULTS = mistral.DEFAULTS | {
    "vocab_size": 131072,
    "num_hidden_layers": 34,
    "head_dim": 128,
    "max_position_embeddings": 262144,
    "sliding_window": None,
    "rms_norm_eps": 1e-5,
}

FAMILY = Family("Ministral3ForCausalLM", describe, llama.WEIGHT_NAMES, DEFAULTS)
