"""What is particular to the configs and checkpoints of Qwen3.5, the first family with a multimodal wrapper."""

import numpy as np
import pytest

from jax_engine import LLM
from jax_engine.model.families import read_architecture
from tests import tiny
from tests.answers import SMALL, dense_model
from tests.oracle import cases

WRAPPED = cases.TINY["qwen3_5"]
DECAY = "model.language_model.layers.0.linear_attn.A_log"


def with_text(**changes):
    return WRAPPED | {"text_config": WRAPPED["text_config"] | changes}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "llama"}, "model_type 'llama' in text_config"),
        ({"attn_output_gate": False}, "attn_output_gate"),
        ({"output_gate_type": "sigmoid"}, "output_gate_type"),
        ({"hidden_act": "gelu_new"}, "hidden_act"),
        ({"layer_types": ["linear_attention", "sliding_attention"]}, "layer_types 'sliding_attention'"),
        ({"linear_num_key_heads": 3}, "linear_num_key_heads 3"),
        ({"rope_parameters": None, "partial_rotary_factor": 0.2}, "partial_rotary_factor 0.2"),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused_naming_the_key(changes, message):
    with pytest.raises(ValueError, match=message):
        read_architecture(with_text(**changes))


@pytest.mark.parametrize(
    ("changes", "message"),
    [({DECAY: None}, f"lacks '{DECAY}'"), ({"model.language_model.mtp.fc.weight": np.zeros(3)}, "holds 'model.lang")],
)
def test_a_missing_or_unused_tensor_is_refused_by_name(tmp_path, changes, message):
    tensors = {name: tensor for name, tensor in (cases.tensors("qwen3_5") | changes).items() if tensor is not None}
    with pytest.raises(ValueError, match=message):
        dense_model(tiny.write_model(tmp_path, WRAPPED, tensors))


def test_the_text_config_gives_the_dtype_and_end_tokens_and_a_draft_head_is_skipped(tmp_path):
    tensors = cases.tensors("qwen3_5") | {"mtp.fc.weight": np.zeros(3)}
    with LLM(tiny.write_model(tmp_path, with_text(eos_token_id=[5, 6]), tensors), **SMALL) as llm:
        assert llm.config.dtype == "bfloat16"
        assert {5, 6} < llm._instance.validator.eos_token_ids


@pytest.mark.parametrize("wrap", [lambda values: WRAPPED | values, lambda values: with_text(**values)])
def test_a_quantization_config_is_read_from_either_level(tmp_path, wrap):
    config = wrap({"quantization_config": {"quant_method": "bitsandbytes"}})
    with pytest.raises(ValueError, match="bitsandbytes"):
        dense_model(cases.write_tiny(tmp_path, "qwen3_5", config))


def test_a_recurrent_draft_model_is_refused(tiny_folder, tmp_path):
    with pytest.raises(ValueError, match=r"draft model .* has recurrent layers \(qwen3_5\)"):
        LLM(tiny_folder, speculative_config={"model": cases.write_tiny(tmp_path, "qwen3_5")}, **SMALL)
