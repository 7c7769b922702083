"""Granite 4: Granite with Mamba-2 in any of its layers. Experts and RoPE are both optional."""

import math
from dataclasses import replace

from jax_engine.model.architecture import Architecture
from jax_engine.model.config_fields import ConfigFields
from jax_engine.model.families import granite, granitemoe
from jax_engine.model.families.common import Family, read_experts, read_layer_types, with_attention, with_experts
from jax_engine.model.mixers.mamba import MambaKind
from jax_engine.model.rope import NO_ROPE
from jax_engine.model.weight_names import Spelling, Table

# By an item of layer_types, as transformers 4 and 5 spell it.
_IS_MAMBA = {"mamba": True, "attention": False, "linear_attention": True, "full_attention": False}
_HAS_ROPE = {"rope": True, "nope": False}
_SILU = dict.fromkeys(("silu", "swish"))
_UNLIMITED_STEPS = (None, [0, math.inf], [0, {"__float__": "Infinity"}])  # JSON itself has no infinity.


def check_mamba_options(config: ConfigFields, activation_key: str) -> None:
    """Refuses what the kernels do not do: another activation after the convolution, or a limit on the step."""
    config.choice(activation_key, _SILU, "silu")
    if (limit := config.values.get("time_step_limit")) not in _UNLIMITED_STEPS:
        raise ValueError(f"time_step_limit {limit!r} in config.json is not supported; only [0, Infinity] is")


def read_groups(config: ConfigFields, groups_key: str, heads_key: str) -> int:
    groups = config.size(groups_key)
    if (heads := config.size(heads_key)) % groups:
        raise ValueError(f"{groups_key} {groups} in config.json must divide {heads_key} {heads}")
    return groups


def _mamba(config: ConfigFields, architecture: Architecture) -> MambaKind:
    check_mamba_options(config, "hidden_act")
    heads = config.size("mamba_n_heads")
    value_width = config.size("mamba_expand") * architecture.width
    head_size = value_width // heads if config.values["mamba_d_head"] == "auto" else config.size("mamba_d_head")
    if heads * head_size != value_width:
        raise ValueError(
            f"mamba_n_heads {heads} times mamba_d_head {head_size} in config.json must be {value_width}, which is "
            "mamba_expand times hidden_size"
        )
    return MambaKind(
        heads=heads,
        groups=read_groups(config, "mamba_n_groups", "mamba_n_heads"),
        head_size=head_size,
        state_size=config.size("mamba_d_state"),
        taps=config.size("mamba_d_conv", lowest=2),
        convolution_bias=config.flag("mamba_conv_bias", False),
        projection_bias=config.flag("mamba_proj_bias", False),
        epsilon=architecture.norm.epsilon,
    )


def _with_attention_everywhere(config: ConfigFields) -> Architecture:
    """The model with no Mamba layers and no experts, in which the shared MLP is a layer's only one."""
    config = config.with_values(intermediate_size=config.size("shared_intermediate_size"), mlp_bias=False)
    if config.choice("position_embedding_type", _HAS_ROPE, "nope"):
        return granite.describe(config)
    return with_attention(granite.describe(config.with_values(rope_scaling=None, rope_parameters=None)), rope=NO_ROPE)


def describe(config: ConfigFields) -> Architecture:
    architecture = _with_attention_everywhere(config)
    count = len(architecture.layers)
    is_mamba = read_layer_types(config, count, _IS_MAMBA) or [True] * count
    layers = tuple(
        replace(layer, mixer=_mamba(config, architecture)) if is_mamba[index] else layer
        for index, layer in enumerate(architecture.layers)
    )
    architecture = replace(architecture, layers=layers)
    if not config.size("num_local_experts", lowest=0):
        return architecture
    experts = read_experts(config, "num_local_experts", "intermediate_size", renormalized=True)
    return with_experts(architecture, replace(experts, shared_width=config.size("shared_intermediate_size")))


def mamba_names(block: str) -> Table:
    """The rows for a Mamba-2 mixer that the checkpoint calls `block`."""
    return {
        "mamba.input": [f"{block}.in_proj"],
        "mamba.convolution": [Spelling(f"{block}.conv1d", middle_axis=True)],
        "mamba.recurrence": [Spelling(f"{block}.A_log {block}.dt_bias {block}.D", bare=True)],
        "mamba.gated_norm": [f"{block}.norm"],
        "mamba.output": [f"{block}.out_proj"],
    }


WEIGHT_NAMES = granitemoe.WEIGHT_NAMES.with_layer(
    {
        **mamba_names("mamba"),
        "mlp.up": ["shared_mlp.input_linear"],
        "mlp.down": ["shared_mlp.output_linear"],
        "mlp.shared.up": ["shared_mlp.input_linear"],
        "mlp.shared.down": ["shared_mlp.output_linear"],
    }
)

DEFAULTS = granitemoe.DEFAULTS | {
    "shared_intermediate_size": 1024,
    "mamba_n_heads": 128,
    "mamba_n_groups": 1,
    "mamba_d_state": 256,
    "mamba_d_head": "auto",
    "mamba_d_conv": 4,
    "mamba_expand": 2,
    "mamba_conv_bias": True,
}

FAMILY = Family("GraniteMoeHybridForCausalLM", describe, WEIGHT_NAMES, DEFAULTS, {"layers_block_type": "layer_types"})
