"""The model families: how each one's config.json differs from Llama's. Defaults are those of transformers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from jax_engine.kernels.interface import Fusion, Normalization
from jax_engine.model.architecture import Architecture, Experts, LayerKind
from jax_engine.model.config_fields import ConfigFields
from jax_engine.model.rope import Rope, read_rope, rope_type
from jax_engine.model.weight_names import GEMMA3, GPT2, LLAMA, PHI3, WeightNames

MAX_LAYERS = 4096
_TANH_GELUS = ("gelu_new", "gelu_pytorch_tanh", "gelu_python_tanh", "gelu_fast", "gelu_accurate")
_ACTIVATIONS = {"silu": "silu", "swish": "silu"} | dict.fromkeys(_TANH_GELUS, "gelu_tanh")
_SLIDES = {"full_attention": False, "sliding_attention": True, "attention": False}


def _common(config: ConfigFields) -> Architecture:
    width, heads = config.size("hidden_size"), config.size("num_attention_heads")
    kv_heads, head_size = config.size("num_key_value_heads", heads), config.size("head_dim", width // heads)
    if heads % kv_heads:
        raise ValueError(f"num_key_value_heads {kv_heads} in config.json must divide num_attention_heads {heads}")
    if head_size % 2:
        raise ValueError(f"head_dim {head_size} in config.json must be even")
    if (layers := config.size("num_hidden_layers")) > MAX_LAYERS:
        raise ValueError(f"num_hidden_layers {layers} in config.json is above the limit of {MAX_LAYERS}")
    max_length = config.size("max_position_embeddings", 2048)
    rope = read_rope(config, head_size, max_length)
    return Architecture(
        family=config.values["model_type"],
        class_name=FAMILIES[config.values["model_type"]].class_name,
        vocabulary=config.size("vocab_size"),
        width=width,
        layers=(LayerKind(rope),) * layers,
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        mlp_width=config.size("intermediate_size"),
        mlp_fusion=Fusion(config.choice("hidden_act", _ACTIVATIONS, "silu"), gated=True),
        max_length=max(max_length, rope.extended_length),
        norm=Normalization(config.number("rms_norm_eps", 1e-6)),
        attention_scale=head_size**-0.5,
        tied_head=config.flag("tie_word_embeddings", False),
    )


def _with_biases(spec: Architecture, config: ConfigFields) -> Architecture:
    bias = config.flag("attention_bias", False)
    return replace(spec, qkv_bias=bias, output_bias=bias)


def _with_windows(spec: Architecture, config: ConfigFields, slides: Callable[[int], bool]) -> Architecture:
    """`slides` says which layers have the window, unless the config lists them."""
    count, listed = len(spec.layers), config.values.get("layer_types")
    if listed is None:
        sliding = [slides(index) and config.values.get("sliding_window") is not None for index in range(count)]
    elif isinstance(listed, list) and len(listed) == count:
        sliding = [ConfigFields({"layer_types": kind}).choice("layer_types", _SLIDES) for kind in listed]
    else:
        raise ValueError(f"layer_types in config.json must be a list of {count} items")
    layers = zip(spec.layers, sliding, strict=True)
    return replace(
        spec, layers=tuple(replace(kind, window=config.size("sliding_window")) if on else kind for kind, on in layers)
    )


def _with_experts(
    spec: Architecture, config: ConfigFields, count_key: str, width: int, renormalized: bool, shared_width: int = 0
) -> Architecture:
    count = config.size(count_key)
    experts = Experts(count, config.size("num_experts_per_tok"), width, renormalized, shared_width)
    if experts.per_token > count:
        raise ValueError(f"num_experts_per_tok {experts.per_token} in config.json is more than the {count} experts")
    return replace(spec, layers=tuple(replace(kind, experts=experts) for kind in spec.layers))


def _with_dense_layers(spec: Architecture, config: ConfigFields) -> Architecture:
    """Qwen's mixtures may keep a plain MLP in some layers."""
    step = config.size("decoder_sparse_step", 1)
    dense = config.values.get("mlp_only_layers") or []
    if not isinstance(dense, list):
        raise ValueError(f"mlp_only_layers in config.json must be a list, not {dense!r}")
    layers = (
        replace(kind, experts=None) if (index + 1) % step or index in dense else kind
        for index, kind in enumerate(spec.layers)
    )
    return replace(spec, layers=tuple(layers))


