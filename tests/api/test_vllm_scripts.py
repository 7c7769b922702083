"""What scripts written for vLLM use beyond the basics: pydantic classes, clones and truncation."""

from typing import Literal

import numpy as np
import pytest
from pydantic import BaseModel

from jax_engine import InvalidRequestError, SamplingParams, StructuredOutputsParams
from tests.answers import seeded

LONG = "the river rose " * 100


class Verdict(BaseModel):
    label: Literal["good", "bad"]
    sure: bool


def test_a_pydantic_class_is_a_schema(tiny_llm):
    params = SamplingParams(max_tokens=60, seed=0, structured_outputs=StructuredOutputsParams(json=Verdict))
    (result,) = tiny_llm.chat([{"role": "user", "content": "hi"}], params.clone())
    assert Verdict.model_validate_json(result.outputs[0].text).label in ("good", "bad")
    with pytest.raises(InvalidRequestError, match="not the class int"):
        tiny_llm.generate("hi", SamplingParams(structured_outputs=StructuredOutputsParams(json=int)))


def test_a_clone_is_equal_and_shares_nothing():
    params = SamplingParams(stop=["a"], structured_outputs=StructuredOutputsParams(choice=["b"]))
    clone = params.clone()
    assert clone == params
    clone.stop.append("c")
    clone.structured_outputs.choice.append("c")
    assert (params.stop, params.structured_outputs.choice) == (["a"], ["b"])


@pytest.mark.parametrize(
    ("options", "keywords", "kept"),
    [
        ({"truncate_prompt_tokens": 5}, None, 5),
        ({"truncate_prompt_tokens": -1}, None, 511),
        ({}, {"truncate_prompt_tokens": 5, "truncation_side": "left"}, 5),
        ({}, {"truncation": True, "max_length": 7}, 7),
    ],
)
def test_truncation_keeps_the_end_of_a_text_of_ids_and_of_a_chat(tiny_llm, options, keywords, kept):
    tokenizer = tiny_llm.get_tokenizer()
    ids = tokenizer.encode(LONG)
    params = seeded(max_tokens=1, **options)
    prompts = [LONG, {"prompt_token_ids": np.array(ids)}, "ab"]
    results = tiny_llm.generate(prompts, params, tokenization_kwargs=keywords)
    assert [result.prompt_token_ids for result in results] == [ids[-kept:], ids[-kept:], tokenizer.encode("ab")]
    messages = [{"role": "user", "content": LONG}]
    first, *rest = tokenizer.apply_chat_template(messages, add_generation_prompt=True)
    (result,) = tiny_llm.chat(messages, params, tokenization_kwargs=keywords)
    assert result.prompt_token_ids == [first, *rest[1 - kept :]]  # The template's BOS stays.


@pytest.mark.parametrize(
    "keywords",
    [{"truncate_prompt_tokens": 0}, {"truncation_side": "right"}, {"do_lower_case": True}, {"max_length": 5}],
    ids=str,
)
def test_a_way_of_tokenising_that_we_lack_is_refused_by_name(tiny_llm, keywords):
    with pytest.raises(InvalidRequestError) as refusal:
        tiny_llm.generate("hi", tokenization_kwargs=keywords)
    assert [refusal.value.field] == list(keywords)
