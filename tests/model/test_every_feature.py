"""Takes each of `cases.THOROUGH` through the engine's features. The oracles are transformers, and an engine that runs
one request at a time with nothing cached.

Every engine has one bucket. Those with the same pools compile the same step, which the compilation cache then serves.
"""

from dataclasses import replace
from functools import partial

import jax
import numpy as np
import pytest

from jax_engine import LLM, SamplingParams
from jax_engine.api.forward import Forward
from jax_engine.kernels.quantized import Quantized, dequantize
from jax_engine.model import dense
from jax_engine.model.families import read_architecture
from tests.answers import all_pages_are_back, answer, complete, prompt_logprobs, totals
from tests.oracle import cases
from tests.oracle.rounding import rounded_product

SETTINGS = {"dtype": "float32", "kernel_backend": "cpu", "max_model_len": 128, "max_num_seqs": 4}
SETTINGS |= {"max_num_batched_tokens": 23, "kv_cache_tokens": 512}
TOKENS = np.array(cases.TOKENS)
PROMPTS = [np.random.default_rng(length).integers(0, 256, length).tolist() for length in (3, 85, 48, 33)]
BASE = SamplingParams(seed=7, max_tokens=40, ignore_eos=True, logprobs=2)
PARAMS = [
    replace(BASE, allowed_token_ids=[1, 2, 3], max_tokens=100),  # It repeats itself, so some n-grams are accepted.
    replace(BASE, temperature=0),
    replace(BASE, n=2, repetition_penalty=1.3),
    replace(BASE, prompt_logprobs=1),
]


@pytest.fixture(scope="module", params=cases.THOROUGH)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def folder(name, tmp_path_factory):
    return cases.write_tiny(tmp_path_factory.mktemp(name), name)


@pytest.fixture(scope="module")
def llm(folder):
    with LLM(folder, **SETTINGS) as llm:
        yield llm


@pytest.fixture(scope="module")
def solo(llm):
    """Each request's answer when it runs alone, with nothing cached."""
    answers = []
    for prompt, params in zip(PROMPTS, PARAMS, strict=True):
        llm.reset_prefix_cache()
        answers += map(answer, complete(llm, [prompt], params))
    llm.reset_prefix_cache()
    return answers


def assert_same_weights(llm, expected):
    jax.tree.map(np.testing.assert_array_equal, jax.device_get(llm.weights()), jax.device_get(expected))


def next_token_logprobs(logits, tokens):
    return jax.nn.log_softmax(logits)[np.arange(len(tokens) - 1), tokens[1:]]


def test_neighbours_chunks_and_cache_hits_change_no_bit(llm, solo):
    """Together the requests share each step's tokens, so their prompts are cut elsewhere than when alone."""
    assert list(map(answer, complete(llm, PROMPTS, PARAMS))) == solo
    llm.reset_prefix_cache()
    complete(llm, PROMPTS[1:2], replace(BASE, max_tokens=1))
    again = complete(llm, PROMPTS[::-1], PARAMS[::-1])[::-1]
    assert list(map(answer, again)) == solo
    assert again[1].num_cached_tokens == 80
    assert all_pages_are_back(llm)


@pytest.mark.usefixtures("eager_drafts")
def test_preemption_and_drafts_change_no_bit(folder, solo):
    drafts = {"method": "ngram", "prompt_lookup_min": 1, "num_speculative_tokens": 3}
    with LLM(folder, **SETTINGS | {"kv_cache_tokens": 176}, speculative_config=drafts) as llm:
        results = complete(llm, PROMPTS, PARAMS)
        assert list(map(answer, results)) == solo
        accepted, drafted = totals(results)
        assert 0 < accepted < drafted
        assert llm._instance.engine.loop.scheduler.preemptions > 0
        assert all_pages_are_back(llm)


@pytest.mark.parametrize(("backend", "devices", "expert_parallel"), [("cpu", 4, False), ("xla", 2, True)])
@pytest.mark.usefixtures("quick_compilation")
def test_several_devices_give_transformers_logprobs_and_the_same_weights(
    name, folder, llm, backend, devices, expert_parallel
):
    settings = {"kernel_backend": backend, "tensor_parallel_size": devices, "enable_expert_parallel": expert_parallel}
    with LLM(folder, **SETTINGS | settings) as divided:
        np.testing.assert_allclose(prompt_logprobs(divided, cases.TOKENS), cases.golden(name)["logprobs"], atol=3e-4)
        if backend == "cpu":
            assert_same_weights(divided, llm.weights())


