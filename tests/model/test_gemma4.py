"""What is particular to the configs, checkpoints and layers of Gemma 4."""

import jax
import numpy as np
import pytest

from jax_engine import LLM, SamplingParams
from jax_engine.api.forward import Forward
from jax_engine.model.families import read_architecture
from tests import tiny
from tests.answers import SMALL, complete, dense_model
from tests.oracle import cases

WRAPPED = cases.TINY["gemma4"]
LAYERS = "model.language_model.layers"


def with_text(**changes):
    return WRAPPED | {"text_config": WRAPPED["text_config"] | changes}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ({"hidden_activation": "relu"}, "hidden_activation"),
        ({"num_kv_shared_layers": 3}, "num_kv_shared_layers 3"),
        ({"num_kv_shared_layers": 9}, "num_kv_shared_layers 9"),
        ({"vocab_size_per_layer_input": 300}, "vocab_size_per_layer_input 300"),
        ({"top_k_experts": 5}, "top_k_experts 5"),
        ({"per_layer_config": {"1": {"sliding_window": 4}}}, "sliding_window in per_layer_config"),
        ({"per_layer_config": {"4": {"head_dim": 4}}}, "per_layer_config .* layer '4'"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 1e6}}}, "rope_parameters.sliding_attention"),
        ({"rope_scaling": {"rope_type": "linear", "factor": 2.0}}, "rope_scaling"),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused_naming_the_key(changes, message):
    with pytest.raises(ValueError, match=message):
        read_architecture(with_text(**changes))


def test_only_a_layer_that_reads_anothers_keys_may_hold_unused_projections(tmp_path):
    unused = {f"{LAYERS}.3.self_attn.{name}.weight": np.zeros(3) for name in ("k_proj", "v_proj", "k_norm")}
    unused |= {f"{LAYERS}.1.self_attn.v_proj.weight": np.zeros(3), "model.audio_tower.output_proj.bias": np.zeros(3)}
    with pytest.raises(ValueError, match=rf"holds '{LAYERS}.1.self_attn.v_proj.weight', which"):
        dense_model(tiny.write_model(tmp_path, WRAPPED, cases.tensors("gemma4") | unused))


@pytest.mark.usefixtures("quick_compilation")
def test_forward_captures_and_edits_the_stream_after_a_layers_scale():
    """Halving a layer's output by an edit equals halving its scalar, and the last capture gives the logits."""
    forward = Forward(read_architecture(WRAPPED))
    tensors = cases.tensors("gemma4")
    scalar = f"{LAYERS}.1.layer_scalar"

    @jax.jit
    def run(tensors, factor):
        result = forward(tensors, cases.TOKENS, capture=[-1], edit=lambda i, hidden: hidden * (factor if i == 1 else 1))
        return result.logits, forward.unembed(tensors, result.hidden[-1])

    edited, unembedded = run(tensors, 0.5)
    np.testing.assert_allclose(edited, run(tensors | {scalar: tensors[scalar] / 2}, 1.0)[0], atol=1e-5)
    np.testing.assert_allclose(unembedded, edited, atol=1e-5)
    assert np.abs(edited[:, : cases.KEPT_LOGITS] - np.array(cases.golden("gemma4")["logits"])).max() > 0.1


def test_a_nan_fails_its_request_whether_it_arises_before_or_in_the_layers_that_skip_the_prompt(tmp_path):
    """The last layer's input for token 7 is NaN, which matters only where logits are needed. Token 9's first is too."""
    tensors = cases.tensors("gemma4")
    table = tensors["model.language_model.embed_tokens_per_layer.weight"]
    table[7, -1] = table[9, 0] = np.nan
    prompts = [[1, 7, 3], [1, 2, 7], [1, 9, 3], [1, 2, 3]]
    with LLM(tiny.write_model(tmp_path, WRAPPED, tensors), **SMALL) as llm:
        results = complete(llm, prompts, SamplingParams(max_tokens=1, ignore_eos=True))
    assert [result.outputs[0].finish_reason for result in results] == ["length", "error", "error", "length"]
