"""A folder or a setting that would give other vectors than sentence-transformers gives is refused by name."""

import pytest

from jax_engine import LLM
from tests.oracle import embedding_cases as cases

NAME = "bert_with_projections"
MODULES = cases.TINY[NAME].files["modules.json"]
POOLING = "1_Pooling/config.json"
TEXT = "sentence_bert_config.json"
MODEL = "config_sentence_transformers.json"


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("modules.json", {"type": "a"}, "must be a JSON list"),
        ("modules.json", [*MODULES, {"type": "custom.Pooling", "path": "5_Pooling"}], "'custom.Pooling'"),
        ("modules.json", [MODULES[0], MODULES[1] | {"path": "../1_Pooling"}], "the path '../1_Pooling'"),
        ("modules.json", [*MODULES[:2], MODULES[4], MODULES[2]], "Transformer, Pooling, Normalize, Dense"),
        (POOLING, {"pooling_mode_weightedmean_tokens": True}, "weightedmean"),
        (POOLING, {"pooling_mode": ["cls", "mean"]}, r"pooling_mode \['cls', 'mean'\]"),
        ("2_Dense/config.json", cases.dense(cases.WIDTH, 20, "torch.nn.GELU"), "activation_function 'torch.nn.GELU'"),
        ("2_Dense/config.json", cases.dense(cases.WIDTH, 20) | {"use_residual": True}, "use_residual"),
        ("3_Dense/config.json", cases.dense(21, 12), "linear.weight"),
        (TEXT, {"max_seq_length": "long"}, "max_seq_length"),
        (TEXT, {"modality_config": {"message": {}}}, "chat template"),
        (MODEL, {"model_type": "SparseEncoder"}, "SparseEncoder"),
        (MODEL, {"prompts": cases.PROMPTS, "default_prompt_name": "passage"}, "default_prompt_name 'passage'"),
        ("config.json", cases.BERT | {"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ("config.json", cases.BERT | {"architectures": ["BertForSequenceClassification"]}, "2 labels"),
        ("config.json", cases.BERT | {"architectures": ["BertForTokenClassification"]}, "BertForTokenClassification"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unsupported_folder_is_refused(tmp_path, file, content, message):
    with pytest.raises(ValueError, match=message):
        LLM(cases.write_tiny(tmp_path, NAME, {file: content}))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"runner": "generate"}, "is an encoder"),
        ({"pooler_config": {"pooling_type": "ALL"}}, "pooling_type 'ALL'"),
        ({"pooler_config": {"enable_chunked_processing": True}}, "enable_chunked_processing"),
        ({"pooler_config": {"dimensions": 4}}, "is_matryoshka"),
        ({"max_model_len": 73}, "max_model_len"),
        ({"max_num_batched_tokens": 69}, "max_num_batched_tokens"),
    ],
)
def test_an_unsupported_setting_is_refused(tmp_path, settings, message):
    with pytest.raises(ValueError, match=message):
        LLM(cases.write_tiny(tmp_path, NAME), **settings)
