"""Chat completions through OpenAI's own client, against the Python API."""

import copy
import json
from dataclasses import replace
from functools import partial

import jsonschema
import openai
import pytest

from jax_engine import SamplingParams, StructuredOutputsParams
from jax_engine.serve.config import ServerConfig
from jax_engine.text.constraints import TextCompiler
from jax_engine.text.conversation import MAX_MESSAGES, MAX_TOOLS
from jax_engine.text.detokenizer import StreamDetokenizer
from jax_engine.text.tokenizer import Tokenizer
from tests.serve.http.chatter import (
    FORMAT,
    SEEDED,
    SMALL,
    TOOL_TEMPLATE,
    TOOLS,
    TWO_CALLS,
    USER,
    Chatter,
    joined,
    naming,
    tool,
    written,
)
from tests.serve.rig import Rig


@pytest.fixture(scope="module")
def plain(shared_rig):
    """Its template has no place for tools."""
    return Chatter(shared_rig)


@pytest.fixture(scope="module")
def terse(server_loop, loaded):
    """Its template has no syntax for calls. It shows only the tools' names, so that they fit the tiny context."""
    rig = Rig(
        server_loop,
        loaded,
        chat_template="{{ tools | map(attribute='function.name') | join }}{{ messages[-1].content }}",
    )
    yield Chatter(rig)
    rig.close()


@pytest.fixture(scope="module")
def thinker(server_loop, loaded, tmp_path_factory):
    file = tmp_path_factory.mktemp("template") / "tools.jinja"
    file.write_text(TOOL_TEMPLATE)
    rig = Rig(server_loop, loaded, chat_template=str(file), reasoning_parser="qwen3")
    yield Chatter(rig)
    rig.close()


