"""Gemma 4's text model, dense or with experts. Its global layers have larger heads than its local ones."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from jax_engine.model.architecture import Architecture, Experts, LayerInputs, LayerKind
from jax_engine.model.config_fields import ConfigFields
from jax_engine.model.families import gemma3_text
from jax_engine.model.families.common import ACTIVATIONS, Family, base_architecture, read_experts, read_layer_types
from jax_engine.model.mixers.attention import AttentionKind
from jax_engine.model.weight_names import Spelling, WeightNames

_LOCAL = "sliding_attention"
_GLOBAL = "full_attention"
_PERIOD = 6  # Without layer_types, the last layer of each period is global.
_DEFAULT_ROPES = {
    _LOCAL: {"rope_type": "default", "rope_theta": 1e4},
    _GLOBAL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}
_PER_LAYER_KEYS = {"head_dim", "num_key_value_heads"}
_ABSENT = object()  # A missing per_layer_config differs from a null one, which gives every layer the same heads.


def _layer_types(config: ConfigFields, count: int) -> list[str]:
    """transformers makes the last layer global, whatever the config says."""
    listed = read_layer_types(config, count, {_LOCAL: _LOCAL, _GLOBAL: _GLOBAL})
    layer_types = listed or [_LOCAL if (index + 1) % _PERIOD else _GLOBAL for index in range(count)]
    return [*layer_types[:-1], _GLOBAL]


def _overrides(config: ConfigFields, layer_types: list[str]) -> dict[int, Mapping[str, Any]]:
    """The keys that differ by layer. Published configs give those of the global layers under names of their own."""
    stored = config.values["per_layer_config"]
    if stored is _ABSENT:
        sizes = {"head_dim": config.size("global_head_dim")}
        if config.flag("attention_k_eq_v", False) and config.values.get("num_global_key_value_heads") is not None:
            sizes["num_key_value_heads"] = config.size("num_global_key_value_heads")
        return {index: sizes for index, layer_type in enumerate(layer_types) if layer_type == _GLOBAL}
    overrides = {}
    for key, values in ConfigFields(stored or {}, "per_layer_config in config.json").values.items():
        if not str(key).isdecimal() or int(key) >= len(layer_types):
            raise ValueError(f"per_layer_config in config.json names layer {key!r}, but there are {len(layer_types)}")
        overrides[int(key)] = ConfigFields(values, f"layer {key} of per_layer_config in config.json").values
        if unknown := values.keys() - _PER_LAYER_KEYS:
            raise ValueError(f"{', '.join(sorted(unknown))} in per_layer_config in config.json is not supported")
    return overrides


def _attention(config: ConfigFields, layer_type: str, overrides: Mapping[str, Any]) -> AttentionKind:
    ropes = ConfigFields(config.values.get("rope_parameters") or _DEFAULT_ROPES, "rope_parameters in config.json")
    rope = ConfigFields(ropes.values.get(layer_type), f"rope_parameters.{layer_type} in config.json")
    as_llama = config.with_values(**overrides, rope_parameters=rope.values, rope_theta=rope.number("rope_theta"))
    attention = base_architecture(as_llama).layers[0].mixer
    assert isinstance(attention, AttentionKind)
    bias = config.flag("attention_bias", False)
    return replace(
        attention,
        scale=1.0,
        window=config.size("sliding_window") if layer_type == _LOCAL else None,
        qkv_bias=bias,
        output_bias=bias,
        qk_norm=True,
        value_norm=True,
        keys_are_values=layer_type == _GLOBAL and config.flag("attention_k_eq_v", False),
    )


def _with_shared_keys(attentions: list[AttentionKind], shared: int) -> list[AttentionKind]:
    """Each of the last `shared` layers reads the keys and values of the last layer of its kind that has any."""
    first_shared = max(len(attentions) - shared, 0)
    sources = {attention: index for index, attention in enumerate(attentions[:first_shared])}
    readers = attentions[first_shared:]
    if any(attention not in sources for attention in readers):
        raise ValueError(f"num_kv_shared_layers {shared} in config.json leaves a kind of layer with no keys to read")
    return attentions[:first_shared] + [replace(attention, kv_layer=sources[attention]) for attention in readers]


def _layer(config: ConfigFields, attention: AttentionKind, experts: Experts | None) -> LayerKind:
    is_double = attention.kv_layer is not None and config.flag("use_double_wide_mlp", False)
    mlp_width = config.size("intermediate_size") * (2 if is_double else 1)
    if experts is None:
        return LayerKind(attention, mlp_width)
    return LayerKind(attention, experts=replace(experts, shared_width=mlp_width))


def _experts(config: ConfigFields) -> Experts | None:
    if not config.flag("enable_moe_block", False):
        return None
    experts = read_experts(config, "num_experts", "moe_intermediate_size", True, per_token_key="top_k_experts")
    return replace(experts, expert_scales=True, branch_norms=True)


def _layer_inputs(config: ConfigFields, vocabulary: int) -> LayerInputs | None:
    if not (width := config.size("hidden_size_per_layer_input", 0, lowest=0)):
        return None
    if (rows := config.size("vocab_size_per_layer_input")) < vocabulary:
        raise ValueError(f"vocab_size_per_layer_input {rows} in config.json must be at least vocab_size {vocabulary}")
    return LayerInputs(width, rows)


def describe(config: ConfigFields) -> Architecture:
    # With "vision", only an image's tokens see each other.
    config.require(use_bidirectional_attention="vision", rope_scaling=None, partial_rotary_factor=None)
    config.choice("hidden_activation", ACTIVATIONS)
    config = config.with_values(hidden_act=config.values["hidden_activation"])
    architecture = base_architecture(config.with_values(rope_parameters=None))
    layer_types = _layer_types(config, len(architecture.layers))
    overrides = _overrides(config, layer_types)
    attentions = [_attention(config, kind, overrides.get(index, {})) for index, kind in enumerate(layer_types)]
    attentions = _with_shared_keys(attentions, config.size("num_kv_shared_layers", 0, lowest=0))
    experts = _experts(config)
    has_cap = config.values.get("final_logit_softcapping") is not None
    return replace(
        architecture,
        layers=tuple(_layer(config, attention, experts) for attention in attentions),
        embedding_scale=architecture.width**0.5,
        output_norms=True,
        layer_inputs=_layer_inputs(config, architecture.vocabulary),
        layer_scales=True,
        logit_cap=config.number("final_logit_softcapping") if has_cap else 0,
    )


_OUTER_NAMES = {
    "layer_embedding.table": ["model.embed_tokens_per_layer", "embed_tokens_per_layer"],
    "layer_embedding.projection": ["model.per_layer_model_projection", "per_layer_model_projection"],
    "layer_embedding.norm": ["model.per_layer_projection_norm", "per_layer_projection_norm"],
}
_LAYER_NAMES = gemma3_text.WEIGHT_NAMES.with_layer(
    {
        "input_gate.gate": ["per_layer_input_gate"],
        "input_gate.output": ["per_layer_projection"],
        "input_gate.output_norm": ["post_per_layer_input_norm"],
        "scale": [Spelling("layer_scalar", bare=True)],
        "mlp.shared.up": ["mlp.gate_proj mlp.up_proj"],
        "mlp.shared.down": ["mlp.down_proj"],
        "mlp.shared_output_norm": ["post_feedforward_layernorm_1"],
        "mlp.router_norm": [Spelling("router.scale", bare=True)],
        "mlp.router": ["router.proj"],
        "mlp.expert_scales": [Spelling("router.per_expert_scale", bare=True)],
        "mlp.experts_norm": ["pre_feedforward_layernorm_2"],
        # Quantisers store the experts one by one.
        "mlp.experts.up": ["experts.gate_up_proj", "experts.{expert}.gate_proj experts.{expert}.up_proj"],
        "mlp.experts.down": ["experts.down_proj", "experts.{expert}.down_proj"],
        "mlp.experts_output_norm": ["post_feedforward_layernorm_2"],
    }
)


def weight_names(architecture: Architecture) -> WeightNames:
    """Published checkpoints hold projections of keys and values even in the layers that read another's."""
    unused = [
        rf"\blayers\.{index}\.self_attn\.[kv]_(proj|norm)\."
        for index, mixer in enumerate(architecture.mixers)
        if isinstance(mixer, AttentionKind) and mixer.kv_layer is not None
    ]
    return replace(_LAYER_NAMES, outer={**_LAYER_NAMES.outer, **_OUTER_NAMES}).skipping(*unused)


DEFAULTS = {
    "use_bidirectional_attention": None,
    "vocab_size": 262144,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 30,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "global_head_dim": 512,
    "per_layer_config": _ABSENT,
    "max_position_embeddings": 131072,
    "sliding_window": 512,
    "tie_word_embeddings": True,
    "hidden_activation": "gelu_pytorch_tanh",
    "vocab_size_per_layer_input": 262144,
    "hidden_size_per_layer_input": 256,
}

FAMILY = Family("Gemma4ForCausalLM", describe, weight_names, DEFAULTS)
