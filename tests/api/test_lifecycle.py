"""New weights, sleep, and a caller's mesh. The oracle is a fresh engine that read the same weights from files."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType, Mesh
from jax.sharding import PartitionSpec as P

from jax_engine import LLM
from jax_engine.kernels.quantized import dequantize
from jax_engine.model.decoder import Decoder
from jax_engine.model.families import read_architecture
from tests import tiny
from tests.answers import SMALL, before_steps, seeded
from tests.compilation import no_compilation
from tests.oracle import cases

PATIENCE = 20  # seconds before a hang is reported as one
ONE_BUCKET = SMALL | {"max_num_batched_tokens": 8}
TIED = tiny.LLAMA | {"tie_word_embeddings": True, "num_hidden_layers": 1}
QUERY = "model.layers.0.self_attn.q_proj.weight"
NORM = "model.norm.weight"
TABLE = "model.embed_tokens.weight"


def changed(tensors):
    return {name: tiny.random_tensor(f"new {name}", array.shape) for name, array in tensors.items()}


OLD = tiny.llama_tensors(TIED)
NEW = changed(OLD)


def completion(llm):
    """The prompt fills two pages, so a stale one in the prefix cache would show."""
    return llm.generate("abc" * 12, seeded(logprobs=1), use_tqdm=False)[0].outputs[0]


def fresh(folder, tensors, config=TIED, **settings):
    with LLM(tiny.write_model(folder, config, tensors), **ONE_BUCKET, **settings) as llm:
        return completion(llm)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("tied"), TIED)


@pytest.fixture(scope="module")
def engine(folder):
    with LLM(folder, enable_sleep_mode=True, **ONE_BUCKET) as llm:
        yield llm, completion(llm)


@pytest.fixture
def llm(engine):
    yield engine[0]
    engine[0].wake_up()
    engine[0].update_weights(OLD)


@pytest.fixture
def old(engine):
    return engine[1]


@pytest.fixture(scope="module")
def new(tmp_path_factory):
    return fresh(tmp_path_factory.mktemp("new"), NEW)


def test_an_update_gives_a_fresh_engines_bits_and_a_second_compiles_nothing(llm, old, new):
    state = llm.weights()
    version = llm.update_weights(NEW | {"lm_head.weight": NEW[TABLE].copy()})
    assert completion(llm) == new != old and completion(llm).weight_version == version
    llm.update_weights(state)
    with no_compilation():
        assert llm.update_weights(NEW) == version + 2 and completion(llm) == new
        assert llm.update_weights(state) == version + 3 and completion(llm) == old


def test_tensors_may_come_one_at_a_time(llm, new):
    for name, array in NEW.items():
        llm.update_weights({name: array})
    assert completion(llm) == new


def test_the_engine_shares_no_memory_with_what_it_gives_or_takes(llm, old):
    def buffers(tree):
        return {array.unsafe_buffer_pointer() for array in jax.tree.leaves(tree)}

    state = llm.weights()
    assert not buffers(state) & buffers(llm._instance.runner.weights)
    llm.update_weights(nnx.to_pure_dict(state))
    assert not buffers(state) & buffers(llm._instance.runner.weights)
    for array in jax.tree.leaves(state):
        array.delete()
    assert completion(llm) == old
    with pytest.raises(ValueError, match=r"'embedding.weights.0' has been deleted"):
        llm.update_weights(state)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ({QUERY: NEW[QUERY].T}, rf"{QUERY}' has shape \(72, 120\), but the model's is \(120, 72\)"),
        ({QUERY.replace("q_proj", "qq_proj"): NEW[QUERY]}, f"no weight .*qq_proj.*; is it '{QUERY}'"),
        ({QUERY: NEW[QUERY].astype(int)}, "must be floating-point"),
        ({QUERY: None}, "must be a JAX or NumPy array"),
        ({"lm_head.weight": OLD[TABLE]}, f"'lm_head.weight' and '{TABLE}' are the same weight"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(llm, old, mistake, message):
    version = completion(llm).weight_version
    with pytest.raises(ValueError, match=message):
        llm.update_weights(NEW | mistake)
    assert completion(llm) == old and completion(llm).weight_version == version


def test_an_update_waits_for_running_requests_and_later_ones_wait_for_it(llm, old, new, monkeypatch):
    engine = llm._instance.engine
    queued = threading.Event()
    resumed = threading.Event()
    call = engine.call_when_idle
    monkeypatch.setattr(engine, "call_when_idle", lambda work: (call(work), queued.set())[0])
    before_steps(monkeypatch, llm, lambda _: resumed.wait(PATIENCE))
    params = seeded(logprobs=1)
    with ThreadPoolExecutor() as pool:
        earlier = llm.stream("abc" * 12, params)
        update = pool.submit(llm.update_weights, NEW)
        assert queued.wait(PATIENCE)
        later = llm.stream("abc" * 12, params)
        resumed.set()
    for stream, whole, version in [(earlier, old, update.result() - 1), (later, new, update.result())]:
        assert [(d.logprobs[0], d.weight_version) for d in stream] == [(each, version) for each in whole.logprobs]


def test_an_update_that_fails_part_way_stops_requests_until_one_succeeds(llm, new, monkeypatch):
    store = llm._instance.runner.store
    steps = iter([store._place])
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(store, "_place", lambda module: next(steps, lambda _: 1 / 0)(module))
        llm.update_weights(NEW)
    with pytest.raises(RuntimeError, match="call update_weights"):
        completion(llm)
    llm.update_weights(NEW)
    assert completion(llm) == new


def test_sleeping_frees_the_pool_and_waking_compiles_nothing(llm, old):
    pools = jax.tree.leaves(llm._instance.runner.pools)
    assert completion(llm) == old
    with no_compilation():
        llm.sleep()
        llm.sleep()
        llm.wake_up(tags=["weights"])
        assert all(pool.is_deleted() for pool in pools) and llm.is_sleeping() and "asleep" in repr(llm)
        with pytest.raises(RuntimeError, match="call wake_up"):
            completion(llm)
        llm.wake_up()
        assert llm.generate("abc" * 12, seeded(), use_tqdm=False)[0].num_cached_tokens == 0
        assert completion(llm) == old


def test_after_level_two_nothing_runs_until_all_the_weights_are_back(llm, new):
    alive = len(jax.live_arrays())
    size = len(llm._instance.runner.weights)
    llm.sleep(2)
    assert len(jax.live_arrays()) <= alive - size
    llm.wake_up()
    with pytest.raises(ValueError, match="were freed"):
        llm.weights()
    with pytest.raises(ValueError, match=f"{QUERY}' must come with the rest of its module"):
        llm.update_weights({QUERY: NEW[QUERY]})
    llm.update_weights({name: array for name, array in NEW.items() if name != NORM})
    with pytest.raises(RuntimeError, match="such as final_norm, were freed"):
        completion(llm)
    llm.update_weights({NORM: NEW[NORM]})
    assert completion(llm) == new


def test_a_draft_model_sleeps_too_and_keeps_its_own_weights(folder, new, eager_drafts):
    with LLM(folder, speculative_config={"model": str(folder)}, **ONE_BUCKET) as llm:
        llm.sleep(2)
        assert llm._instance.runners[1].pools.tokens.is_deleted()
        llm.update_weights(NEW)
        llm.wake_up()
        assert (answer := completion(llm)) == new and answer.num_draft_tokens


def test_a_quantised_engine_quantises_an_update_as_it_would_a_checkpoint(folder, tmp_path):
    with LLM(folder, quantization="int4", **ONE_BUCKET) as llm:
        before = completion(llm)
        state = llm.weights()
        llm.update_weights(NEW)
        assert completion(llm) == fresh(tmp_path, NEW, quantization="int4") != before
        with no_compilation():
            llm.update_weights(NEW)
        llm.update_weights(state)
        assert completion(llm) == before
        llm.update_weights({QUERY: NEW[QUERY], "model.layers.0.input_layernorm.weight": NEW[NORM]})
        query = llm.weights()["layers"][0]["attention"]["query_key_value"]["weights"][0].get_value()
        assert completion(llm) != before and np.abs(jax.jit(dequantize)(query) - NEW[QUERY]).mean() < 0.02
        table = state["embedding"]["weights"][0].get_value()
        with pytest.raises(ValueError, match="not quantised as this engine keeps it"):
            llm.update_weights({TABLE: replace(table, group=64)})
        with pytest.raises(ValueError, match="must come together"):
            llm.update_weights({QUERY: query})


def test_a_gptq_engine_takes_its_own_weights_back_and_refuses_plain_ones(folder):
    with LLM(Path(cases.__file__).parent / "quantized/gptq_4bit_act_order", tokenizer=folder, **ONE_BUCKET) as llm:
        packed = jax.device_get(llm._instance.runner.weights)
        state = llm.weights()
        query = state["layers"][0]["attention"]["query_key_value"]["weights"][0].get_value()
        with pytest.raises(ValueError, match=f"{QUERY}' is kept in gptq"):
            llm.update_weights({QUERY: np.ones(query.shape)})
        llm.sleep(2)
        llm.update_weights(state)
        jax.tree.map(np.testing.assert_array_equal, jax.device_get(llm._instance.runner.weights), packed)


def test_weights_go_back_and_forth_on_a_trainers_mesh(tmp_path):
    """Its axes are explicit and are not the engine's, and each of its devices holds whole experts."""
    mesh = Mesh(np.array(jax.devices()[:1:-1]).reshape(1, 2), ("data", "model"), axis_types=(AxisType.Explicit,) * 2)
    unfilled = Decoder(read_architecture(cases.DIVISIBLE_MIXTURE), jnp.float32)
    random = np.random.default_rng(0)
    tokens = np.array([cases.TOKENS[:8]] * 2)
    state = jax.tree.map(lambda shape: random.normal(0, 0.2, shape.shape).astype(np.float32), nnx.state(unfilled))
    folder = tiny.write_model(tmp_path, cases.DIVISIBLE_MIXTURE, {})
    settings = ONE_BUCKET | {"dtype": "float32", "enable_expert_parallel": True}
    with jax.set_mesh(mesh), LLM(folder, mesh=mesh, weights=state, **settings) as llm:
        assert llm._instance.runner.pools.tokens.devices() == set(jax.devices()[2:])
        weights = llm.weights()
        jax.tree.map(np.testing.assert_array_equal, jax.device_get(weights), state)
        llm.update_weights(weights := jax.jit(lambda tree: jax.tree.map(jnp.negative, tree))(weights))
        llm.update_weights({"model.layers.0.mlp.experts.5.up_proj.weight": jnp.ones((40, 72), out_sharding=P("model"))})
        weights = llm.weights()
        up = np.asarray(weights["layers"][0]["mlp"]["experts"]["up"]["weights"][1].get_value())
        expected = -state["layers"][0]["mlp"]["experts"]["up"]["weights"][1].get_value()
        expected[5] = 1
        np.testing.assert_array_equal(up, expected)
        logits = np.asarray(llm.forward(weights, jax.device_put(tokens, P("model"))).logits)
        (result,) = llm.generate({"prompt_token_ids": tokens[0]}, seeded(max_tokens=1, prompt_logprobs=0))
    prompt_logprobs = [
        logprobs[token].logprob for token, logprobs in zip(tokens[0, 1:], result.prompt_logprobs[1:], strict=True)
    ]
    np.testing.assert_allclose(prompt_logprobs, jax.nn.log_softmax(logits[1])[np.arange(7), tokens[0, 1:]], atol=1e-4)