def _llama(config: ConfigFields) -> Architecture:
    config.require(sliding_window=None)
    return replace(_with_biases(_common(config), config), mlp_bias=config.flag("mlp_bias", False))


def _mistral(config: ConfigFields) -> Architecture:
    return _with_windows(_common(config), config, lambda _: True)


def _mixtral(config: ConfigFields) -> Architecture:
    config.require(layer_types=None)
    spec = _mistral(config)
    return _with_experts(spec, config, "num_local_experts", config.size("intermediate_size"), renormalized=True)


def _phi3(config: ConfigFields) -> Architecture:
    config.require(layer_types=None)
    if (kind := rope_type(config)) != "default":  # Whatever this family calls it, it depends on the length so far.
        raise ValueError(f"rope_scaling or rope_parameters of type {kind!r} in config.json is not supported for phi3")
    return _mistral(config)


def _qwen(config: ConfigFields, slides: Callable[[int, int], bool]) -> Architecture:
    enabled = config.flag("use_sliding_window", False)
    boundary = config.size("max_window_layers", 28, lowest=0)
    spec = _with_windows(_common(config), config, lambda index: enabled and slides(index, boundary))
    if not enabled and any(kind.window for kind in spec.layers):
        raise ValueError("layer_types in config.json has sliding_attention, but use_sliding_window is false")
    return spec


def _qwen2(config: ConfigFields) -> Architecture:
    return replace(_qwen(config, lambda index, boundary: index >= boundary), qkv_bias=True)


def _qwen3(config: ConfigFields) -> Architecture:
    return replace(_with_biases(_qwen2(config), config), qk_norm=True)


def _qwen2_moe(config: ConfigFields) -> Architecture:
    spec = _qwen(config, lambda index, boundary: index % 2 == 0 and index < boundary)
    width, shared = config.size("moe_intermediate_size"), config.size("shared_expert_intermediate_size")
    spec = _with_experts(spec, config, "num_experts", width, config.flag("norm_topk_prob", False), shared)
    return replace(_with_dense_layers(spec, config), qkv_bias=config.flag("qkv_bias", True))


def _qwen3_moe(config: ConfigFields) -> Architecture:
    """Its window is on every layer or on none, whatever layer_types says."""
    spec = replace(_with_biases(_qwen(config.changed(layer_types=None), lambda *_: True), config), qk_norm=True)
    width = config.size("moe_intermediate_size")
    spec = _with_experts(spec, config, "num_local_experts", width, config.flag("norm_topk_prob", False))
    return _with_dense_layers(spec, config)


def _granite(config: ConfigFields) -> Architecture:
    spec = _llama(config)
    return replace(
        spec,
        norm=replace(spec.norm, update_scale=config.number("residual_multiplier", 1)),
        attention_scale=config.number("attention_multiplier", 1),
        embedding_scale=config.number("embedding_multiplier", 1),
        logit_scale=1 / config.number("logits_scaling", 1),
    )


def _granite_moe(config: ConfigFields) -> Architecture:
    spec = replace(_granite(config), mlp_bias=False)
    return _with_experts(spec, config, "num_local_experts", config.size("intermediate_size"), renormalized=True)


