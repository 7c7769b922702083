"""The Granites, and Nemotron-H, whose Mamba-2 layers are stored as Granite 4's are."""

from jax_engine.model.families.gguf import deepseek
from jax_engine.model.families.gguf.common import (
    NAMES,
    Config,
    GgufFamily,
    Metadata,
    base_config,
    expert_counts,
    paired_halves,
)
from jax_engine.model.weight_names import Spelling


def _mamba(metadata: Metadata) -> Config:
    """Under Granite's keys, of which Nemotron-H takes some as aliases."""
    heads = metadata.size("ssm.time_step_rank")
    return {
        "mamba_n_heads": heads,
        "mamba_d_head": metadata.size("ssm.inner_size") // heads,
        "mamba_n_groups": metadata.size("ssm.group_count"),
        "mamba_d_state": metadata.size("ssm.state_size"),
        "mamba_d_conv": metadata.size("ssm.conv_kernel"),
        "mamba_conv_bias": bool(metadata.layers_with("ssm_conv1d.bias")),
        "mamba_proj_bias": bool(metadata.layers_with("ssm_in.bias")),
    }


def _granite(metadata: Metadata) -> Config:
    """Granite 4 is stored under the older Granites' names if it has no Mamba layer, so the keys decide the family."""
    has_experts = bool(metadata.values.get("expert_count"))
    config = base_config(metadata, "granitemoe" if has_experts else "granite")
    config |= expert_counts(metadata, "num_local_experts") if has_experts else {"num_local_experts": 0}
    config |= {
        "attention_multiplier": metadata.values.get("attention.scale") or config["head_dim"] ** -0.5,
        "embedding_multiplier": metadata.values.get("embedding_scale") or 1,
        "residual_multiplier": metadata.values.get("residual_scale") or 1,
        "logits_scaling": metadata.values.get("logit_scale") or 1,
    }
    kv_heads = metadata.by_layer("attention.head_count_kv", config["num_attention_heads"])
    shared_width = metadata.size("expert_shared_feed_forward_length", 0, lowest=0)
    has_rope = metadata.flag("rope.scaling.finetuned", True)
    if all(kv_heads) and has_rope and not shared_width:
        return config
    if all(kv_heads):
        config["mamba_n_heads"] = 1  # transformers checks Mamba's sizes even where no layer has them.
    else:
        config |= _mamba(metadata) | {"mamba_expand": metadata.size("ssm.inner_size") // config["hidden_size"]}
    return config | {
        "model_type": "granitemoehybrid",
        "layer_types": ["attention" if heads else "mamba" for heads in kv_heads],
        "shared_intermediate_size": shared_width or config["intermediate_size"],
        "position_embedding_type": "rope" if has_rope else "nope",
    }


def _nemotron_h(metadata: Metadata) -> Config:
    config = base_config(metadata, "nemotron_h")
    mamba = _mamba(metadata)
    blocks = dict.fromkeys(metadata.layers_with("ffn_down.weight"), "mlp")
    blocks |= dict.fromkeys(metadata.layers_with("ffn_gate_inp.weight"), "moe")
    blocks |= {index: "attention" for index, heads in enumerate(metadata.by_layer("attention.head_count_kv")) if heads}
    config |= mamba | {
        "layers_block_type": [blocks.get(index, "mamba") for index in range(metadata.layers)],
        "layer_norm_epsilon": config["rms_norm_eps"],
        "mamba_num_heads": mamba["mamba_n_heads"],
        "mamba_head_dim": mamba["mamba_d_head"],
        "ssm_state_size": mamba["mamba_d_state"],
        "use_bias": mamba["mamba_proj_bias"],
    }
    if plain := metadata.layers_with("ffn_down.weight"):  # The converter may give these layers no width.
        config["intermediate_size"] = metadata.shape(f"blk.{plain[0]}.ffn_down.weight", axes=2)[1]
    if "moe" not in blocks.values():
        return config
    return config | {
        **deepseek.sigmoid_experts(metadata),
        "moe_shared_expert_intermediate_size": metadata.size("expert_shared_feed_forward_length"),
        "moe_latent_size": metadata.size("moe_latent_size", 0, lowest=0) or None,
    }


_MAMBA_NAMES = NAMES.with_layer(
    {
        "mamba.input": ["ssm_in"],
        "mamba.convolution": ["ssm_conv1d"],
        "mamba.recurrence": [Spelling("ssm_a ssm_dt.bias ssm_d", bare=True)],
        "mamba.gated_norm": ["ssm_norm"],
        "mamba.output": ["ssm_out"],
    }
)
_NEMOTRON_NAMES = _MAMBA_NAMES.with_layer(
    {
        "mlp_norm": ["attn_norm"],
        "mlp.up": ["ffn_up"],
        "mlp.experts.up": ["ffn_up_exps"],
        "mlp.shared.up": ["ffn_up_shexp"],
        "mlp.to_latent": ["ffn_latent_down"],
        "mlp.from_latent": ["ffn_latent_up"],
    }
)

FAMILIES = {
    **dict.fromkeys(("granite", "granitemoe", "granitehybrid"), GgufFamily(_granite, _MAMBA_NAMES, paired_halves)),
    **dict.fromkeys(("nemotron_h", "nemotron_h_moe"), GgufFamily(_nemotron_h, _NEMOTRON_NAMES, paired_halves)),
}