@pytest.fixture
def with_special(make_rig, loaded, tiny_folder, tmp_path):
    """A server on which a marker is a special token."""

    def make(marker, **settings):
        (tmp_path / "tokenizer.json").write_bytes(
            (tiny_folder / "tokenizer.json").read_bytes().replace(b"<|user|>", marker.encode())
        )
        instance = copy.copy(loaded)
        (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": TOOL_TEMPLATE}))
        instance.tokenizer = tokenizer = Tokenizer("tiny", tmp_path)
        compiler = TextCompiler(tokenizer, loaded.limits, loaded.validator.eos_token_ids)
        instance.validator = replace(
            loaded.validator, detokenizer=partial(StreamDetokenizer, tokenizer), compiler=compiler
        )
        return Chatter(make_rig(instance, **settings))

    return make


def test_choices_and_logprobs_are_the_python_apis(plain, tiny_llm):
    (expected,) = tiny_llm.chat([USER], SamplingParams(n=2, logprobs=3, **SEEDED), use_tqdm=False)
    fields = {"n": 2, "logprobs": True, "top_logprobs": 3, "return_token_ids": True, **SEEDED}
    response = plain.create(**fields)
    chunks = list(plain.create(stream=True, **fields))
    assert response.prompt_token_ids == chunks[0].prompt_token_ids == expected.prompt_token_ids
    assert response.usage.completion_tokens == sum(len(output.token_ids) for output in expected.outputs)
    for choice, output in zip(response.choices, expected.outputs, strict=True):
        assert (choice.index, choice.message.content, choice.token_ids) == (output.index, output.text, output.token_ids)
        assert (choice.message.role, choice.finish_reason) == ("assistant", output.finish_reason)
        for entry, token, scores in zip(choice.logprobs.content, output.token_ids, output.logprobs, strict=True):
            assert (entry.token, entry.logprob) == (scores[token].decoded_token, scores[token].logprob)
            best = sorted((score.logprob for score in scores.values()), reverse=True)[:3]
            assert [top.logprob for top in entry.top_logprobs] == best
        pieces = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(piece.delta.content for piece in pieces) == output.text
        assert [entry for piece in pieces for entry in piece.logprobs.content] == choice.logprobs.content
        assert [piece.delta.role for piece in pieces] == ["assistant"] + [None] * (len(pieces) - 1)
        assert pieces[0].token_ids, "the role came before the first token"


def test_the_bytes_of_logprobs_spell_characters_that_tokens_split(plain):
    entries = plain.create("é€", logprobs=True).choices[0].logprobs.content
    assert bytes(byte for entry in entries for byte in entry.bytes).decode() == "é€</s>"


def test_the_answer_may_fill_the_context_unless_it_is_limited(plain):
    long = {"messages": [USER | {"content": "a" * 460}], "ignore_eos": True}
    assert plain.create(**long).usage.total_tokens == 512
    assert plain.create(max_tokens=9, max_completion_tokens=2, **long).usage.completion_tokens == 2


def test_a_developers_text_parts_are_a_system_message(plain):
    message = {"role": "developer", "content": [{"type": "text", "text": text} for text in ("a", "{{ b }}")]}
    assert plain.prompt(messages=[message], add_generation_prompt=False) == "<s><|user|>system: a\n{{ b }}</s>"


def test_the_final_message_can_be_continued_and_echoed(plain):
    fields = {"messages": [USER, {"role": "assistant", "content": "It"}], "add_generation_prompt": False}
    assert plain.prompt(continue_final_message=True, **fields).endswith("assistant: It")
    assert plain.outcome(" is", continue_final_message=True, echo=True, **fields)[1] == "It is"


def test_response_format_is_the_python_apis_structure(plain, tiny_llm):
    params = SamplingParams(seed=3, structured_outputs=StructuredOutputsParams(json=SMALL))
    expected = tiny_llm.chat([USER], params, use_tqdm=False)[0].outputs[0].text
    assert plain.outcome(seed=3, response_format=FORMAT) == ("", expected, [], "stop")


def test_tools_are_described_where_the_template_never_shows_them(plain):
    assert '{"name": "now"}' in plain.prompt(tools=[tool("now")])
    assert plain.outcome(tools=TOOLS, tool_choice="none", **SEEDED) == plain.outcome(**SEEDED)


def test_a_reply_with_no_tool_call_has_no_tool_calls_key(thinker):
    message = thinker.create("Ok", tools=TOOLS).choices[0].message
    assert message.to_dict() == {"role": "assistant", "content": "Ok", "reasoning": None}


@pytest.mark.parametrize("said", [{"content": [{"type": "refusal", "refusal": "No."}]}, {"refusal": "No."}], ids=str)
def test_a_refusal_in_the_history_is_text(thinker, said):
    assert thinker.prompt(messages=[USER, {"role": "assistant", **said}, USER]) == "|user:Hi|assistant:No.|user:Hi"


@pytest.mark.parametrize("echo", [False, True])
@pytest.mark.parametrize(
    ("begun", "says", "reasoning", "content"),
    [("<think>First,", "hm.</think>Yes", "hm.", "Yes"), ("<think>Hm.</think>It", " is <think>", "", " is <think>")],
)
def test_a_continued_message_goes_on_in_the_part_where_it_stopped(thinker, echo, begun, says, reasoning, content):
    fields = {"messages": [USER, {"role": "assistant", "content": begun}], "add_generation_prompt": False}
    outcome = thinker.outcome(says, continue_final_message=True, echo=echo, **fields)
    assert outcome == (reasoning, begun * echo + content, [], "stop")


def test_the_models_own_limit_on_new_tokens_holds_unless_the_caller_gives_one(make_rig, loaded):
    instance = copy.copy(loaded)
    instance.sampling_defaults = {"max_tokens": 3}
    create = partial(Chatter(make_rig(instance)).create, ignore_eos=True)
    limits = [{}, {"max_tokens": 5}, {"max_completion_tokens": 4}]
    assert [create(**limit).usage.completion_tokens for limit in limits] == [3, 5, 4]


def test_reasoning_content_and_tool_calls_are_told_apart(thinker):
    outcome = thinker.outcome(f"<think>\nHm.\n</think>\n\nWait.\n{TWO_CALLS}", tools=TOOLS)
    assert outcome == ("Hm.", "Wait.", [("add", {"n": 1}), ("now", {})], "tool_calls")


def test_a_caller_may_decline_reasoning_and_parallel_tool_calls(thinker):
    fields = {"tools": TOOLS, "parallel_tool_calls": False, "include_reasoning": False}
    assert thinker.outcome(f"<think>Hm.</think>{TWO_CALLS}", **fields) == ("", "", [("add", {"n": 1})], "tool_calls")


def test_a_tool_call_that_the_limit_cuts_off_is_content(thinker):
    assert thinker.outcome(TWO_CALLS, tools=TOOLS, max_tokens=20) == ("", TWO_CALLS[:20], [], "length")


def test_a_strict_tool_leaves_the_text_free_and_holds_a_call_to_its_schema(thinker):
    strict = [{"type": "function", "function": each["function"] | {"strict": True}} for each in TOOLS]
    outcome = thinker.outcome(f"<think>Hm.</think>Wait.\n{TWO_CALLS}", tools=strict)
    assert outcome == ("Hm.", "Wait.", [("add", {"n": 1}), ("now", {})], "tool_calls")
    assert thinker.outcome("No.", tools=strict) == ("", "No.", [], "stop")
    with pytest.raises(openai.BadRequestError, match="no token satisfies tools"):
        thinker.create(TWO_CALLS.replace("1", "3"), tools=strict)


def test_a_call_may_end_the_turn_with_a_token_that_the_model_does_not_list(with_special):
    glm = with_special("<|observation|>", tool_call_parser="glm47")
    says = "<tool_call>now</tool_call><|observation|>and a made-up result"
    for choice in ("auto", "required"):
        assert glm.outcome(says, tools=TOOLS, tool_choice=choice) == ("", "", [("now", {})], "tool_calls")


def test_a_call_with_no_closer_is_whole_only_if_the_model_ended_it(with_special):
    glm = with_special("<|observation|>", tool_call_parser="glm47")
    says = "<tool_call>add<arg_key>n</arg_key><arg_value>1</arg_value>"
    assert glm.outcome(says, tools=TOOLS)[2] == [("add", {"n": 1})]
    length = len(glm.rig.instance.tokenizer.encode(says))
    assert glm.outcome(says, tools=TOOLS, max_tokens=length) == ("", says, [], "length")


def test_a_choice_of_none_offers_no_tools_and_finds_no_tool_calls(thinker):
    assert thinker.prompt(tools=TOOLS, tool_choice="none") == "|user:Hi"
    assert thinker.outcome(TWO_CALLS, tools=TOOLS, tool_choice="none") == ("", TWO_CALLS, [], "stop")


def test_answers_and_tool_results_go_back_into_the_template(thinker):
    called = thinker.create(f"<think>Hm.</think>{TWO_CALLS}", tools=TOOLS).choices[0].message
    assert called.content is None
    assert len({call.id for call in called.tool_calls}) == 2
    result = {"role": "tool", "tool_call_id": called.tool_calls[0].id, "content": "7"}
    messages = [USER, called.model_dump(), result, thinker.create("Ok").choices[0].message.model_dump()]
    expected = f"addbinnow|user:Hi|assistant:Hm.{written('add', n=1)}40|tool:7"
    expected += f"|assistant:{written('now')}40|assistant:Ok"
    assert thinker.prompt(messages=messages, tools=TOOLS) == expected


def test_a_special_token_may_open_a_tool_call_while_others_are_still_skipped(with_special):
    granite = with_special("<|tool_call|>", tool_call_parser="granite")
    says = f"<|tool_call|>[{written('now')}]"
    expected = ("", "", [("now", {})], "tool_calls")
    assert granite.outcome(f"<s>{says}", tools=TOOLS) == expected
    assert granite.outcome(says, tools=TOOLS, response_format=FORMAT) == expected
    assert granite.outcome(says, tools=TOOLS, tool_choice="required") == expected


def test_a_special_token_may_end_the_reasoning_before_a_structure(with_special):
    deepseek = with_special("</think>", reasoning_parser="deepseek_r1")
    assert deepseek.outcome('Hm.</think>{"n": 1}', response_format=FORMAT) == ("Hm.", '{"n": 1}', [], "stop")


def test_required_tool_calls_follow_each_tools_own_definitions_on_any_model(terse):
    choices = terse.create(tools=TOOLS, tool_choice="required", parallel_tool_calls=False, n=12, seed=0).choices
    schemas = {each["function"]["name"]: each["function"].get("parameters", {"const": {}}) for each in TOOLS}
    for choice in choices:
        _, content, [(name, arguments)] = joined([choice.message])
        assert (content, choice.finish_reason) == ("", "tool_calls")
        jsonschema.validate(arguments, schemas[name])
    assert {choice.message.tool_calls[0].function.name for choice in choices} == schemas.keys()


def test_required_tool_calls_may_be_several(terse):
    outcome = terse.outcome(TWO_CALLS, tools=TOOLS, tool_choice="required")
    assert outcome == ("", "", [("add", {"n": 1}), ("now", {})], "tool_calls")


def test_a_named_tool_is_called_once(terse):
    outcome = terse.outcome(tools=TOOLS, tool_choice=naming("now"), response_format=FORMAT)
    assert outcome == ("", "", [("now", {})], "stop")


@pytest.mark.parametrize(("opening", "thought"), [("", "<think>a<b</think>\n\n"), ("<think>", "a<b</think>"), ("", "")])
def test_a_grammar_begins_where_the_reasoning_ends(thinker, opening, thought):
    fields = {"chat_template_kwargs": {"opening": opening}, "tools": TOOLS}
    reasoning = "a<b" if thought else ""
    outcome = thinker.outcome(f"{thought}<tool_call>{written('now')}</tool_call>", tool_choice="required", **fields)
    assert outcome == (reasoning, "", [("now", {})], "tool_calls")
    outcome = thinker.outcome(thought + '{"n": 2}', response_format=FORMAT, **fields)
    assert outcome == (reasoning, '{"n": 2}', [], "stop")
    with pytest.raises(openai.BadRequestError, match="no token satisfies"):
        thinker.create(thought + '{"n": 3}', response_format=FORMAT, **fields)


def test_a_structure_that_is_not_json_closes_the_reasoning_in_the_prompt(thinker):
    fields = {"chat_template_kwargs": {"opening": "<think>"}, "structured_outputs": {"choice": ["yes"]}}
    assert thinker.prompt(**fields) == "|user:Hi<think></think>\n\n"
    assert thinker.outcome(**fields) == ("", "yes", [], "stop")


def forcing(parameters):
    return {"tools": [{"function": {"name": "f", "parameters": parameters}}], "tool_choice": "required"}


@pytest.mark.parametrize(
    ("field", "fields"),
    [
        ("messages", {"messages": []}),
        ("messages", {"messages": [USER] * (MAX_MESSAGES + 1)}),
        ("messages", {"messages": [USER | {"content": [{"type": "image_url"}]}]}),
        ("messages", {"messages": [{"role": "assistant", "tool_calls": [{"id": "1"}]}]}),
        ("tools", {"tools": [tool(f"f{index}") for index in range(MAX_TOOLS + 1)]}),
        ("tools", {"tools": [tool("f"), tool("f")]}),
        ("tools", forcing({"type": "string"})),
        ("tools", forcing({"properties": {"a": {"type": "strung"}}})),
        ("documents", {"documents": [{"text": "unseen"}]}),
        ("tool_choice", {"tool_choice": "required"}),
        ("tool_choice", {"tools": TOOLS, "tool_choice": naming("other")}),
        ("structured_outputs", forcing({}) | {"structured_outputs": {"regex": "a"}}),
        (
            "response_format",
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "strung"}}}},
        ),
        ("chat_template", {"chat_template": "{{ 1 }}"}),
        ("functions", {"functions": [{"name": "f"}]}),
        ("top_logprobs", {"logprobs": True, "top_logprobs": 1000000}),
        ("top_logprobs", {"top_logprobs": 1}),
        ("max_completion_tokens", {"max_completion_tokens": 0}),
        ("continue_final_message", {"continue_final_message": True}),
        *(
            ("chat_template_kwargs", {"chat_template_kwargs": {name: "{{ 1 }}"}})
            for name in ("chat_template", "messages", "conversation", "tools", "bos_token", "tokenize", "self")
        ),
    ],
)
def test_a_bad_request_names_its_field(plain, field, fields):
    with pytest.raises(openai.BadRequestError, match=field) as caught:
        plain.create(**fields)
    assert caught.value.param == field


@pytest.mark.parametrize(("given", "message"), [("missing.jinja", "nor a file"), ("\n{% if %}", "line 2")])
def test_a_bad_template_stops_the_server_from_starting(given, message):
    with pytest.raises(ValueError, match=f"chat_template .*{message}"):
        ServerConfig(chat_template=given)