def _gemma3(config: ConfigFields) -> Architecture:
    """Its sliding layers have a RoPE of their own."""
    config.require(final_logit_softcapping=None, attn_logit_softcapping=None, use_bidirectional_attention=False)
    ropes = ConfigFields(config.values.get("rope_parameters") or {}, "rope_parameters in config.json").values
    if ropes.keys() - {"full_attention", "sliding_attention"}:
        raise ValueError("rope_parameters in config.json may hold only full_attention and sliding_attention")
    full_rope = ConfigFields(ropes.get("full_attention") or {}, "rope_parameters.full_attention in config.json").values
    scaling = ConfigFields(config.values.get("rope_scaling") or {}, "rope_scaling in config.json").values
    full = config.changed(
        rope_parameters={**full_rope, **scaling}, rope_scaling=None, hidden_act=config.values["hidden_activation"]
    )
    local = ConfigFields(
        {"rope_theta": config.values.get("rope_local_base_freq"), "rope_parameters": ropes.get("sliding_attention")}
    )
    pattern = config.size("sliding_window_pattern", 6)
    spec = _with_windows(_with_biases(_common(full), config), config, lambda index: (index + 1) % pattern > 0)
    local_rope = read_rope(local, spec.head_size, spec.max_length)
    return replace(
        spec,
        layers=tuple(replace(kind, rope=local_rope) if kind.window else kind for kind in spec.layers),
        norm=replace(spec.norm, weight_offset=1),
        attention_scale=config.number("query_pre_attn_scalar") ** -0.5,
        embedding_scale=spec.width**0.5,
        qk_norm=True,
        output_norms=True,
    )


_GPT2_ALIASES = {"hidden_size": "n_embd", "num_attention_heads": "n_head", "num_hidden_layers": "n_layer"}
_GPT2_ALIASES |= {"max_position_embeddings": "n_positions"}


