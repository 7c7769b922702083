"""Structured output and bad words through the whole engine, judged by parsers that know nothing of llguidance."""

import ast
import json
import re
from dataclasses import replace
from datetime import datetime, time

import pytest
from jsonschema import FormatChecker, validate

from jax_engine import LLM, SamplingParams
from jax_engine import StructuredOutputsParams as Structured
from jax_engine.core.step_costs import StepCosts
from tests import tiny
from tests.answers import all_pages_are_back, answer, complete, totals
from tests.oracle.cases import REAL
from tests.text.grammar.schemas import SCHEMAS, record, text

SUMS = """
?start: sum
sum: product (("+" | "-") product)*
product: atom ("*" atom)*
atom: /[1-9][0-9]?/ | "(" sum ")"
"""
BRACKETS = r"""
root ::= item+  # GBNF
item ::= "[" root "]" | "\u00e9ab" | [\u0030-\u0032]
"""


def asking(llm, n=2, **structure):
    """A model with random weights is nudged to close what it opens."""
    closers = llm.get_tokenizer().encode('"]}),', add_special_tokens=False)
    bias = dict(zip([tiny.EOS, *closers], [4, 5, 4, 5, 4, 3], strict=True))
    return SamplingParams(n=n, seed=1, max_tokens=300, logit_bias=bias, structured_outputs=Structured(**structure))


def texts(result):
    assert [output.text for output in result.outputs if output.finish_reason != "stop"] == []
    return [output.text for output in result.outputs]


def test_sampled_json_is_valid_for_its_schema(tiny_llm):
    params = [asking(tiny_llm, json=schema) for schema in SCHEMAS.values()]
    results = complete(tiny_llm, [[index] for index in range(len(params))], params)
    formats = FormatChecker()  # Its own checks of these two need another package.
    formats.checks("date-time")(lambda text: datetime.fromisoformat(text).tzinfo)
    formats.checks("time")(lambda text: time.fromisoformat(text).tzinfo)
    assert len(results) >= 30
    for schema, result in zip(SCHEMAS.values(), results, strict=True):
        for each in texts(result):
            validate(json.loads(each), schema, format_checker=formats)
    assert all_pages_are_back(tiny_llm)


def is_bracketed(text):
    text = re.sub("éab|[0-2]", "x", text)
    while (simpler := re.sub(r"\[x+]", "x", text)) != text:
        text = simpler
    return set(text) == {"x"}


@pytest.mark.parametrize(
    ("structure", "is_valid"),
    [
        ({"regex": r"[a-z]{2,5}@(é|\d+)\.(com|)"}, re.compile(r"[a-z]{2,5}@(é|\d+)\.(com|)").fullmatch),
        ({"choice": ["yes", "y.*", "</s>", "いいえ", '"']}, ["yes", "y.*", "</s>", "いいえ", '"'].__contains__),
        ({"grammar": SUMS}, lambda text: re.fullmatch(r"[-+*()\d]+", text) and ast.parse(text, mode="eval")),
        ({"grammar": BRACKETS}, is_bracketed),
        ({"json_object": True}, lambda text: isinstance(json.loads(text), dict)),
        ({"json": json.dumps(SCHEMAS["tags"])}, lambda text: {*json.loads(text)} <= {"red", "green", "blue"}),
    ],
    ids=["regex", "choice", "lark", "gbnf", "json_object", "json as text"],
)
def test_each_kind_of_structure_gives_varied_valid_text(tiny_llm, structure, is_valid):
    answers = texts(complete(tiny_llm, [[1]], asking(tiny_llm, n=16, **structure))[0])
    assert all(map(is_valid, answers)) and len(set(answers)) > 2


def test_no_bad_word_is_written_and_only_the_answer_counts(tiny_llm):
    ids = tiny_llm.get_tokenizer().encode("abc")
    params = SamplingParams(n=8, seed=0, max_tokens=40, temperature=2, allowed_token_ids=ids)
    free, banned = tiny_llm.generate(["a"] * 2, [params, replace(params, bad_words=["ab", " cca"])], use_tqdm=False)
    for word in "ab", "cca":
        assert [any(word in each.text for each in result.outputs) for result in (free, banned)] == [True, False]
    only_b = replace(params, n=1, max_tokens=1, allowed_token_ids=ids[1:2], bad_words=["ab"])
    assert tiny_llm.generate("a", only_b, use_tqdm=False)[0].outputs[0].text == "b"


