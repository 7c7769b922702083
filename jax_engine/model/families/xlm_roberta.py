"""XLM-RoBERTa: RoBERTa under another name, with a multilingual tokenizer."""

from dataclasses import replace

from jax_engine.model.families import bert, roberta

FAMILY = replace(
    roberta.FAMILY,
    class_name="XLMRobertaModel",
    defaults=roberta.DEFAULTS | {"vocab_size": 30522},
    other_classes=bert.other_classes("XLMRoberta"),
)