def _gpt2(config: ConfigFields) -> Architecture:
    config.require(scale_attn_by_inverse_layer_idx=False, add_cross_attention=False)
    width = config.size("n_embd")
    as_llama = {key: config.values.get(key) for key in ("model_type", "vocab_size", "tie_word_embeddings")}
    as_llama |= {key: config.size(own_key) for key, own_key in _GPT2_ALIASES.items()}
    spec = _common(ConfigFields(as_llama | {"intermediate_size": config.size("n_inner", 4 * width)}))
    return replace(
        spec,
        layers=(LayerKind(Rope((0.0,) * (spec.head_size // 2))),) * len(spec.layers),  # It turns nothing.
        mlp_fusion=Fusion(config.choice("activation_function", _ACTIVATIONS, "gelu_new")),
        norm=Normalization(config.number("layer_norm_epsilon", 1e-5), centred=True),
        attention_scale=spec.attention_scale if config.flag("scale_attn_weights", True) else 1,
        qkv_bias=True,
        output_bias=True,
        mlp_bias=True,
        learned_positions=True,
    )


@dataclass(frozen=True)
class Family:
    class_name: str
    describe: Callable[[ConfigFields], Architecture]
    names: WeightNames = LLAMA
    defaults: Mapping[str, Any] = field(default_factory=dict)  # for keys that are missing, as opposed to null
    aliases: Mapping[str, str] = field(default_factory=dict)  # Each key, if it is there, sets the key that it maps to.


def _sizes(vocabulary: int, width: int, mlp_width: int, layers: int, heads: int, **others: Any) -> dict[str, Any]:
    sizes = {"vocab_size": vocabulary, "hidden_size": width, "intermediate_size": mlp_width}
    return sizes | {"num_hidden_layers": layers, "num_attention_heads": heads, **others}


_LLAMA = _sizes(32000, 4096, 11008, 32, 32)
_MISTRAL = _sizes(32000, 4096, 14336, 32, 32, num_key_value_heads=8, max_position_embeddings=131072)
_EIGHT_EXPERTS = {"num_local_experts": 8, "num_experts_per_tok": 2}
_MIXTRAL = _MISTRAL | _EIGHT_EXPERTS | {"rms_norm_eps": 1e-5, "default_theta": 1e6}
_PHI3 = _sizes(32064, 3072, 8192, 32, 32, max_position_embeddings=4096, rms_norm_eps=1e-5)
_QWEN = {"max_position_embeddings": 32768, "sliding_window": 4096}
_QWEN2 = _sizes(151936, 4096, 22016, 32, 32, num_key_value_heads=32, **_QWEN)
_QWEN2_MOE = _sizes(151936, 2048, 5632, 24, 16, num_key_value_heads=16, num_experts=60, num_experts_per_tok=4, **_QWEN)
_QWEN2_MOE |= {"moe_intermediate_size": 1408, "shared_expert_intermediate_size": 5632}
_QWEN3_MOE = _sizes(151936, 2048, 6144, 24, 32, num_key_value_heads=4, **_QWEN)
_QWEN3_MOE |= {"num_local_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
_GEMMA = _sizes(262208, 2304, 9216, 26, 8, num_key_value_heads=4, head_dim=256, query_pre_attn_scalar=256)
_GEMMA |= {"max_position_embeddings": 131072, "sliding_window": 4096, "default_theta": 1e6}
_GEMMA |= {"tie_word_embeddings": True, "hidden_activation": "gelu_pytorch_tanh"}
_GPT2 = {"vocab_size": 50257, "n_embd": 768, "n_head": 12, "n_layer": 12, "n_positions": 1024}
_GPT2 |= {"tie_word_embeddings": True}
_EXPERT_ALIASES = {"num_experts": "num_local_experts"}

FAMILIES = {
    "gemma3_text": Family("Gemma3ForCausalLM", _gemma3, GEMMA3, _GEMMA),
    "gpt2": Family("GPT2LMHeadModel", _gpt2, GPT2, _GPT2, _GPT2_ALIASES),
    "granite": Family("GraniteForCausalLM", _granite, LLAMA, _LLAMA),
    "granitemoe": Family("GraniteMoeForCausalLM", _granite_moe, LLAMA, _LLAMA | _EIGHT_EXPERTS),
    "llama": Family("LlamaForCausalLM", _llama, LLAMA, _LLAMA),
    "mistral": Family("MistralForCausalLM", _mistral, LLAMA, _MISTRAL | {"sliding_window": 4096}),
    "mixtral": Family("MixtralForCausalLM", _mixtral, LLAMA, _MIXTRAL, _EXPERT_ALIASES),
    "phi3": Family("Phi3ForCausalLM", _phi3, PHI3, _PHI3),
    "qwen2": Family("Qwen2ForCausalLM", _qwen2, LLAMA, _QWEN2),
    "qwen2_moe": Family("Qwen2MoeForCausalLM", _qwen2_moe, LLAMA, _QWEN2_MOE),
    "qwen3": Family("Qwen3ForCausalLM", _qwen3, LLAMA, _QWEN2 | {"head_dim": 128}),
    "qwen3_moe": Family("Qwen3MoeForCausalLM", _qwen3_moe, LLAMA, _QWEN3_MOE, _EXPERT_ALIASES),
}


def _check_class(described: Mapping[str, Any], family: Family) -> None:
    """The body without its head will do, and so will an older spelling such as LLaMAForCausalLM."""
    body = family.class_name.removesuffix("ForCausalLM").removesuffix("LMHeadModel")
    known = {name.lower() for name in (family.class_name, f"{body}Model", f"{body}TextModel")}
    named = described.get("architectures") or [family.class_name]
    if not isinstance(named, list) or not any(str(name).lower() in known for name in named):
        raise ValueError(f"architectures {named!r} in config.json is not supported; it must hold {family.class_name}")


def read_architecture(described: Mapping[str, Any]) -> Architecture:
    family: Family = ConfigFields(described).choice("model_type", FAMILIES)
    _check_class(described, family)
    aliased = {key: described[alias] for alias, key in family.aliases.items() if alias in described}
    config = ConfigFields({**family.defaults, **described, **aliased})
    config.require(rope_interleaved=False, is_causal=True, per_layer_config={}, configuration_files=[])
    return family.describe(config)
