"""Nemotron-H, Nemotron Nano 2 and Nemotron 3. A layer is one block: Mamba-2, attention with no RoPE, an MLP or experts.

The MLPs and the experts have no gate.
"""

from collections.abc import Callable
from dataclasses import replace

from jax_engine.kernels.interface import Fusion, Normalization
from jax_engine.model.architecture import Architecture, LayerKind
from jax_engine.model.config_fields import ConfigFields
from jax_engine.model.families import glm4_moe, granitemoehybrid
from jax_engine.model.families.common import ACTIVATIONS, MAX_LAYERS, Family, read_experts
from jax_engine.model.mixers.attention import AttentionKind
from jax_engine.model.mixers.mamba import MambaKind
from jax_engine.model.rope import NO_ROPE
from jax_engine.model.weight_names import Spelling, WeightNames


def _mamba_layer(config: ConfigFields) -> LayerKind:
    granitemoehybrid.check_mamba_options(config, "mamba_hidden_act")
    mamba = MambaKind(
        heads=config.size("mamba_num_heads"),
        groups=granitemoehybrid.read_groups(config, "n_groups", "mamba_num_heads"),
        head_size=config.size("mamba_head_dim"),
        state_size=config.size("ssm_state_size"),
        taps=config.size("conv_kernel", lowest=2),
        convolution_bias=config.flag("use_conv_bias", True),
        projection_bias=config.flag("use_bias", False),
        epsilon=config.number("layer_norm_epsilon"),
    )
    return LayerKind(mamba)


def _attention_layer(config: ConfigFields) -> LayerKind:
    config.require(sliding_window=None)
    heads = config.size("num_attention_heads")
    kv_heads = config.size("num_key_value_heads", heads)
    head_size = config.size("head_dim", config.size("hidden_size") // heads)
    if heads % kv_heads:
        raise ValueError(f"num_key_value_heads {kv_heads} in config.json must divide num_attention_heads {heads}")
    if head_size % 2:
        raise ValueError(f"head_dim {head_size} in config.json must be even")
    return LayerKind(AttentionKind(heads, kv_heads, head_size, head_size**-0.5, NO_ROPE))


def _mlp_layer(config: ConfigFields) -> LayerKind:
    return LayerKind(None, mlp_width=config.size("intermediate_size"))


def _mixture_layer(config: ConfigFields) -> LayerKind:
    config.require(mlp_bias=False)  # The routed experts alone would have no biases.
    experts = read_experts(config, "n_routed_experts", "moe_intermediate_size", config.flag("norm_topk_prob", True))
    experts = replace(
        experts,
        shared_width=config.size("moe_shared_expert_intermediate_size"),
        sigmoid_groups=glm4_moe.read_router_groups(config, experts.count, experts.per_token),
        scale=config.number("routed_scaling_factor", 1),
        latent_width=config.size("moe_latent_size", 0, lowest=0),
    )
    return LayerKind(None, experts=experts)


_ReadLayer = Callable[[ConfigFields], LayerKind]
_BY_LETTER = {"M": _mamba_layer, "*": _attention_layer, "-": _mlp_layer, "E": _mixture_layer}
_BY_NAME = {"linear_attention": _mamba_layer, "full_attention": _attention_layer, "mlp": _mlp_layer}
_BY_NAME |= {"moe": _mixture_layer, "mamba": _mamba_layer, "attention": _attention_layer}


def _layer_readers(config: ConfigFields) -> list[_ReadLayer]:
    """A list of names overrides the older string of letters. Either one also overrides num_hidden_layers."""
    has_names = config.values.get("layers_block_type") is not None
    key = "layers_block_type" if has_names else "hybrid_override_pattern"
    blocks = config.values[key]
    if not isinstance(blocks, list if has_names else str) or not 0 < len(blocks) <= MAX_LAYERS:
        raise ValueError(
            f"{key} in config.json must be a {'list' if has_names else 'string'} of 1 to {MAX_LAYERS} blocks"
        )
    return [ConfigFields({key: block}).choice(key, _BY_NAME if has_names else _BY_LETTER) for block in blocks]


def describe(config: ConfigFields) -> Architecture:
    return Architecture(
        vocabulary=config.size("vocab_size"),
        width=config.size("hidden_size"),
        layers=tuple(read_layer(config) for read_layer in _layer_readers(config)),
        mlp_fusion=Fusion(config.choice("mlp_hidden_act", {"relu2": "relu_squared"} | ACTIVATIONS, "relu2")),
        max_length=config.size("max_position_embeddings"),
        norm=Normalization(config.number("layer_norm_epsilon")),
        tied_head=False,  # transformers does not tie it, whatever tie_word_embeddings says.
        mlp_bias=config.flag("mlp_bias", False),
    )


# Published checkpoints have "backbone." where transformers 5 has "model.". A model saved without its head has neither.
_PREFIXES = ("backbone.", "model.", "")

WEIGHT_NAMES = WeightNames(
    outer={
        "embedding": [f"{prefix}embeddings" for prefix in _PREFIXES],
        "final_norm": [f"{prefix}norm_f" for prefix in _PREFIXES],
        "head": ["lm_head"],
    },
    layer_prefixes=[f"{prefix}layers" for prefix in _PREFIXES],
    layer={
        **granitemoehybrid.mamba_names("mixer"),
        "attention_norm": ["norm"],
        "attention.query_key_value": ["mixer.q_proj mixer.k_proj mixer.v_proj"],
        "attention.output": ["mixer.o_proj"],
        "mlp_norm": ["norm"],
        "mlp.up": ["mixer.up_proj"],
        "mlp.down": ["mixer.down_proj"],
        "mlp.router": ["mixer.gate"],
        "mlp.choice_bias": [Spelling("mixer.gate.e_score_correction_bias", bare=True)],
        "mlp.experts.up": ["mixer.experts.{expert}.up_proj", "mixer.experts.up_proj"],
        "mlp.experts.down": ["mixer.experts.{expert}.down_proj", "mixer.experts.down_proj"],
        "mlp.to_latent": ["mixer.fc1_latent_proj"],
        "mlp.from_latent": ["mixer.fc2_latent_proj"],
        "mlp.shared.up": ["mixer.shared_experts.up_proj"],
        "mlp.shared.down": ["mixer.shared_experts.down_proj"],
    },
    skipped=(r"^mtp\.",),  # the draft head
)

DEFAULTS = {
    "vocab_size": 131072,
    "hidden_size": 4096,
    "hybrid_override_pattern": "ME*-",
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 4096,
    "intermediate_size": 21504,
    "layer_norm_epsilon": 1e-5,
    "ssm_state_size": 128,
    "mamba_num_heads": 128,
    "mamba_head_dim": 64,
    "n_groups": 8,
    "conv_kernel": 4,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "moe_intermediate_size": 7688,
    "moe_shared_expert_intermediate_size": 7688,
}
ALIASES = {
    "layer_types": "layers_block_type",
    "num_local_experts": "n_routed_experts",
    "mamba_n_groups": "n_groups",
    "mamba_d_conv": "conv_kernel",
    "mamba_dt_limit": "time_step_limit",
    "mamba_conv_bias": "use_conv_bias",
}

FAMILY = Family("NemotronHForCausalLM", describe, WEIGHT_NAMES, DEFAULTS, ALIASES)
