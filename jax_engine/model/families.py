"""The model families: how each one's config.json differs from Llama's. Defaults are those of transformers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from jax_engine.kernels.interface import Fusion, Normalization
from jax_engine.model.architecture import Architecture, Experts, LayerKind
from jax_engine.model.fields import Fields
from jax_engine.model.names import GEMMA3, GPT2, LLAMA, PHI3, Names
from jax_engine.model.rope import Rope, read_rope

MAX_LAYERS = 4096
_ACTIVATIONS = {"silu": "silu", "swish": "silu", "gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh"}
_SLIDES = {"full_attention": False, "sliding_attention": True}


def _common(config: Fields) -> Architecture:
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


def _with_biases(spec: Architecture, config: Fields) -> Architecture:
    bias = config.flag("attention_bias", False)
    return replace(spec, qkv_bias=bias, output_bias=bias, mlp_bias=config.flag("mlp_bias", False))


def _with_windows(spec: Architecture, config: Fields, slides: Callable[[int], bool]) -> Architecture:
    """`slides` says which layers have the window, unless the config lists them."""
    count, listed = len(spec.layers), config.values.get("layer_types")
    if listed is None:
        sliding = [slides(index) and config.values.get("sliding_window") is not None for index in range(count)]
    elif isinstance(listed, list) and len(listed) == count:
        sliding = [Fields({"layer_types": kind}).choice("layer_types", _SLIDES) for kind in listed]
    else:
        raise ValueError(f"layer_types in config.json must be a list of {count} items")
    layers = zip(spec.layers, sliding, strict=True)
    return replace(
        spec, layers=tuple(replace(kind, window=config.size("sliding_window")) if on else kind for kind, on in layers)
    )


def _with_experts(
    spec: Architecture, config: Fields, width: int, renormalized: bool, shared_width: int = 0
) -> Architecture:
    count = config.size("num_local_experts" if "num_local_experts" in config.values else "num_experts")
    experts = Experts(count, config.size("num_experts_per_tok"), width, renormalized, shared_width)
    if experts.per_token > count:
        raise ValueError(f"num_experts_per_tok {experts.per_token} in config.json is more than the {count} experts")
    step, dense = config.size("decoder_sparse_step", 1), config.values.get("mlp_only_layers") or []
    if not isinstance(dense, list):
        raise ValueError(f"mlp_only_layers in config.json must be a list, not {dense!r}")
    sparse = [(index + 1) % step == 0 and index not in dense for index in range(len(spec.layers))]
    return replace(
        spec,
        layers=tuple(
            replace(kind, experts=experts) if on else kind for kind, on in zip(spec.layers, sparse, strict=True)
        ),
    )


def _llama(config: Fields) -> Architecture:
    config.require(sliding_window=None)
    return _with_biases(_common(config), config)


def _mistral(config: Fields) -> Architecture:
    config.require(layer_types=None)
    return _with_windows(_common(config), config, lambda _: True)


def _mixtral(config: Fields) -> Architecture:
    return _with_experts(_mistral(config), config, config.size("intermediate_size"), renormalized=True)


def _phi3(config: Fields) -> Architecture:
    config.require(rope_scaling=None)  # Whatever this family calls it, it depends on the length so far.
    return _mistral(config)


def _qwen(config: Fields, slides: Callable[[int, int], bool]) -> Architecture:
    enabled = config.flag("use_sliding_window", False)
    boundary = config.size("max_window_layers", 28, lowest=0)
    return _with_windows(_common(config), config, lambda index: enabled and slides(index, boundary))


def _qwen2(config: Fields) -> Architecture:
    return replace(_qwen(config, lambda index, boundary: index >= boundary), qkv_bias=True)


def _qwen3(config: Fields) -> Architecture:
    return replace(_with_biases(_qwen2(config), config), qk_norm=True)


def _qwen2_moe(config: Fields) -> Architecture:
    spec = _qwen(config, lambda index, boundary: index % 2 == 0 and index < boundary)
    width, shared = config.size("moe_intermediate_size"), config.size("shared_expert_intermediate_size")
    spec = _with_experts(spec, config, width, config.flag("norm_topk_prob", False), shared)
    return replace(spec, qkv_bias=config.flag("qkv_bias", True))


def _qwen3_moe(config: Fields) -> Architecture:
    spec = replace(_with_biases(_qwen(config, lambda *_: True), config), qk_norm=True)
    return _with_experts(spec, config, config.size("moe_intermediate_size"), config.flag("norm_topk_prob", False))


def _granite(config: Fields) -> Architecture:
    spec = _llama(config)
    return replace(
        spec,
        norm=replace(spec.norm, update_scale=config.number("residual_multiplier", 1)),
        attention_scale=config.number("attention_multiplier", 1),
        embedding_scale=config.number("embedding_multiplier", 1),
        logit_scale=1 / config.number("logits_scaling", 1),
    )


def _granite_moe(config: Fields) -> Architecture:
    return _with_experts(_granite(config), config, config.size("intermediate_size"), renormalized=True)


def _gemma3(config: Fields) -> Architecture:
    """Its sliding layers have a RoPE of their own."""
    config.require(final_logit_softcapping=None, attn_logit_softcapping=None, use_bidirectional_attention=False)
    ropes = Fields(config.values.get("rope_parameters") or {}, "rope_parameters in config.json").values
    if ropes.keys() - _SLIDES.keys():
        raise ValueError(f"rope_parameters in config.json may hold only {' and '.join(_SLIDES)}")
    full = config.changed(rope_parameters=ropes.get("full_attention"), hidden_act=config.values["hidden_activation"])
    local = Fields(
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


def _gpt2(config: Fields) -> Architecture:
    config.require(scale_attn_weights=True, scale_attn_by_inverse_layer_idx=False, add_cross_attention=False)
    width = config.size("n_embd")
    spec = _common(
        config.changed(
            hidden_size=width,
            intermediate_size=config.size("n_inner", 4 * width),
            num_attention_heads=config.size("n_head"),
            num_hidden_layers=config.size("n_layer"),
            max_position_embeddings=config.size("n_positions", 1024),
        )
    )
    return replace(
        spec,
        layers=(LayerKind(Rope((0.0,) * (spec.head_size // 2))),) * len(spec.layers),  # It turns nothing.
        mlp_fusion=Fusion(config.choice("activation_function", _ACTIVATIONS, "gelu_new")),
        norm=Normalization(config.number("layer_norm_epsilon", 1e-5), centred=True),
        qkv_bias=True,
        output_bias=True,
        mlp_bias=True,
        learned_positions=True,
    )


@dataclass(frozen=True)
class Family:
    class_name: str
    describe: Callable[[Fields], Architecture]
    names: Names = LLAMA
    defaults: Mapping[str, Any] = field(default_factory=dict)  # for keys that are missing, as opposed to null


_QWEN = {"max_position_embeddings": 32768, "sliding_window": 4096}
_MISTRAL = {"max_position_embeddings": 131072, "num_key_value_heads": 8}
_GEMMA = {"max_position_embeddings": 131072, "sliding_window": 4096, "default_theta": 1e6, "tie_word_embeddings": True}
_GEMMA |= {"vocab_size": 262208, "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256}

FAMILIES = {
    "gemma3_text": Family(
        "Gemma3ForCausalLM",
        _gemma3,
        GEMMA3,
        _GEMMA | {"query_pre_attn_scalar": 256, "hidden_activation": "gelu_pytorch_tanh"},
    ),
    "gpt2": Family("GPT2LMHeadModel", _gpt2, GPT2, {"tie_word_embeddings": True}),
    "granite": Family("GraniteForCausalLM", _granite),
    "granitemoe": Family("GraniteMoeForCausalLM", _granite_moe),
    "llama": Family("LlamaForCausalLM", _llama),
    "mistral": Family("MistralForCausalLM", _mistral, defaults=_MISTRAL | {"sliding_window": 4096}),
    "mixtral": Family("MixtralForCausalLM", _mixtral, defaults=_MISTRAL | {"rms_norm_eps": 1e-5, "default_theta": 1e6}),
    "phi3": Family("Phi3ForCausalLM", _phi3, PHI3, {"max_position_embeddings": 4096, "rms_norm_eps": 1e-5}),
    "qwen2": Family("Qwen2ForCausalLM", _qwen2, defaults=_QWEN),
    "qwen2_moe": Family("Qwen2MoeForCausalLM", _qwen2_moe, defaults=_QWEN),
    "qwen3": Family("Qwen3ForCausalLM", _qwen3, defaults=_QWEN | {"head_dim": 128}),
    "qwen3_moe": Family("Qwen3MoeForCausalLM", _qwen3_moe, defaults=_QWEN),
}


def read_architecture(described: Mapping[str, Any]) -> Architecture:
    family: Family = Fields(described).choice("model_type", FAMILIES)
    config = Fields({**family.defaults, **described})
    config.require(architectures=[family.class_name], rope_interleaved=False, is_causal=True)
    return family.describe(config)
