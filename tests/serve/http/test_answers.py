"""Each route's answer, against the Python API's."""

import copy
from importlib.metadata import version
from itertools import accumulate

import pytest

from jax_engine import StructuredOutputsParams
from jax_engine.core.updates import TokenLogprobs
from jax_engine.serve.protocols.logprobs import LOGPROB_FLOOR
from tests import tiny
from tests.serve.http.web import CHAT, COMPLETIONS, GENERATE, MESSAGES, body_for, openai_client, streamed_ids
from tests.serve.rig import PROMPT, SEEDED, solo

FLAG = {"type": "boolean"}
OPTIONS = {"model": "tiny", "seed": 5, "max_tokens": 12, "extra_body": {"ignore_eos": True}}


@pytest.fixture(scope="module")
def complete(shared_rig):
    with openai_client(shared_rig.url) as client:
        yield lambda **options: client.completions.create(**OPTIONS | options)


@pytest.mark.parametrize("given", ["Hello", ["Hello", "é!"], PROMPT, [PROMPT, [7]]])
def test_each_form_of_prompt_gives_the_python_apis_choices_whole_and_streamed(complete, tiny_llm, given):
    prompts = given if isinstance(given, list) and not isinstance(given[0], int) else [given]
    results = [solo(tiny_llm, prompt, n=2) for prompt in prompts]
    expected = [choice.text for result in results for choice in result.outputs]
    whole = complete(prompt=given, n=2)
    assert [(choice.index, choice.text) for choice in whole.choices] == list(enumerate(expected))
    assert {choice.finish_reason for choice in whole.choices} == {"length"}
    assert whole.usage.prompt_tokens == sum(len(result.prompt_token_ids) for result in results)
    assert whole.usage.completion_tokens == 12 * len(expected)

    *chunks, last = complete(prompt=given, n=2, stream=True, stream_options={"include_usage": True})
    texts = [""] * len(expected)
    ends = []
    for (choice,) in (chunk.choices for chunk in chunks):
        texts[choice.index] += choice.text
        ends += [choice.index] * bool(choice.finish_reason)
    assert (texts, sorted(ends)) == (expected, list(range(len(expected))))
    assert (last.choices, last.usage) == ([], whole.usage)


@pytest.mark.parametrize("path", [COMPLETIONS, GENERATE])
@pytest.mark.parametrize(
    "params",
    [
        {"temperature": 0.6, "top_p": 0.8},
        {"top_k": 3},
        {"min_p": 0.3},
        {"presence_penalty": -2},
        {"frequency_penalty": -2},
        {"repetition_penalty": 0.2},
        {"logit_bias": {65: 100}},
        {"bad_words": ["a"], "allowed_token_ids": [64, 65]},
        {"allowed_token_ids": [4, 5, 6], "stop_token_ids": [4], "min_tokens": 3},
        {"allowed_token_ids": [64, 65], "stop": "ab"},
    ],
    ids=lambda params: next(iter(params)),
)
def test_sampling_field_has_its_effect(shared, tiny_llm, healthy, path, params):
    expected = solo(tiny_llm, **params).outputs[0]
    (choice,) = shared.ask(path, body_for(path, **params))["choices"]
    assert choice["token_ids"] == expected.token_ids != healthy
    assert (choice["finish_reason"], choice["stop_reason"]) == (expected.finish_reason, expected.stop_reason)


@pytest.mark.parametrize(
    ("given", "structure"),
    [
        ({"structured_outputs": {"choice": ["yes", "no"], "json": None}}, {"choice": ["yes", "no"]}),
        ({"response_format": {"type": "json_object"}}, {"json_object": True}),
        ({"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": FLAG}}}, {"json": FLAG}),
    ],
)
def test_response_format_is_enforced(shared, tiny_llm, healthy, given, structure):
    expected = solo(tiny_llm, ignore_eos=False, structured_outputs=StructuredOutputsParams(**structure)).outputs[0]
    assert shared.ids(COMPLETIONS, top=given, ignore_eos=False) == expected.token_ids != healthy


