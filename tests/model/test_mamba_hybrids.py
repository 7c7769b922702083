"""What is particular to Granite 4, Nemotron-H and LFM2, whose recurrent layers are Mamba-2 or short convolutions."""

import math

import numpy as np
import pytest

from jax_engine import LLM
from jax_engine.model.families import read_architecture
from jax_engine.weights.placement.mesh import make_mesh
from tests import tiny
from tests.answers import SMALL, prompt_logprobs
from tests.oracle import cases


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("granitemoehybrid", {"time_step_limit": [0.001, math.inf]}, "time_step_limit"),
        ("granitemoehybrid", {"hidden_act": "gelu_new"}, "hidden_act"),
        ("granitemoehybrid", {"mamba_n_groups": 3}, "mamba_n_groups 3"),
        ("granitemoehybrid", {"mamba_d_head": 16}, "mamba_d_head 16"),
        ("granitemoehybrid", {"position_embedding_type": "alibi"}, "position_embedding_type 'alibi'"),
        ("nemotron_h", {"hybrid_override_pattern": "M?"}, r"hybrid_override_pattern '\?'"),
        ("nemotron_h", {"hybrid_override_pattern": ""}, "hybrid_override_pattern"),
        ("nemotron_h", {"mamba_dt_limit": [0, 100]}, "time_step_limit"),
        ("nemotron_h", {"mamba_hidden_act": "relu2"}, "mamba_hidden_act"),
        ("nemotron_h", {"sliding_window": 8}, "sliding_window"),
        ("nemotron_h", {"mlp_bias": True}, "mlp_bias"),
        ("nemotron_h", {"n_group": 3}, "n_group 3"),
        ("nemotron_h", {"topk_group": 1}, "topk_group groups"),
        ("lfm2", {"layer_types": ["conv", "sliding_attention"]}, "layer_types 'sliding_attention'"),
        ("lfm2", {"full_attn_idxs": 1}, "full_attn_idxs"),
        ("lfm2", {"block_ffn_dim_multiplier": 0.001}, "intermediate_size"),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused_naming_the_key(name, changes, message):
    with pytest.raises(ValueError, match=message):
        read_architecture(cases.TINY[name] | changes)


def test_a_mesh_that_would_give_a_device_heads_of_part_of_two_groups_is_refused():
    config = cases.TINY["nemotron_h"] | {"hybrid_override_pattern": "M", "mamba_num_heads": 12, "n_groups": 3}
    with pytest.raises(ValueError, match=r"these do: \[1, 3, 6, 12\]"):
        make_mesh(read_architecture(config), 2)


@pytest.mark.parametrize(("name", "devices"), [("lfm2_with_biases", 2), ("nemotron_h_stacked", 4)])
@pytest.mark.usefixtures("quick_compilation")
def test_several_devices_give_transformers_logprobs(tmp_path, name, devices):
    """Each of Nemotron's two groups is divided between two devices. Its draft head is skipped."""
    draft_head = {"mtp.layers.0.norm.weight": np.zeros(3)} if "nemotron" in name else {}
    folder = tiny.write_model(tmp_path, cases.TINY[name], cases.tensors(name) | draft_head)
    with LLM(folder, dtype="float32", tensor_parallel_size=devices, **SMALL) as llm:
        np.testing.assert_allclose(prompt_logprobs(llm, cases.TOKENS), cases.golden(name)["logprobs"], atol=3e-4)
