"""What is particular to DeepSeek-V3's configs, checkpoints and cache. GLM-4 MoE shares its experts and draft layers."""

import numpy as np
import pytest

from jax_engine.kernels.xla.backend import XlaBackend
from jax_engine.model.families import read_architecture
from jax_engine.model.mixers.interface import PoolLayout
from jax_engine.runner.paged import _dispatch_by_head
from tests import tiny
from tests.answers import dense_model
from tests.oracle import cases

CONFIG = cases.TINY["deepseek_v3"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"scoring_func": "softmax"}, "scoring_func"),
        ({"topk_method": "greedy"}, "topk_method"),
        ({"moe_layer_freq": 2}, "moe_layer_freq"),
        ({"n_group": 3}, "n_group 3"),
        ({"topk_group": 5}, "topk_group 5"),
        ({"topk_group": 1}, "num_experts_per_tok 3"),
        ({"qk_rope_head_dim": 7}, "qk_rope_head_dim 7"),
        ({"q_lora_rank": None}, "attention_bias"),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused_naming_the_key(changes, message):
    with pytest.raises(ValueError, match=message):
        read_architecture(CONFIG | changes)


@pytest.mark.parametrize("name", ["deepseek_v3", "glm4_moe"])
def test_only_the_draft_layers_that_the_config_counts_are_skipped(tmp_path, name):
    tensors = cases.tensors(name) | {f"model.layers.{index}.eh_proj.weight": np.zeros(3) for index in (2, 3)}
    dense_model(tiny.write_model(tmp_path, cases.TINY[name] | {"num_nextn_predict_layers": 2}, tensors))
    with pytest.raises(ValueError, match=r"holds 'model\.layers\.3\.eh_proj\.weight', which"):
        dense_model(tiny.write_model(tmp_path, cases.TINY[name], tensors))


def test_the_cache_holds_576_values_for_a_token_of_deepseek_v3():
    mixer = read_architecture({"model_type": "deepseek_v3"}).mixers[0]
    assert mixer.pool_shapes(PoolLayout(XlaBackend(), 1, 3, 16, np.float32)).size == 3 * 16 * 576


@pytest.mark.parametrize("live", [0, 2, 5])
def test_rows_go_to_their_heads_as_a_stable_sort_would_send_them(live):
    heads = np.where(np.arange(15) < 3 * live, np.arange(15) % 3, 3)
    dispatch = _dispatch_by_head(5, 3, np.int32(live))
    assert dispatch.rows.tolist() == np.argsort(heads, kind="stable").tolist()
    assert dispatch.counts.tolist() == [live] * 3