def test_nulls_unknown_fields_and_features_left_off_change_nothing(shared, healthy):
    schemas = shared.get("/openapi.json").json()["components"]["schemas"]
    nulls = dict.fromkeys(schemas["CompletionBody"]["properties"])
    off = {"stop": [], "best_of": 1, "use_beam_search": False, "suffix": None, "user": "me", "novel": {"a": 1}}
    off |= {"kv_transfer_params": {"do_remote_decode": False, "remote_host": None}, "response_format": {"type": "text"}}
    assert shared.ask(COMPLETIONS, nulls | off | body_for(COMPLETIONS))["choices"][0]["token_ids"] == healthy


def test_field_left_out_takes_the_models_default(make_rig, loaded, connect, tiny_llm, healthy):
    instance = copy.copy(loaded)
    instance.sampling_defaults = {"top_k": 2}
    web = connect(make_rig(instance).url)
    for path in (COMPLETIONS, GENERATE):
        assert web.ids(path, top_k=None) == solo(tiny_llm, top_k=2).outputs[0].token_ids != healthy
        assert web.ids(path, top_k=0) == healthy


def test_max_tokens_defaults_to_16_for_completions_and_to_the_context_for_generate(shared):
    assert [len(shared.ids(path, PROMPT * 12, max_tokens=None)) for path in (COMPLETIONS, GENERATE)] == [16, 32]


def test_truncation_keeps_the_end_of_the_prompt(shared, tiny_llm):
    top = {"truncate_prompt_tokens": 2, "echo": True}
    (choice,) = shared.ask(COMPLETIONS, body_for(COMPLETIONS, "Hello", top))["choices"]
    assert choice["text"] == "lo" + solo(tiny_llm, "lo").outputs[0].text


def test_stop_string_of_several_tokens_never_leaks_into_a_stream(complete, tiny_llm):
    letters = {"allowed_token_ids": [64, 65], "ignore_eos": True}
    text = solo(tiny_llm, **letters).outputs[0].text
    chunks = list(complete(prompt=PROMPT, stop=text[5:9], stream=True, extra_body=letters))
    assert "".join(chunk.choices[0].text for chunk in chunks) == text[: text.index(text[5:9])]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("max_tokens", [0, 3])
def test_echo_gives_logprobs_of_the_prompt_and_each_generated_token(complete, tiny_llm, max_tokens, stream):
    expected = solo(tiny_llm, "Hello", logprobs=2, prompt_logprobs=2, max_tokens=3)
    ids = expected.prompt_token_ids + expected.outputs[0].token_ids[:max_tokens]
    positions = (expected.prompt_logprobs + expected.outputs[0].logprobs)[: len(ids)]
    answer = complete(prompt="Hello", echo=True, logprobs=2, max_tokens=max_tokens, stream=stream)
    choices = [each.choices[0] for each in (answer if stream else [answer])]

    def joined(name):
        return [item for choice in choices for item in getattr(choice.logprobs, name)]

    assert "".join(choice.text for choice in choices) == "Hello" + (expected.outputs[0].text if max_tokens else "")
    assert joined("token_logprobs") == [at and at[id].logprob for id, at in zip(ids, positions, strict=True)]
    assert joined("tokens")[:5] == list("Hello")
    assert joined("text_offset") == [0, *accumulate(map(len, joined("tokens")))][:-1]
    worst_first = [at and sorted(at.values(), key=lambda each: each.logprob) for at in positions]
    assert joined("top_logprobs") == [at and {each.decoded_token: each.logprob for each in at} for at in worst_first]
    assert choices[-1].finish_reason == "length"
    assert stream or answer.usage.completion_tokens == max_tokens


def test_end_of_sequence_has_a_logprob_but_is_not_in_the_text(complete):
    (choice,) = complete(prompt="Hi", echo=True, logprobs=0, logit_bias={tiny.EOS: 100}, extra_body={}).choices
    assert (choice.text, choice.logprobs.tokens, choice.finish_reason) == ("Hi", ["H", "i", "</s>"], "stop")


def test_better_of_two_tokens_that_decode_alike_stays(complete, tiny_llm):
    (position,) = solo(tiny_llm, logprobs=20, max_tokens=1).outputs[0].logprobs
    alike = [each.logprob for each in position.values() if each.decoded_token == "\ufffd"]
    (top,) = complete(prompt=PROMPT, logprobs=20, max_tokens=1).choices[0].logprobs.top_logprobs
    assert top["\ufffd"] == max(alike) > min(alike)


