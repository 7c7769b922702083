"""BERT: an encoder with learned positions, token types, and a layer norm after each residual sum."""

from functools import partial

from jax_engine.kernels.interface import Fusion, Normalization
from jax_engine.model.architecture import Architecture, LayerKind
from jax_engine.model.config_fields import ConfigFields
from jax_engine.model.families.common import ACTIVATIONS, Family, read_layer_count
from jax_engine.model.mixers.bidirectional_attention import BidirectionalAttentionKind
from jax_engine.model.weight_names import WeightNames

_ACTIVATIONS = {"gelu": "gelu", "gelu_python": "gelu"} | ACTIVATIONS


def _scores_pairs(config: ConfigFields) -> bool:
    if not any(str(name).endswith("ForSequenceClassification") for name in config.values.get("architectures") or ()):
        return False
    labels = ConfigFields(config.values.get("id2label") or {}, "id2label in config.json").values
    if (count := config.size("num_labels", len(labels) or 2)) != 1:
        raise ValueError(
            f"config.json describes a classifier with {count} labels, which is not supported; a cross-encoder has one"
        )
    return True


def describe(config: ConfigFields) -> Architecture:
    config.require(position_embedding_type="absolute", add_cross_attention=False, pruned_heads={})
    config.require(is_decoder=False, is_causal=False)
    width = config.size("hidden_size")
    heads = config.size("num_attention_heads")
    if width % heads:
        raise ValueError(f"num_attention_heads {heads} in config.json must divide hidden_size {width}")
    layer = LayerKind(BidirectionalAttentionKind(heads, width // heads), config.size("intermediate_size"))
    return Architecture(
        vocabulary=config.size("vocab_size"),
        width=width,
        layers=(layer,) * read_layer_count(config),
        mlp_fusion=Fusion(config.choice("hidden_act", _ACTIVATIONS)),
        max_length=config.size("max_position_embeddings"),
        norm=Normalization(config.number("layer_norm_eps"), centred=True),
        tied_head=True,
        mlp_bias=True,
        learned_positions=True,
        token_types=config.size("type_vocab_size"),
        is_bidirectional=True,
        scores_pairs=_scores_pairs(config),
    )


def weight_names(prefix: str, scorer_dense: str, scorer_output: str, architecture: Architecture) -> WeightNames:
    """A model that has a head puts `prefix` before the encoder's names. The first spelling is the one that is saved."""

    def either(name: str) -> list[str]:
        return [f"{prefix}.{name}", name] if architecture.scores_pairs else [name, f"{prefix}.{name}"]

    return WeightNames(
        outer={
            "embedding": either("embeddings.word_embeddings"),
            "position_embedding": either("embeddings.position_embeddings"),
            "type_embedding": either("embeddings.token_type_embeddings"),
            "embedding_norm": either("embeddings.LayerNorm"),
            "scorer.dense": [scorer_dense],
            "scorer.output": [scorer_output],
            "head": [],
        },
        layer_prefixes=either("encoder.layer"),
        layer={
            "attention.query_key_value": ["attention.self.query attention.self.key attention.self.value"],
            "attention.output": ["attention.output.dense"],
            "attention_norm": ["attention.output.LayerNorm"],
            "mlp.up": ["intermediate.dense"],
            "mlp.down": ["output.dense"],
            "mlp_norm": ["output.LayerNorm"],
        },
        # The heads of pre-training are not used, and only a cross-encoder uses the pooler.
        skipped=(r"embeddings\.(position|token_type)_ids$", rf"^({prefix}\.)?pooler\.", r"^(cls|lm_head)\."),
    )


def other_classes(stem: str) -> tuple[str, ...]:
    """The classes with a head that is skipped, or that scores a pair of texts."""
    return (f"{stem}ForMaskedLM", f"{stem}ForPreTraining", f"{stem}ForSequenceClassification")


DEFAULTS = {
    "vocab_size": 30522,
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "hidden_act": "gelu",
    "max_position_embeddings": 512,
    "type_vocab_size": 2,
    "layer_norm_eps": 1e-12,
    "is_causal": False,
}

_NAMES = partial(weight_names, "bert", "bert.pooler.dense", "classifier")

FAMILY = Family("BertModel", describe, _NAMES, DEFAULTS, other_classes=other_classes("Bert"))
