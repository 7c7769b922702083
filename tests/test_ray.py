"""The Ray Data stage on batches as Ray would hand them over. tests/ray/ runs it on a real Ray."""

import numpy as np
import pytest

from jax_engine import SamplingParams, StructuredOutputsParams
from jax_engine.ray import Generate


@pytest.fixture
def stage(tiny_llm, monkeypatch):
    monkeypatch.setattr("jax_engine.ray.LLM", lambda _: tiny_llm)
    return Generate("tiny", SamplingParams(temperature=0, max_tokens=5))


def test_rows_of_numpy_values_get_the_python_apis_answers(stage, tiny_llm):
    sampled = {"temperature": np.float32(1), "seed": np.int64(3), "stop": np.array(["zz"]), "max_tokens": None}
    biased = {"logit_bias": {"70": 100.0, "71": None}}
    chosen = {"structured_outputs": {"choice": np.array(["yes", "no"], object), "regex": None}}
    batch = {
        "id": np.arange(4),
        "prompt": np.array(["One", None, "Three", "Four"], object),
        "tokenized_prompt": np.array([None, np.array([5, 6]), None, None], object),
        "sampling_params": np.array([None, sampled, biased, chosen]),
    }
    each = [
        {},
        {"temperature": 1, "seed": 3, "stop": ["zz"]},
        {"logit_bias": {70: 100}},
        {"structured_outputs": StructuredOutputsParams(choice=["yes", "no"])},
    ]
    params = [SamplingParams(**{"temperature": 0, "max_tokens": 5, **own}) for own in each]
    results = tiny_llm.generate(["One", {"prompt_token_ids": [5, 6]}, "Three", "Four"], params, use_tqdm=False)
    answers, columns = [result.outputs[0] for result in results], stage(batch)
    assert columns["generated_text"] == [answer.text for answer in answers]
    assert columns["generated_tokens"] == [answer.token_ids for answer in answers]
    assert columns["num_generated_tokens"] == [len(answer.token_ids) for answer in answers]
    assert (columns["__inference_error__"], list(columns["id"])) == ([""] * 4, [0, 1, 2, 3])


@pytest.mark.parametrize(
    ("prompt", "params", "named"),
    [
        (None, None, "prompt"),
        ("x" * 600, None, "maximum context length"),
        ("Hi", "hot", "must be a dict"),
        ("Hi", {"best_of": 2}, "best_of"),
        ("Hi", {"n": 2}, "n must be 1"),
        ("Hi", {"structured_outputs": {"json": {"type": "object"}}}, "JSON string"),
    ],
)
def test_a_bad_row_fails_alone(stage, prompt, params, named):
    columns = stage({"prompt": [prompt, "Hi"], "sampling_params": [params, None]})
    assert named in columns["__inference_error__"][0]
    assert (columns["__inference_error__"][1], columns["num_generated_tokens"]) == ("", [0, 5])


def test_what_would_be_wrong_for_every_row_raises(stage):
    with pytest.raises(ValueError, match="'text'"):
        stage({"text": ["Hi"]})
    with pytest.raises(ValueError, match="seed"):
        Generate("tiny", seed=1)