@pytest.mark.parametrize("path", [COMPLETIONS, GENERATE])
def test_infinite_logprob_is_floored(rig, web, path, monkeypatch):
    impossible = float("-inf")
    monkeypatch.setattr(TokenLogprobs, "logprob", impossible)
    monkeypatch.setattr(TokenLogprobs, "top", ((1, impossible),))
    response = web.send_json(path, body_for(path, [1, 2], logprobs=1, prompt_logprobs=1))
    assert response.status_code == 200
    assert str(LOGPROB_FLOOR) in response.text
    assert "Infinity" not in response.text


def test_generate_gives_logprobs_by_id_whole_and_streamed(shared, tiny_llm):
    params = {"n": 2, "logprobs": 2, "prompt_logprobs": 1}
    expected = solo(tiny_llm, **params)
    body = body_for(GENERATE, top={"request_id": "mine", "return_token_ids": True}, **params)
    whole = shared.ask(GENERATE, body)
    chunks = shared.ask(GENERATE, body | {"stream": True})
    for first in (whole, chunks[0]):
        assert (first["request_id"], first["prompt_token_ids"]) == ("mine", PROMPT)
        assert first["prompt_logprobs"] == [
            at and {str(id): {name: getattr(each, name) for name in each.__slots__} for id, each in at.items()}
            for at in expected.prompt_logprobs
        ]
    assert (whole["kv_transfer_params"], whole["ec_transfer_params"]) == (None, None)
    for choice, output in zip(whole["choices"], expected.outputs, strict=True):
        assert choice["token_ids"] == streamed_ids(chunks, output.index) == output.token_ids
        for got, at, id in zip(choice["logprobs"]["content"], output.logprobs, output.token_ids, strict=True):
            assert (got["token_id"], got["logprob"], got["rank"]) == (id, at[id].logprob, at[id].rank)
            assert [each["token_id"] for each in got["top_logprobs"]] == list(at)[:2]


def test_continuous_usage_counts_the_tokens_sent_so_far(shared):
    top = {"stream": True, "stream_options": {"include_usage": True, "continuous_usage_stats": True}}
    *chunks, last = shared.ask(COMPLETIONS, body_for(COMPLETIONS, top=top))
    sent = accumulate(len(chunk["choices"][0]["token_ids"]) for chunk in chunks)
    assert [chunk["usage"]["total_tokens"] for chunk in chunks] == [len(PROMPT) + count for count in sent]
    assert last["usage"]["completion_tokens"] == SEEDED["max_tokens"]


@pytest.mark.parametrize("path", [COMPLETIONS, CHAT])
def test_invocations_is_either_completion_route(shared, path):
    direct, invoked = (shared.ask(where, body_for(path)) for where in (path, "/invocations"))
    assert (invoked["object"], invoked["choices"]) == (direct["object"], direct["choices"])


def test_tokenize_and_detokenize_agree_with_the_tokenizer(shared, tiny_llm):
    tokenizer = tiny_llm.get_tokenizer()
    text = "<s>héllo"
    tokens = shared.ask("/tokenize", {"prompt": text, "add_special_tokens": False})
    assert (tokens["tokens"], tokens["count"], tokens["max_model_len"]) == (tokenizer.encode(text), 7, 512)
    assert shared.ask("/detokenize", {"tokens": tokens["tokens"]}) == {"prompt": text}
    rendered = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True)
    assert shared.ask("/tokenize", {"messages": MESSAGES})["tokens"] == rendered
    info = shared.get("/tokenizer_info").json()
    names = ("bos_token", "eos_token", "pad_token", "chat_template")
    assert [info[name] for name in names] == ["<s>", "</s>", None, tiny.TEMPLATE]


def test_models_and_version_describe_the_server(shared, shared_rig, tiny_folder):
    with openai_client(shared_rig.url) as client:
        (card,) = client.models.list()
    assert (card.id, card.root, card.parent, card.max_model_len) == ("tiny", str(tiny_folder), None, 512)
    assert shared.get("/version").json() == {"version": version("jax-engine")}
    assert [shared.get(path).status_code for path in ("/docs", "/redoc")] == [404, 404]
