"""The options of attention and of experts, all in one made-up family: the engine against the dense forward."""

from dataclasses import replace

import jax
import numpy as np
import pytest

from jax_engine import LLM
from jax_engine.kernels.interface import Fusion
from jax_engine.model.architecture import Experts, LayerKind
from jax_engine.model.families import FAMILIES, llama
from jax_engine.model.mixers.attention import QueryScales
from jax_engine.model.rope import NO_ROPE
from jax_engine.model.weight_names import WeightNames
from tests import tiny
from tests.answers import SMALL, prompt_logprobs
from tests.oracle import cases

TOKENS = np.array(cases.TOKENS)


def describe(config):
    base = llama.describe(config)
    plain = base.layers[0].mixer
    local = replace(plain, window=19, qk_norm=True, value_norm=True, keys_are_values=True, sinks=True)
    unrotated = replace(plain, heads=4, kv_heads=1, head_size=12, rope=NO_ROPE, query_scales=QueryScales(40, (1, 1.7)))
    experts = Experts(8, 2, 20, True, 12, router_bias=True, sigmoid_groups=(4, 2), scale=2.5, expert_scales=True)
    layers = (
        LayerKind(None, mlp_width=34),
        LayerKind(local),
        LayerKind(unrotated, experts=experts),
        LayerKind(replace(local, kv_layer=1), mlp_width=18),
    )
    fusion = Fusion("clamped_swiglu", gated=True, limit=1.0)
    return replace(base, layers=layers, mlp_fusion=fusion, mlp_bias=True, tied_head=True, logit_cap=1.5)


@pytest.mark.parametrize("expert_parallel", [False, True])
@pytest.mark.usefixtures("quick_compilation")
def test_two_devices_give_the_dense_forwards_logprobs(tmp_path, monkeypatch, expert_parallel):
    monkeypatch.setitem(FAMILIES, "llama", replace(llama.FAMILY, describe=describe))
    monkeypatch.setattr(WeightNames, "spellings", lambda *_: [])  # Only canonical names are used.
    settings = {"tensor_parallel_size": 2, "enable_expert_parallel": expert_parallel}
    with LLM(tiny.write_model(tmp_path), load_format="dummy", dtype="float32", **SMALL, **settings) as llm:
        logits = jax.jit(llm.forward)(jax.device_get(llm.weights()), TOKENS).logits
        expected = jax.nn.log_softmax(logits)[np.arange(len(TOKENS) - 1), TOKENS[1:]]
        np.testing.assert_allclose(prompt_logprobs(llm, cases.TOKENS), expected, atol=1e-4)
    assert 1 < np.abs(logits).max() < 1.5
