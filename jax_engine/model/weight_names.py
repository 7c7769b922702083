"""What checkpoints call the decoder's modules."""

from collections.abc import Mapping
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class WeightNames:
    """Maps each module's path in the decoder to its spellings. Those in `layer` are relative to one layer.

    A spelling lists, with spaces between, the stored modules that hold its matrices. If it has one name for several
    matrices, they are stored end to end. Experts are stored one by one if it has {expert}, and stacked otherwise.
    """

    outer: Mapping[str, list[str]]
    layer_prefixes: list[str]
    layer: Mapping[str, list[str]]
    transposed: bool = False  # A layer's matrices are stored as [inputs, outputs].
    ignored: tuple[str, ...] = (".rotary_emb.inv_freq",)  # endings of saved buffers that config.json determines

    def spellings(self, path: str) -> list[list[str]]:
        if path in self.outer:
            return [spelling.split() for spelling in self.outer[path]]
        _, index, inner = path.split(".", 2)
        prefixes = [f"{prefix}.{index}." for prefix in self.layer_prefixes]
        return [[prefix + name for name in spelling.split()] for spelling in self.layer[inner] for prefix in prefixes]

    def with_layer(self, changes: Mapping[str, list[str]]) -> "WeightNames":
        return replace(self, layer={**self.layer, **changes})


def _in_a_mixture(*spellings: str) -> list[str]:
    """transformers 5 renames the block, and can save its experts either way."""
    blocks = ("mlp", "block_sparse_moe")
    return [" ".join(f"{block}.{name}" for name in spelling.split()) for spelling in spellings for block in blocks]


LLAMA = WeightNames(
    outer={
        "embedding": ["model.embed_tokens", "embed_tokens"],
        "final_norm": ["model.norm", "norm"],
        "head": ["lm_head"],
    },
    layer_prefixes=["model.layers", "layers"],  # A model that was saved without its head has no prefix.
    layer={
        "attention_norm": ["input_layernorm"],
        "attention.query_key_value": ["self_attn.q_proj self_attn.k_proj self_attn.v_proj"],
        "attention.query_norm": ["self_attn.q_norm"],
        "attention.key_norm": ["self_attn.k_norm"],
        "attention.output": ["self_attn.o_proj"],
        "mlp_norm": ["post_attention_layernorm"],
        "mlp.up": ["mlp.gate_proj mlp.up_proj"],
        "mlp.down": ["mlp.down_proj"],
        "mlp.router": _in_a_mixture("gate", "router.layer", "router"),
        "mlp.experts.up": _in_a_mixture(
            "experts.{expert}.gate_proj experts.{expert}.up_proj",
            "experts.{expert}.w1 experts.{expert}.w3",
            "experts.gate_up_proj",
            "input_linear",
        ),
        "mlp.experts.down": _in_a_mixture(
            "experts.{expert}.down_proj", "experts.{expert}.w2", "experts.down_proj", "output_linear"
        ),
        "mlp.shared.up": ["mlp.shared_expert.gate_proj mlp.shared_expert.up_proj"],
        "mlp.shared.down": ["mlp.shared_expert.down_proj"],
        "mlp.shared_gate": ["mlp.shared_expert_gate"],
    },
)

PHI3 = LLAMA.with_layer({"attention.query_key_value": ["self_attn.qkv_proj"], "mlp.up": ["mlp.gate_up_proj"]})

GEMMA3 = LLAMA.with_layer(
    {
        "attention_output_norm": ["post_attention_layernorm"],
        "mlp_norm": ["pre_feedforward_layernorm"],
        "mlp_output_norm": ["post_feedforward_layernorm"],
    }
)

GPT2 = WeightNames(
    outer={
        "embedding": ["transformer.wte", "wte"],
        "position_embedding": ["transformer.wpe", "wpe"],
        "final_norm": ["transformer.ln_f", "ln_f"],
        "head": ["lm_head"],
    },
    layer_prefixes=["transformer.h", "h"],
    layer={
        "attention_norm": ["ln_1"],
        "attention.query_key_value": ["attn.c_attn"],
        "attention.output": ["attn.c_proj"],
        "mlp_norm": ["ln_2"],
        "mlp.up": ["mlp.c_fc"],
        "mlp.down": ["mlp.c_proj"],
    },
    transposed=True,
    ignored=(".attn.bias", ".attn.masked_bias"),
)
