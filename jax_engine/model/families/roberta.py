"""RoBERTa: BERT, with positions that start after the padding token's id."""

from dataclasses import replace
from functools import partial

from jax_engine.model.architecture import Architecture
from jax_engine.model.config_fields import ConfigFields
from jax_engine.model.families import bert
from jax_engine.model.families.common import Family


def describe(config: ConfigFields) -> Architecture:
    architecture = bert.describe(config)
    padding_token = config.size("pad_token_id", lowest=0)
    max_length = architecture.max_length - padding_token - 1
    if max_length < 1:
        raise ValueError(f"pad_token_id {padding_token} in config.json leaves none of max_position_embeddings")
    return replace(architecture, max_length=max_length, padding_token=padding_token)


DEFAULTS = bert.DEFAULTS | {"vocab_size": 50265, "pad_token_id": 1}

_NAMES = partial(bert.weight_names, "roberta", "classifier.dense", "classifier.out_proj")

FAMILY = Family("RobertaModel", describe, _NAMES, DEFAULTS, other_classes=bert.other_classes("Roberta"))
