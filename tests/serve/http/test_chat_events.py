"""Stops, usage and the Python API all read the events of one parser."""

import copy
import random

import pytest

from jax_engine import InvalidRequestError, SamplingParams, StructuredOutputsParams
from tests import tiny
from tests.serve.http.chatter import SMALL, TOOL_TEMPLATE, TOOLS, TWO_CALLS, USER, Chatter, joined, naming, written
from tests.serve.http.web import saying
from tests.serve.rig import Rig

THINKING_TEMPLATE = "{# <think></think> #}" + TOOL_TEMPLATE


@pytest.fixture(scope="module")
def thinker(server_loop, loaded):
    rig = Rig(server_loop, loaded, chat_template=THINKING_TEMPLATE)
    yield Chatter(rig)
    rig.close()


@pytest.fixture
def python(thinker, tiny_llm):
    """Answers with `chat` and with `stream`, which must agree, on a model that writes `says`."""
    llm = copy.copy(tiny_llm)
    llm._live = thinker.rig.instance

    def answer(says, messages=(USER,), options=None, **params):
        thinker.rig.after_step = saying([*llm.get_tokenizer().encode(says), tiny.EOS])
        arguments = list(messages), SamplingParams(**{"max_tokens": None} | params)
        options = {"chat_template": THINKING_TEMPLATE, "tools": TOOLS, **(options or {})}
        (whole,) = llm.chat(*arguments, use_tqdm=False, **options)[0].outputs
        deltas = list(llm.stream(*arguments, **options))
        for part in ("text", "reasoning", "content"):
            assert "".join(getattr(delta, part) for delta in deltas) == getattr(whole, part)
        assert [call for delta in deltas for call in delta.tool_calls] == whole.tool_calls
        return whole

    return answer


def test_a_stop_string_ends_the_content_and_not_the_reasoning(thinker, python):
    says = "<think>Note: hm.</think>Yes. Note: more"
    assert thinker.outcome(says, stop="Note:") == ("Note: hm.", "Yes. ", [], "stop")
    output = python(says, stop="Note:")
    assert (output.text, output.stop_reason) == ("<think>Note: hm.</think>Yes. ", "Note:")


def test_a_stop_string_does_not_cut_a_tool_call(thinker):
    assert thinker.outcome(TWO_CALLS, tools=TOOLS, stop='"add"')[2] == [("add", {"n": 1}), ("now", {})]


def test_a_stop_string_of_whitespace_ends_the_answer_at_its_own_token(thinker):
    response = thinker.create("Yes\nNo", tools=TOOLS, stop="\n")
    assert (response.choices[0].message.content, response.usage.completion_tokens) == ("Yes", 4)


def test_a_stop_string_that_holds_a_marker_ends_the_answer_there(thinker, python):
    assert thinker.outcome("<think>Hm.</think>Yes", stop="</think>") == ("Hm.", "", [], "stop")
    assert python("<think>Hm.</think>Yes", stop="</think>").text == "<think>Hm."
    assert thinker.outcome(TWO_CALLS, tools=TOOLS, stop="</tool_call>")[2] == [("add", {"n": 1})]


def test_the_content_is_cut_where_a_search_of_the_whole_content_would_cut_it(python):
    rng = random.Random(0)
    for _ in range(25):
        reasoning, content = ("x" + "".join(rng.choices("ab<", k=12)) for _ in range(2))
        stop = "".join(rng.choices("ab<", k=rng.randint(1, 3)))
        include = rng.random() < 0.5
        before, found, _ = content.partition(stop)
        expected = before + found * include
        output = python(f"<think>{reasoning}</think>{content}", stop=stop, include_stop_str_in_output=include)
        assert (output.reasoning, output.content) == (reasoning, expected)
        assert output.text == f"<think>{reasoning}</think>{expected}"


def test_usage_counts_the_tokens_of_reasoning(thinker):
    """The tiny tokenizer has a token for each character. The opener counts once it is known to be one."""
    fields = {"says": "<think>abc</think>Yes", "n": 2}
    *_, last = thinker.create(**fields, stream=True, stream_options={"include_usage": True})
    for usage in (thinker.create(**fields).usage, last.usage):
        assert usage.completion_tokens_details.reasoning_tokens == 2 * len(">abc</think>")
    assert thinker.create("Yes").usage.completion_tokens_details.reasoning_tokens == 0


def test_python_returns_the_parts_that_the_server_returns_and_keeps_the_whole_text(thinker, python):
    says = f"<think>Hm.</think>Wait.\n{TWO_CALLS}"
    served = thinker.create(says, tools=TOOLS).choices[0].message
    output = python(says)
    assert output.text == says
    assert (output.reasoning, output.content) == joined([served])[:2] == ("Hm.", "Wait.")
    assert [call["function"] for call in output.tool_calls] == [call.function.to_dict() for call in served.tool_calls]


def test_pythons_message_goes_back_into_the_conversation_and_no_id_repeats(python):
    first = python(TWO_CALLS)
    results = [{"role": "tool", "tool_call_id": call["id"], "content": "7"} for call in first.tool_calls]
    second = python(TWO_CALLS, [USER, first.message, *results])
    assert len({call["id"] for call in first.tool_calls + second.tool_calls}) == 4
    assert python(TWO_CALLS) == first


def test_pythons_text_satisfies_a_structure_even_after_reasoning(python):
    structure = StructuredOutputsParams(json=SMALL)
    output = python('<think>Hm.</think>{"n": 2}', structured_outputs=structure)
    assert (output.reasoning, output.text) == ("Hm.", '{"n": 2}')


def test_python_takes_a_tool_choice(python):
    says = f"<tool_call>{written('now')}</tool_call>"
    assert python(says, options={"tool_choice": "none"}).content == says
    assert len(python(TWO_CALLS, options={"parallel_tool_calls": False}).tool_calls) == 1
    for bad in ("any", naming("other")):
        with pytest.raises(InvalidRequestError, match="tool_choice"):
            python(says, options={"tool_choice": bad})
