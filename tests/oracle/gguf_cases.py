"""Tiny checkpoints of each family, which write_gguf.py takes through llama.cpp's converter."""

import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tests import tiny
from tests.oracle import cases
from tests.oracle.families import deepseek, gemma

# It holds NAME.gguf for each case, and NAME.json with the shapes of the tensors that it was made from.
ARCHIVE = Path(__file__).parent / "gguf.tar.xz"


class Case(NamedTuple):
    """One of `cases.TINY`, changed where GGUF has no key for an option and assumes the published models' value."""

    tiny: str
    changes: dict | None = None  # to the decoder's config
    options: dict | None = None  # of the converter


_NO_WINDOW = {"sliding_window": None}
_NO_QWEN_WINDOW = {"use_sliding_window": False}
_FUSED = {"fuse_qkv": True, "fuse_gate_up_exps": True}
_WHOLE_HEADS = {"query_pre_attn_scalar": 20, "sliding_window_pattern": 6}
_ALL_EXPERTS = _NO_QWEN_WINDOW | {"decoder_sparse_step": 1, "mlp_only_layers": []}
_GRANITE4 = {"rms_norm_eps": 1e-5, "head_dim": 18, "num_attention_heads": 4, "mamba_d_head": 9, "mamba_d_conv": 3}
_NEMOTRON = {"mamba_head_dim": 8, "conv_kernel": 4, "n_shared_experts": 1, "layer_norm_epsilon": 1e-4}
_GEMMA4_ROPES = gemma.TINY["gemma4_text"]["rope_parameters"] | {
    "full_attention": {"rope_type": "proportional", "rope_theta": 1e4, "partial_rotary_factor": 0.45}
}

CASES = {
    "llama": Case("llama_llama3_rope"),
    "llama_fused": Case("llama_tied_with_biases", options=_FUSED),
    "llama_linear_rope": Case("llama_linear_rope"),
    "llama_yarn_rope": Case("llama_yarn_rope"),
    "mistral": Case("mistral", _NO_WINDOW),
    "mixtral": Case("mixtral", _NO_WINDOW),
    "mistral3": Case("mistral3"),
    "ministral3": Case("ministral3"),
    "smollm3": Case("smollm3", _NO_QWEN_WINDOW),
    "phi3": Case("phi3", {"hidden_size": 72, "head_dim": 12}),
    "phi3_longrope": Case("phi3_longrope"),
    "gpt2": Case("gpt2", {"n_ctx": 128, "architectures": ["GPT2LMHeadModel"]}),
    "gpt_oss": Case("gpt_oss", {"swiglu_limit": 7.0}),
    "lfm2": Case("lfm2"),
    "qwen2": Case("qwen2", _NO_QWEN_WINDOW),
    "qwen2_moe": Case("qwen2_moe", _ALL_EXPERTS),
    "qwen3": Case("qwen3", _NO_QWEN_WINDOW),
    "qwen3_moe": Case("qwen3_moe", _ALL_EXPERTS),
    "qwen3_next": Case("qwen3_next", {"norm_topk_prob": True, "mlp_only_layers": []}),
    "qwen3_5": Case("qwen3_5"),
    "qwen3_5_text": Case("qwen3_5_text"),
    "qwen3_5_moe": Case("qwen3_5_moe_stacked"),
    "qwen3_5_moe_fused": Case("qwen3_5_moe_stacked", options=_FUSED),
    "gemma3": Case("gemma3_text", _WHOLE_HEADS | {"num_hidden_layers": 6}),
    "gemma4": Case("gemma4"),
    "gemma4_text": Case("gemma4_text", {"rope_parameters": _GEMMA4_ROPES, "num_global_key_value_heads": None}),
    "gemma4_unified": Case("gemma4_unified"),
    "granite": Case("granite"),
    "granitemoe": Case("granitemoe"),
    "granitemoehybrid": Case(
        "granitemoehybrid",
        _GRANITE4 | {"mamba_n_groups": 1, "mamba_expand": 2, "mamba_d_head": 18, "num_experts_per_tok": 2},
    ),
    "granitemoehybrid_dense": Case("granitemoehybrid_with_rope", _GRANITE4 | {"position_embedding_type": "nope"}),
    "granitemoehybrid_without_mamba": Case(
        "granitemoehybrid_with_rope", _GRANITE4 | {"layer_types": ["attention"] * 2}
    ),
    "nemotron_h": Case("nemotron_h", _NEMOTRON),
    "nemotron_h_latent": Case(
        "nemotron_h", _NEMOTRON | {"moe_latent_size": 28, "norm_topk_prob": False, "use_bias": True}
    ),
    "nemotron_h_dense": Case("nemotron_h", _NEMOTRON | {"hybrid_override_pattern": "M-*-"}),
    "deepseek_v3": Case("deepseek_v3", {"rope_scaling": deepseek.YARN | {"mscale": 1.0}}),
    "deepseek_v3_plain_queries": Case("deepseek_v3_stacked", {"rope_interleave": True}),
    "glm4_moe": Case("glm4_moe"),
}


def config(name):
    case = CASES[name]
    whole = cases.TINY[case.tiny]
    if "text_config" in whole:
        return whole | {"text_config": whole["text_config"] | (case.changes or {})}
    return whole | (case.changes or {})


def marked_tensor(name, shape):
    """A matrix is zero, to pack small, but for a first row and column that tell all rows and columns apart."""
    start = zlib.crc32(name.encode()) % 64
    if len(shape) == 1:
        return ((start + np.arange(shape[0])) / 64).astype(np.float32)
    values = np.zeros(shape, np.float32)
    values[..., 0] = start + np.arange(values[..., 0].size).reshape(shape[:-1])
    values[..., 0, :] -= np.arange(shape[-1])
    return values


def write_marked(folder, name, shapes):
    return tiny.write_model(folder, config(name), {key: marked_tensor(key, shape) for key, shape in shapes.items()})