def mixed(llm):
    plain = SamplingParams(seed=3, max_tokens=40, logprobs=2, frequency_penalty=0.5)
    names = ["shared definition", "tool call", "matrix", "unicode keys"]
    params = [replace(asking(llm, n=2, json=SCHEMAS[name]), logprobs=1, max_tokens=90) for name in names]
    params += [
        plain,
        replace(plain, structured_outputs=Structured(regex="(ab|ba|c)+"), min_tokens=30, bad_words=["cc"]),
    ]
    params += [replace(plain, temperature=0, structured_outputs=Structured(grammar=SUMS)), replace(plain, seed=4)]
    # Prompts that end as they begin, with EOS and other tokens that a grammar forbids to copy.
    return [[index, tiny.EOS, *llm.get_tokenizer().encode('{"a": [1]}, ab'), index] for index in range(8)], params


@pytest.fixture(scope="module")
def alone_and_undrafted(tiny_llm):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(StepCosts, "knows", lambda *_: False)
        results = [complete(tiny_llm, [prompt], params)[0] for prompt, params in zip(*mixed(tiny_llm), strict=True)]
    assert totals(results) == (0, 0)
    return list(map(answer, results))


def test_neighbours_and_forced_drafts_change_no_bit(tiny_llm, alone_and_undrafted, eager_drafts):
    results = complete(tiny_llm, *mixed(tiny_llm))
    assert list(map(answer, results)) == alone_and_undrafted
    accepted, drafted = totals(results)
    assert accepted == drafted > 200


@pytest.mark.parametrize(("method", "overlap"), [("ngram", True), ("draft_model", False)])
def test_drafters_change_no_bit(tiny_folder, tmp_path, alone_and_undrafted, eager_drafts, method, overlap):
    tensors = tiny.llama_tensors()
    tensors["lm_head.weight"] *= 1.5  # So the draft model is often right, and often wrong.
    method_settings = (
        {"prompt_lookup_min": 1} if method == "ngram" else {"model": tiny.write_model(tmp_path, tensors=tensors)}
    )
    settings = {"kernel_backend": "cpu", "max_model_len": 512, "max_num_seqs": 16, "async_scheduling": overlap}
    with LLM(tiny_folder, speculative_config={"method": method, **method_settings}, **settings) as llm:
        results = complete(llm, *mixed(llm))
        assert list(map(answer, results)) == alone_and_undrafted
        accepted, drafted = totals(results)
        assert 200 < accepted < drafted and all_pages_are_back(llm)


def test_a_structure_that_fails_midway_fails_alone_and_is_not_logged(tiny_llm, alone_and_undrafted, caplog):
    prompts, params = mixed(tiny_llm)
    heavy = asking(tiny_llm, n=1, regex="secret[xy]((a{999}){999}){999}")
    short = asking(tiny_llm, n=1, regex="secret")
    *healthy, first, second = complete(tiny_llm, [*prompts, [1], [1]], [*params, heavy, replace(short, min_tokens=9)])
    assert list(map(answer, healthy)) == alone_and_undrafted
    assert [result.outputs[0].finish_reason for result in (first, second)] == ["error"] * 2
    assert "too complex" in first.outputs[0].stop_reason and "min_tokens" in second.outputs[0].stop_reason
    assert "too complex" in caplog.text and "secret" not in caplog.text
    assert all_pages_are_back(tiny_llm)


def test_a_bad_structure_is_refused_before_any_prompt_runs(tiny_llm):
    with pytest.raises(ValueError, match=r"prompt 1: structured_outputs\.regex .* unclosed group"):
        complete(tiny_llm, [[1], [2]], [asking(tiny_llm, regex="a"), asking(tiny_llm, regex="(a")])


@pytest.mark.downloads
def test_a_real_model_fills_a_schema_with_the_facts(eager_drafts):
    schema = record(name=text(maxLength=20), age={"type": "integer"}, city={"enum": ["Zürich", "Paris", "東京"]})
    question = "Alice is 31 years old and lives in Paris. Give her name, age and city as JSON."
    params = SamplingParams(temperature=0, max_tokens=40, structured_outputs=Structured(json=schema))
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    with LLM(name, revision=REAL[name], max_model_len=128, max_num_batched_tokens=16) as llm:
        results = llm.chat([{"role": "user", "content": question}], params, use_tqdm=False)
        (written,) = texts(results[0])
        assert json.loads(written) == {"name": "Alice", "age": 31, "city": "Paris"}
        assert results[0].outputs[0].token_ids[:-1] == llm.get_tokenizer().encode(written)
    assert totals(results)[0] >= 6
