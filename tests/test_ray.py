"""The Ray Data stage on batches as Ray would hand them over. tests/ray/ runs it on a real Ray."""

import json

import numpy as np
import pandas as pd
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
    row_options = [
        {},
        {"temperature": 1, "seed": 3, "stop": ["zz"]},
        {"logit_bias": {70: 100}},
        {"structured_outputs": StructuredOutputsParams(choice=["yes", "no"])},
    ]
    params = [SamplingParams(**{"temperature": 0, "max_tokens": 5, **options}) for options in row_options]
    results = tiny_llm.generate(["One", {"prompt_token_ids": [5, 6]}, "Three", "Four"], params, use_tqdm=False)
    answers = [result.outputs[0] for result in results]
    columns = stage(batch)
    assert columns["generated_text"] == [answer.text for answer in answers]
    assert columns["generated_tokens"] == [answer.token_ids for answer in answers]
    assert columns["num_generated_tokens"] == [len(answer.token_ids) for answer in answers]
    assert (columns["__inference_error__"], list(columns["id"])) == ([""] * 4, [0, 1, 2, 3])


def test_a_row_may_truncate_its_prompt(stage):
    columns = stage({"prompt": ["x" * 600 + "abc", "abc"], "sampling_params": [{"truncate_prompt_tokens": 3.0}, None]})
    assert columns["__inference_error__"] == ["", ""]
    assert columns["generated_tokens"][0] == columns["generated_tokens"][1]


@pytest.mark.parametrize("gap", [None, np.nan, np.float32("nan"), pd.NA, pd.NaT])
def test_a_missing_value_is_unset_wherever_it_is(stage, gap):
    unset = {"max_tokens": gap, "temperature": gap, "stop": gap, "unknown": gap, "logit_bias": {"70": gap}}
    batch = {
        "prompt": ["Hi", gap, "Hi", "Hi"],
        "tokenized_prompt": [gap, [5, 6], gap, gap],
        "sampling_params": [gap, unset, {"structured_outputs": gap}, {"structured_outputs": {"regex": gap}}],
    }
    expected = stage({"prompt": ["Hi", None, "Hi", "Hi"], "tokenized_prompt": [None, [5, 6], None, None]})
    for columns in map(stage, (batch, pd.DataFrame(batch))):
        assert (columns["generated_tokens"], columns["__inference_error__"]) == (expected["generated_tokens"], [""] * 4)


@pytest.mark.parametrize("biases", [{"70.0": 3.0}, {np.float32(70): 3.0}, [(70.0, 3.0), (71, None)]])
def test_a_whole_float_is_an_integer_wherever_it_is(stage, tiny_llm, biases):
    floats = {"n": 1.0, "max_tokens": np.float32(7), "seed": 3.0, "top_k": np.float64(9), "temperature": 1.0}
    floats |= {"stop_token_ids": np.array([8.0]), "allowed_token_ids": [np.float32(60), 70.0, 80], "logit_bias": biases}
    columns = stage({"tokenized_prompt": np.array([[5.0, 6.0]]), "sampling_params": [floats]})
    integers = {"max_tokens": 7, "seed": 3, "top_k": 9, "allowed_token_ids": [60, 70, 80], "logit_bias": {70: 3}}
    (result,) = tiny_llm.generate({"prompt_token_ids": [5, 6]}, SamplingParams(**integers), use_tqdm=False)
    assert columns["generated_tokens"] == [result.outputs[0].token_ids]


@pytest.mark.parametrize(
    ("row", "field", "named"),
    [
        ({"prompt": None}, "prompt", "prompt"),
        ({"prompt": "x" * 600}, "prompt", "maximum context length"),
        ({"prompt": None, "tokenized_prompt": [5.5]}, "tokenized_prompt", "tokenized_prompt"),
        ({"sampling_params": "hot"}, "sampling_params", "must be a dict"),
        ({"sampling_params": {"best_of": 2}}, "best_of", "best_of"),
        ({"sampling_params": {"n": 2}}, "n", "n must be 1"),
        ({"sampling_params": {"max_tokens": 2.5}}, "max_tokens", "integer"),
        ({"sampling_params": {"seed": float(2**62 + 1)}}, "seed", "integer"),
        ({"sampling_params": {"logit_bias": {"word": 1}}}, "logit_bias", "token ids"),
        ({"sampling_params": {"structured_outputs": {"json": {}}}}, "structured_outputs.json", "JSON string"),
    ],
)
def test_a_bad_row_fails_alone_and_names_its_field(stage, row, field, named):
    good = {"prompt": "Hi", "tokenized_prompt": None, "sampling_params": None}
    columns = stage({name: [row.get(name, cell), cell] for name, cell in good.items()})
    assert named in columns["__inference_error__"][0] and columns["__inference_error_param__"] == [field, ""]
    assert (columns["__inference_error__"][1], columns["num_generated_tokens"]) == ("", [0, 5])


def test_a_bug_is_logged_and_is_not_blamed_on_the_row(stage, monkeypatch, caplog):
    monkeypatch.setattr("jax_engine.serve.batch.tables.sampling.SamplingColumns.read", lambda *_: int("secret"))
    (error,) = stage({"prompt": ["Hi"]})["__inference_error__"]
    assert error.startswith("internal error") and "secret" not in error and "secret" in caplog.text


def test_what_would_be_wrong_for_every_row_raises(stage):
    with pytest.raises(ValueError, match="'text'"):
        stage({"text": ["Hi"]})
    with pytest.raises(ValueError, match="seed"):
        Generate("tiny", seed=1)


def test_a_template_a_system_prompt_and_a_schema_serve_every_row(stage, tiny_llm):
    properties = {"mood": {"enum": ["glad", "sad"]}, "mixed": {"enum": [1, [2]]}}
    schema = {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}
    options = {"prompt_template": "{name} has {count}", "system_prompt": "Rate.", "json_schema": schema}
    params = {"temperature": 0, "max_tokens": 100}
    stage = Generate("tiny", SamplingParams(**params), **options)
    columns = stage({"name": np.array(["Ann", None, "Bo"], object), "count": np.array([3, np.nan, 2.5])})
    chats = [
        [{"role": "system", "content": "Rate."}, {"role": "user", "content": text}]
        for text in ("Ann has 3", "Bo has 2.5")
    ]
    structured = SamplingParams(**params, structured_outputs=StructuredOutputsParams(json=schema))
    first, last = (result.outputs[0] for result in tiny_llm.chat(chats, structured, use_tqdm=False))
    assert columns["generated_tokens"] == [first.token_ids, [], last.token_ids]
    first, last = json.loads(first.text), json.loads(last.text)
    assert columns["mood"].to_pylist() == [first["mood"], None, last["mood"]]
    assert columns["mixed"].to_pylist() == [json.dumps(first["mixed"]), None, json.dumps(last["mixed"])]
    assert columns["__inference_error_param__"] == ["", "name", ""]
    with pytest.raises(ValueError, match="output_prefix"):
        stage({"name": ["Ann"], "count": [1], "mood": ["mine"]})