@pytest.mark.usefixtures("quick_compilation")
def test_forward_skips_padding_anywhere_and_its_gradient_matches_a_finite_difference(name):
    forward = Forward(read_architecture(cases.TINY[name]))
    places = np.delete(np.arange(len(TOKENS) + 5), [0, 1, 9, 30, -1])
    mask = np.isin(np.arange(len(TOKENS) + 5), places)
    padded = np.full(len(mask), 77)
    padded[places] = TOKENS

    @jax.jit
    def loss(tensors):
        def mean_and_all(tensors):
            logprobs = next_token_logprobs(forward(tensors, padded[None], mask=mask[None]).logits[0, places], TOKENS)
            return logprobs.mean(), logprobs

        return jax.value_and_grad(mean_and_all, has_aux=True)(tensors)

    tensors = cases.tensors(name)
    (_, logprobs), gradient = jax.device_get(loss(tensors))
    np.testing.assert_allclose(logprobs, cases.golden(name)["logprobs"], atol=3e-4)
    # The vectors have a check of their own, since the matrices' gradients would drown theirs.
    for is_vector in (True, False):
        direction = {key: part * ((part.ndim == 1) == is_vector) for key, part in gradient.items()}
        slope = sum((part**2).sum() for part in direction.values())
        step = 3e-4 / slope
        higher, lower = (
            loss({key: tensors[key] + sign * step * direction[key] for key in tensors})[0][0] for sign in (1, -1)
        )
        assert (higher - lower) / (2 * step) == pytest.approx(slope, rel=0.02)


def test_an_update_under_the_familys_names_replaces_dummy_weights(name, folder, solo):
    with LLM(folder, load_format="dummy", **SETTINGS) as llm:
        assert np.isfinite(prompt_logprobs(llm, PROMPTS[1])).all()
        llm.update_weights(cases.tensors(name))
        assert answer(complete(llm, PROMPTS[1:2], PARAMS[1])[0]) == solo[1]


def logprobs_with_rounded_inputs(forward, weights, monkeypatch):
    """The dense forward's logprobs, with a row for each of a few ways to round the inputs that are next to a tie.

    Those are within float32's error of it, about a millionth of the 127 steps, so a kernel may round them either way.
    """

    def logprobs(nudge):
        monkeypatch.setattr(dense, "_product", partial(rounded_product, nudge=nudge))
        return next_token_logprobs(forward(weights, TOKENS).logits, TOKENS)

    compiled = jax.jit(logprobs)
    return np.array([compiled(nudge) for nudge in np.linspace(-2e-4, 2e-4, 17)])


def assert_within_a_step_of_8_bits(original, stored):
    if isinstance(stored, Quantized):
        values = (jax.vmap(dequantize) if original.ndim == 3 else dequantize)(stored)
        assert (np.abs(values - original) <= np.abs(original).max(-1, keepdims=True) / 127).all()
    else:
        np.testing.assert_array_equal(stored, original)


@pytest.mark.usefixtures("quick_compilation")
def test_a_model_that_is_quantised_on_load_runs_its_weights_and_saves_them(name, folder, llm, tmp_path, monkeypatch):
    """Rounding the inputs can change a token's experts, and so its logprob by whole nats. So the oracle rounds too."""
    with LLM(folder, quantization="int8", **SETTINGS) as quantized:
        logprobs = prompt_logprobs(quantized, cases.TOKENS)
        weights = jax.device_get(quantized.weights())
        quantized.save(tmp_path)
    assert any(isinstance(leaf, Quantized) for leaf in jax.tree.leaves(weights, lambda x: isinstance(x, Quantized)))
    jax.tree.map(assert_within_a_step_of_8_bits, jax.device_get(llm.weights()), weights)
    possible = logprobs_with_rounded_inputs(llm.forward, weights, monkeypatch)
    # A token may be as far outside the oracle's range as that range is wide, since the oracle tries only a few ways.
    slack = np.ptp(possible, axis=0) + 3e-4
    np.testing.assert_array_less(possible.min(0) - slack, logprobs)
    np.testing.assert_array_less(logprobs, possible.max(0) + slack)
    with LLM(tmp_path, **SETTINGS) as saved:
        np.testing.assert_array_equal(prompt_logprobs(saved, cases.TOKENS), logprobs)
