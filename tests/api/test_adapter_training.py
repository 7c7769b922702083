"""A notebook's loop: make an adapter, train it through `forward`, give it to the engine, and save it."""

import json
from dataclasses import replace

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

from jax_engine import LLM, LoRARequest
from jax_engine.api.forward import Forward
from jax_engine.weights.adapters import peft
from jax_engine.weights.adapters.adapter import Factors
from jax_engine.weights.adapters.new import new_adapter
from tests import tiny
from tests.answers import SMALL, prompt_logprobs
from tests.oracle import adapter_cases, cases
from tests.weights.adapters.support import trained, unfilled_base

TOKENS = np.array(cases.TOKENS[:16])
QUERIES = "model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    folder = tiny.write_model(tmp_path_factory.mktemp("base"), tiny.LLAMA | {"num_hidden_layers": 1})
    with LLM(folder, dtype="float32", enable_lora=True, **SMALL) as llm:
        yield llm


def engine_loss(llm, lora_request):
    return -prompt_logprobs(llm, TOKENS.tolist(), lora_request=lora_request).mean()


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_a_trained_adapter_lowers_the_engines_loss_from_memory_and_from_its_folder(llm, tmp_path):
    weights = llm.weights()

    @jax.jit
    @jax.value_and_grad
    def loss(adapter):
        logits, _ = llm.forward(weights, TOKENS, adapter=adapter)
        return -jax.nn.log_softmax(logits)[np.arange(15), TOKENS[1:]].mean()

    adapter = jax.device_get(llm.new_adapter(rank=4, alpha=8))
    first, gradient = jax.device_get(loss(adapter))
    assert first == pytest.approx(engine_loss(llm, None), abs=1e-4)
    assert all(factors.b.any() for factors in gradient.factors.values())
    for _ in range(8):
        adapter = jax.tree.map(lambda value, slope: value - 0.1 * slope, adapter, gradient)
        last, gradient = jax.device_get(loss(adapter))
    assert last < first - 1
    from_memory = engine_loss(llm, LoRARequest(adapter=adapter))
    assert from_memory == pytest.approx(last, abs=1e-4)
    llm.save_adapter(adapter, tmp_path)
    assert engine_loss(llm, LoRARequest(lora_path=tmp_path)) == from_memory
    assert jax.tree.all(jax.tree.map(np.array_equal, llm.load_adapter(tmp_path), adapter))


def test_the_seed_decides_a_new_adapter(llm):
    first, same, other = (np.asarray(llm.new_adapter(seed=seed).factors[QUERIES].a) for seed in (1, 1, 2))
    assert np.array_equal(first, same) and not np.array_equal(first, other)
    assert 0.9 < np.abs(first).max() * 72**0.5 <= 1


@pytest.mark.parametrize(
    ("case", "target_modules"),
    [
        ("llama_queries_and_values", r".*\.[qv]_proj"),
        ("phi3", "all-linear"),
        ("gpt2", "all-linear"),
        ("experts_up_alone", ["o_proj", "experts.gate_up_proj"]),
        ("gpt_oss", "all-linear"),
        ("qwen3_5", "all-linear"),
        ("gemma3", "all-linear"),
        ("lfm2", "all-linear"),
    ],
)
def test_a_new_adapter_is_saved_with_the_names_and_shapes_that_peft_gives(case, target_modules, tmp_path):
    golden = adapter_cases.golden(case)
    unfilled = unfilled_base(case)
    adapter = trained(new_adapter(unfilled.architecture, "tiny", golden["config"]["r"], 3, target_modules, seed=0))
    peft.write_peft(tmp_path, adapter, unfilled.architecture)
    shapes = {name: list(tensor.shape) for name, tensor in load_file(tmp_path / peft.WEIGHTS).items()}
    assert shapes == {name: shape for name, shape in golden["shapes"].items() if ".vis" not in name}
    assert jax.tree.all(jax.tree.map(np.array_equal, peft.read_peft(tmp_path, unfilled.architecture), adapter))


def test_a_checkpoints_names_for_experts_choose_their_stacks():
    adapter = new_adapter(unfilled_base("experts_one_by_one").architecture, "tiny", 2, None, ["w3", "1.mlp.gate"], 0)
    stacks = {f"model.layers.{layer}.mlp.experts.gate_up_proj" for layer in range(2)}
    assert set(json.loads(adapter.config)["target_parameters"]) == {*stacks, "model.layers.1.mlp.gate.weight"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rank": 0}, "rank must be"),
        ({"alpha": 0}, "alpha must be"),
        ({"seed": -1}, "seed must be"),
        ({"target_modules": ["q_proj", "v_porj"]}, "'v_porj' in target_modules matches no matrix; .* v_proj"),
        ({"target_modules": ["q_proj", "lm_head"]}, "adapting 'lm_head' is not supported"),
        ({"target_modules": "q_proj"}, "a regular expression for whole names, or a list"),
        ({"target_modules": []}, "matches no matrix"),
        ({"target_modules": 3}, "target_modules must be a list"),
    ],
)
def test_a_mistake_in_a_new_adapter_is_named(llm, options, message):
    with pytest.raises(ValueError, match=message):
        llm.new_adapter(**options)


def test_an_adapter_that_does_not_fit_is_refused_by_forward_and_by_saving(llm, tmp_path):
    adapter = llm.new_adapter(target_modules=["q_proj"])
    a, b = jax.device_get(adapter.factors[QUERIES])
    for wrong, message in [
        (adapter.factors, "must come from"),
        (replace(adapter, factors={QUERIES: (b, a)}), "not fit"),
    ]:
        with pytest.raises(ValueError, match=message):
            llm.forward({}, TOKENS, adapter=wrong)
        with pytest.raises(ValueError, match=message):
            llm.save_adapter(wrong, tmp_path / "new")
    with pytest.raises(ValueError, match="has no module"):
        Forward(unfilled_base("gpt2").architecture)({}, TOKENS, adapter=adapter)
    with pytest.raises(ValueError, match="no longer that of the adapter's config"):
        llm.save_adapter(replace(adapter, factors={QUERIES: Factors(a[:2], b[:, :2])}), tmp_path / "new")
    with pytest.raises(ValueError, match="being traced"):
        jax.eval_shape(lambda traced: llm.save_adapter(traced, tmp_path / "new"), adapter)
    assert not any(tmp_path.iterdir())


def test_saving_replaces_only_an_earlier_adapter_and_only_with_a_sound_one(llm, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    adapter = trained(llm.new_adapter(rank=2))
    with pytest.raises(ValueError, match="give a new or empty folder"):
        llm.save_adapter(adapter, tmp_path)
    folder = tmp_path / "adapter"
    llm.save_adapter(llm.new_adapter(rank=5), folder)
    (folder / "README.md").write_text("mine")
    before = contents(folder)
    with pytest.raises(ValueError, match="not all finite"):
        llm.save_adapter(jax.tree.map(lambda value: value * np.nan, adapter), folder)
    assert contents(folder) == before
    llm.save_adapter(adapter, folder)
    assert contents(folder).keys() == before.keys()
    assert jax.tree.all(jax.tree.map(np.array_equal, llm.load_adapter(folder), adapter))
