"""`llm.forward`, against the engine's own logprobs, finite differences and unpadded runs."""

import weakref
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from jax_engine import LLM, SamplingParams
from jax_engine.api.forward import Forward
from jax_engine.model.families import read_architecture
from tests import tiny
from tests.answers import SMALL, complete
from tests.oracle import cases

TOKENS = np.array(cases.TOKENS[:24])


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    """Granite scales its residual updates, which a captured or edited stream must not undo."""
    folder = cases.write_tiny(tmp_path_factory.mktemp("granite"), "granite")
    with LLM(folder, dtype="float32", logprobs_mode="processed_logprobs", **SMALL) as llm:
        yield llm


@pytest.fixture(scope="module")
def weights(llm):
    return llm.weights()


def test_sampled_logprobs_are_those_of_forward_after_the_same_processing(llm, weights):
    forward = jax.jit(llm.forward)
    for temperature, top_k in [(1, 0), (0.7, 5)]:
        params = SamplingParams(seed=2, temperature=temperature, top_k=top_k, logprobs=0, ignore_eos=True)
        (choice,) = complete(llm, [TOKENS[:8]], params)[0].outputs
        logits = np.array(forward(weights, np.array([*TOKENS[:8], *choice.token_ids])).logits)[7:-1, : tiny.TOKENS]
        logits[logits < np.sort(logits)[:, -top_k, None]] = -np.inf
        expected = np.asarray(jax.nn.log_softmax(logits / temperature))[np.arange(16), choice.token_ids]
        sampled = [logprobs[token].logprob for token, logprobs in zip(choice.token_ids, choice.logprobs, strict=True)]
        np.testing.assert_allclose(sampled, expected, atol=1e-4, rtol=0)


def test_the_gradient_matches_finite_differences(llm, weights):
    mask = np.arange(24) >= 3

    @jax.jit
    @jax.value_and_grad
    def loss(weights):
        logits, _ = llm.forward(weights, TOKENS, mask=mask)
        return -jax.nn.log_softmax(logits)[np.arange(3, 23), TOKENS[4:]].mean()

    leaves, structure = jax.tree.flatten(jax.device_get(weights))
    for at, gradient in enumerate(jax.device_get(jax.tree.leaves(loss(weights)[1]))):
        size = np.linalg.norm(gradient)
        step = gradient / size * 0.02
        moved = ([*leaves[:at], leaves[at] + way, *leaves[at + 1 :]] for way in (step, -step))
        after, before = (float(loss(jax.tree.unflatten(structure, each))[0]) for each in moved)
        assert (after - before) / 0.04 == pytest.approx(size, rel=0.01, abs=5e-5)


@pytest.mark.parametrize("name", ["mistral", "gpt2"])
def test_padding_anywhere_changes_no_real_token(name):
    """One model has a window and RoPE, and the other learned positions and transposed, joined tensors."""
    forward = jax.jit(partial(Forward(read_architecture(cases.TINY[name])), cases.tensors(name)))
    mask = np.ones((4, 30), int)
    mask[0, :6] = mask[1, 24:] = mask[2, 10:16] = 0
    padded = np.full((4, 30), -100)
    padded[mask == 1] = [*np.tile(TOKENS, 3), *cases.TOKENS[:30]]
    logits = np.asarray(forward(padded, mask).logits)
    assert np.isfinite(logits).all()
    np.testing.assert_allclose(logits[:3][mask[:3] == 1], np.tile(logits[3, :24], (3, 1)), atol=1e-4)


def test_patching_in_a_captured_layer_gives_the_run_that_it_came_from(llm, weights):
    @jax.jit
    def runs(weights):
        source = llm.forward(weights, TOKENS, capture=True)

        def patch(layer, hidden):
            return source.hidden[0] if layer == 0 else hidden

        return source, llm.forward(weights, TOKENS[::-1], capture=[0, -1], edit=patch)

    source, patched = jax.device_get(runs(weights))
    assert list(source.hidden) == [0, 1] == list(range(llm.forward.num_layers))
    assert source.hidden[1].shape == (24, 72)
    np.testing.assert_allclose(patched.logits, source.logits, atol=1e-5)
    np.testing.assert_array_equal(patched.hidden[0], source.hidden[0])
    last = patched.hidden[-1]
    tensors = cases.tensors("granite")
    normed = last / np.sqrt((last**2).mean(-1, keepdims=True) + 1e-5) * tensors["model.norm.weight"]
    np.testing.assert_allclose(normed @ tensors["lm_head.weight"].T / 2, source.logits, atol=1e-4)


def test_unembedding_a_layer_gives_the_logits_of_a_model_that_ends_there(llm, weights):
    @jax.jit
    def runs(weights):
        whole = llm.forward(weights, TOKENS, capture=True)
        cut_short = llm.forward(weights, TOKENS, edit=lambda layer, hidden: whole.hidden[0])
        return llm.forward.unembed(weights, jnp.stack([whole.hidden[0], whole.hidden[1]])), cut_short, whole

    lens, cut_short, whole = jax.device_get(runs(weights))
    np.testing.assert_allclose(lens, [cut_short.logits, whole.logits], atol=1e-5)
    assert repr(whole) == f"<Activations: logits (24, {tiny.VOCAB}), hidden after layers [0, 1]>"
    with pytest.raises(ValueError, match=r"shape \(24,\), but must be \[..., 72\]"):
        llm.forward.unembed(weights, TOKENS)


def test_unembedding_on_an_explicit_mesh_divides_the_tokens_and_not_the_odd_vocabulary(llm):
    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "model"), (AxisType.Explicit,) * 2)):
        hidden = jax.device_put(np.ones((4, 72), np.float32), P("data", "model"))
        assert jax.eval_shape(llm.forward.unembed, cases.tensors("granite"), hidden).sharding.spec == P("data", None)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"tokens": [1, tiny.VOCAB]}, "from 0 to 300, not 301"),
        ({"tokens": "text"}, "token ids"),
        ({"tokens": [1] * 1025}, "limit is 1024"),
        ({"mask": [1]}, r"mask has shape \(1,\)"),
        ({"capture": [2]}, "from -2 to 1, not 2"),
        ({"edit": lambda layer, hidden: None}, r"edit must return .* layer 0"),
        ({"weights": {"model.norm.weight": np.ones(72)}}, "lacks 'embedding.weights.0' and"),
    ],
)
def test_a_bad_argument_is_named(llm, weights, arguments, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(lambda: llm.forward(**{"weights": weights, "tokens": [1, 2], **arguments}))


def test_a_notebook_shows_the_weights_in_outline_and_they_stay_plain_nnx_state(weights, capsys):
    weights._ipython_display_()
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert f"embedding.weights.0 float32[{tiny.VOCAB}, 72]" in lines and len(lines) < 20
    assert "layers.N.attention_norm.weights.0 float32[72] in 2 layers" in lines
    merged = nnx.merge_state(*nnx.split_state(weights, nnx.PathContains("layers"), ...))
    assert jax.tree.structure(merged) == jax.tree.structure(weights)


def test_a_traced_forward_outlives_its_engine(tiny_folder):
    llm = LLM(tiny_folder, **SMALL)
    forward = jax.jit(llm.forward)
    weights = tiny.llama_tensors()
    alive = weakref.ref(llm)
    del llm
    assert alive() is None
    assert forward.eval_shape(weights, jnp.zeros((2, 3), int)).logits.shape == (2, 3, tiny.VOCAB)
