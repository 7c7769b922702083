"""Qwen3.5's and Qwen3.6's text model: three layers of gated DeltaNet to each of attention, whose output is gated."""

from dataclasses import replace

from jax_engine.model.architecture import Architecture
from jax_engine.model.config_fields import ConfigFields
from jax_engine.model.encoders.qwen3_5 import TOWER
from jax_engine.model.families import qwen3
from jax_engine.model.families.common import (
    Family,
    base_architecture,
    read_layer_types,
    with_attention,
    with_attention_bias,
)
from jax_engine.model.mixers.delta_net import DeltaNetKind
from jax_engine.model.rope import without_rope_keys
from jax_engine.model.weight_names import Spelling

_IS_RECURRENT = {"linear_attention": True, "full_attention": False}  # by an item of layer_types
_SILU = dict.fromkeys(("silu", "swish"))


def _delta_net(config: ConfigFields, epsilon: float) -> DeltaNetKind:
    heads = config.size("linear_num_value_heads")
    key_heads = config.size("linear_num_key_heads")
    if heads % key_heads:
        raise ValueError(f"linear_num_key_heads {key_heads} in config.json must divide linear_num_value_heads {heads}")
    return DeltaNetKind(
        heads=heads,
        key_heads=key_heads,
        key_size=config.size("linear_key_head_dim"),
        value_size=config.size("linear_value_head_dim"),
        taps=config.size("linear_conv_kernel_dim", lowest=2),
        epsilon=epsilon,
    )


def describe(config: ConfigFields) -> Architecture:
    config.require(attn_output_gate=True)
    config.choice("hidden_act", _SILU, "silu")  # It is the convolution's activation too.
    config.choice("output_gate_type", _SILU, "silu")
    # Text has the same position on each of the three axes that these keys share the frequencies between.
    config = without_rope_keys(config, "mrope_section", "mrope_interleaved")
    architecture = with_attention_bias(base_architecture(config, rotary_factor=0.25), config)
    architecture = with_attention(architecture, qk_norm=True, output_gate=True)
    count = len(architecture.layers)
    period = config.size("full_attention_interval", 4)
    recurrent = read_layer_types(config, count, _IS_RECURRENT) or [(index + 1) % period > 0 for index in range(count)]
    delta_net = _delta_net(config, architecture.norm.epsilon)
    layers = tuple(
        replace(layer, mixer=delta_net) if is_recurrent else layer
        for layer, is_recurrent in zip(architecture.layers, recurrent, strict=True)
    )
    return replace(architecture, layers=layers, norm=replace(architecture.norm, weight_offset=1))


# Qwen3-Next has these too. Its checkpoints, like Qwen3.5's, hold a draft head.
HYBRID_NAMES = qwen3.WEIGHT_NAMES.skipping(r"^mtp\.").with_layer(
    {
        "attention.query_key_value": [
            Spelling("self_attn.q_proj self_attn.k_proj self_attn.v_proj", counts=(2, 1, 1), interleaved=True)
        ],
        "delta_net.convolution": [Spelling("linear_attn.conv1d", middle_axis=True)],
        "delta_net.recurrence": [Spelling("linear_attn.A_log linear_attn.dt_bias", bare=True)],
        "delta_net.gated_norm": ["linear_attn.norm"],
        "delta_net.output": ["linear_attn.out_proj"],
    }
)

# A text model that was cut from a multimodal checkpoint may keep that checkpoint's names, and even its tower.
PREFIXES = (("model.", "model.language_model."),)

_INPUTS = "linear_attn.in_proj_qkv linear_attn.in_proj_z linear_attn.in_proj_b linear_attn.in_proj_a"
WEIGHT_NAMES = replace(
    HYBRID_NAMES.with_layer({"delta_net.input": [Spelling(_INPUTS, counts=(3, 1, 1, 1))]})
    .with_prefixes(PREFIXES)
    .skipping(TOWER.pattern),
    saved_as=(r"^model\.(?!language_model)",),
)

DEFAULTS = {
    "vocab_size": 248320,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 32,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 32768,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}

FAMILY = Family("Qwen3_5ForCausalLM", describe, WEIGHT_NAMES, DEFAULTS)
