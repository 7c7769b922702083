"""The validator refuses a bad value by name, before the engine sees it."""

import math
from dataclasses import replace

import numpy as np
import pytest

from jax_engine.core.plan import pack_bits
from jax_engine.core.request.sampling import SamplingParams
from jax_engine.core.request.structure import StructuredOutputsParams
from tests.core.fake import EOS, TOP, VOCAB, Rig, numbers, solo

NOT_NUMBERS = [math.nan, math.inf, -math.inf, np.float32("inf"), 10**400, "1", None, True, [1]]
BAD = {
    "n": [0, 10**6, 1.0, True, None],
    "temperature": [-0.1, 2.1, *NOT_NUMBERS],
    "top_p": [-0.1, 1.1, *NOT_NUMBERS],
    "top_k": [0.01, -2, 2**63, None],
    "min_p": [-0.1, 1.1, *NOT_NUMBERS],
    "presence_penalty": [2.1, *NOT_NUMBERS],
    "frequency_penalty": [-2.1, *NOT_NUMBERS],
    "repetition_penalty": [0, *NOT_NUMBERS],
    "seed": [2**63, 2**64, -(2**63) - 1, 10**5000, 1.5],
    "max_tokens": [0, -1, 2.0],
    "min_tokens": [-1, 7],
    "logprobs": [-1, TOP + 1, 10**6],
    "prompt_logprobs": [-1, TOP + 1],
    "logit_bias": [{VOCAB: 1}, {-1: 1}, {"1": 1}, {1: 101}, {1: math.nan}, [1]],
    "stop": ["", [""], [1], 5, "x" * 2000, ["x"] * 300, b"x"],
    "stop_token_ids": [[VOCAB], [-1], 3, "3"],
    "allowed_token_ids": [[], [VOCAB], [-1], [1.0], range(10**12)],
    "bad_words": ["word", [""], [1], ["x" * 200], ["x"] * 5000],
    "structured_outputs": [{"regex": "a"}, StructuredOutputsParams(), StructuredOutputsParams(regex="a", json="{}")],
    "ignore_eos": [1, None],
    "include_stop_str_in_output": ["no"],
    "detokenize": [None],
    "truncate_prompt_tokens": [0, -2, 2**40, 1.5, "5"],
    "skip_special_tokens": [0],
    "priority": [2**63, 0.5],
    "cache_salt": ["", 5, "x" * 2000],
}


@pytest.mark.parametrize("field", BAD)
def test_a_bad_value_is_refused_by_name_and_its_neighbour_is_unharmed(field):
    rig = Rig()
    rig.add([1, 2])
    rig.step()
    for value in BAD[field]:
        with pytest.raises(ValueError, match=rf"\b{field}\b") as refusal:
            rig.add([1], **{field: value})
        assert len(str(refusal.value)) < 200
    rig.finish()


def test_every_sampling_field_has_bad_values_above():
    assert set(SamplingParams.__slots__) <= set(BAD)


@pytest.mark.parametrize(
    "prompt", [[], [VOCAB], [-1], [2**64], [1.0], [True], [[1]], "abc", None, 3, np.array(3), np.ones(2)], ids=repr
)
def test_a_bad_prompt_is_refused(prompt):
    with pytest.raises(ValueError, match="prompt_token_ids"):
        Rig().request(prompt)


@pytest.mark.parametrize("prompt", [numbers(0, 200), numbers(0, 252), range(10**12)], ids=len)
def test_a_prompt_that_could_not_finish_alone_is_refused_in_words_that_litellm_knows(prompt):
    with pytest.raises(ValueError, match="This model's maximum context length is 200 tokens"):
        Rig(pages=50).request(prompt)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"allowed_token_ids": [EOS, 1], "stop_token_ids": [1], "min_tokens": 1, "ignore_eos": False}, "min_tokens"),
        ({"stop": "x", "detokenize": False}, "detokenize"),
        ({"structured_outputs": StructuredOutputsParams(regex="a"), "ignore_eos": True}, "ignore_eos"),
    ],
)
def test_options_that_contradict_each_other_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        Rig().request([1], **options)


def test_an_id_that_has_no_token_cannot_be_the_only_one_allowed():
    rig = Rig()
    rig.validator = replace(rig.validator, limits=replace(rig.limits, token_bits=pack_bits(range(30), VOCAB)))
    with pytest.raises(ValueError, match="allowed_token_ids"):
        rig.request([1], allowed_token_ids=[35])
    assert rig.request([1], allowed_token_ids=[2, 35])[0].sampling.allowed.tolist() == [0b100, 0]


@pytest.mark.parametrize("top_k", [-1, 0, VOCAB, 2**62])
def test_a_top_k_that_keeps_everything_is_off_rather_than_greedy(top_k):
    sampling = Rig().request([1], top_k=top_k)[0].sampling
    assert (sampling.top_k, sampling.temperature) == (0, 1)


def test_a_tiny_temperature_is_greedy_and_seed_minus_one_is_no_seed():
    sampling = Rig().validator.request([1], SamplingParams(temperature=1e-6, seed=-1), spare_seed=77).sampling
    assert (sampling.temperature, sampling.seed) == (0, 77)


def test_numpy_values_are_taken_as_the_python_ones():
    rig = Rig()
    options = {"temperature": np.float32(0.5), "repetition_penalty": np.float16(2), "max_tokens": np.int64(3)}
    id = rig.add(np.array([1, 2]), stop_token_ids=np.array([0]), ignore_eos=np.True_, **options)
    rig.submitted[id] = [1, 2], SamplingParams(temperature=0.5, repetition_penalty=2, max_tokens=3, stop_token_ids=[0])
    rig.finish()


def test_changing_the_arguments_after_submission_changes_nothing():
    rig = Rig()
    prompt = [1, 2]
    allowed = [3, 4, 5]
    biases = {3: 1}
    id = rig.add(prompt, allowed_token_ids=allowed, logit_bias=biases)
    params = rig.submitted[id][1]
    expected, _ = solo(prompt, params, 0, 99)
    prompt[0] = allowed[0] = biases[3] = 9
    params.temperature = 0
    rig.step(6)
    assert rig.answers(id)[0].token_ids == expected
