"""gpt-oss: windows on every other layer, attention sinks, and experts with biases and a clamped activation."""

from dataclasses import replace

from jax_engine.kernels.interface import Fusion
from jax_engine.model.architecture import Architecture
from jax_engine.model.config_fields import ConfigFields
from jax_engine.model.families import llama
from jax_engine.model.families.common import (
    Family,
    base_architecture,
    read_experts,
    with_attention,
    with_attention_bias,
    with_experts,
    with_windows,
)
from jax_engine.model.rope import with_default_rope
from jax_engine.model.weight_names import Spelling

_DEFAULT_ROPE = {"rope_type": "yarn", "factor": 32, "truncate": False, "original_max_position_embeddings": 4096}


def describe(config: ConfigFields) -> Architecture:
    config.require(swiglu_alpha=1.702)
    config = with_default_rope(config, _DEFAULT_ROPE).with_values(hidden_act=None)  # The experts ignore hidden_act.
    architecture = with_attention(with_attention_bias(base_architecture(config), config), sinks=True)
    architecture = with_windows(architecture, config, lambda index: index % 2 == 0)
    experts = read_experts(config, "num_local_experts", "intermediate_size", renormalized=True)
    architecture = with_experts(architecture, replace(experts, router_bias=True))
    fusion = Fusion("clamped_swiglu", gated=True, limit=config.number("swiglu_limit"))
    return replace(architecture, mlp_fusion=fusion, mlp_bias=True)


WEIGHT_NAMES = llama.WEIGHT_NAMES.with_layer(
    {
        "attention.sinks": [Spelling("self_attn.sinks", bare=True)],
        "mlp.router": ["mlp.router"],
        "mlp.experts.up": [Spelling("mlp.experts.gate_up_proj", transposed=True, interleaved=True)],
        "mlp.experts.down": [Spelling("mlp.experts.down_proj", transposed=True)],
    }
)

DEFAULTS = {
    "vocab_size": 201088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 36,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "max_position_embeddings": 131072,
    "sliding_window": 128,
    "attention_bias": True,
    "num_local_experts": 128,
    "num_experts_per_tok": 4,
    "swiglu_limit": 7,
    "rms_norm_eps": 1e-5,
    "default_theta": 150000,
}

FAMILY = Family("GptOssForCausalLM", describe, WEIGHT_NAMES, DEFAULTS, aliases={"num_experts": "num_local_experts"})
