"""vllm.Inference and vllm.Control, with the Python API as the oracle."""

import json
import threading
from functools import reduce
from math import inf, nan

import grpc
import pytest
from grpc import StatusCode

from jax_engine import InvalidRequestError, StructuredOutputsParams
from jax_engine.serve.generated import vllm_inference_pb2 as pb
from jax_engine.serve.grpc import inference
from tests import tiny
from tests.serve.grpc.clients import Caller, inference_request, tokens
from tests.serve.rig import PATIENCE, PROMPT, Rig, refusal, solo, wait_until

LETTERS = dict.fromkeys(range(64, 90), 20.0)  # This bias keeps an answer to ASCII.
SCHEMA = json.dumps({"type": "array", "items": {"type": "boolean"}, "maxItems": 1})
CONSTRAINTS = {
    "json": SCHEMA,
    "regex": "[ab]{5}",
    "choice": ["no", "yes"],
    "grammar": 'start: "x"+',
    "json_object": True,
}


def constrained(kind, older):
    constraint = {kind: {"choices": CONSTRAINTS[kind]} if kind == "choice" else CONSTRAINTS[kind]}
    fields = {"decoding": constraint if older else {"structured_output": constraint}, "stopping": {"ignore_eos": False}}
    return fields, {"structured_outputs": StructuredOutputsParams(**{kind: CONSTRAINTS[kind]}), "ignore_eos": False}


def alike(part, **params):
    return {part: params}, params


OFF = {
    "model": "tiny",
    "session_id": "a",
    "watermarking": True,
    "kv_hints": b"",
    "sampling": {"num_sequences": 1},
    "decoding": {"json_object": False},
    "stopping": {"thinking_token_budget": -1},
    "kv": {"kv_transfer_params": {"do_remote_decode": False, "remote_block_ids": None}, "ec_transfer_params": {}},
}
SPECIAL = {tiny.EOS: 100.0}
OPTIONS = {
    "features that are off": (OFF, {}),
    "unset temperature": ({"temperature": None}, {"temperature": 0}),
    "temperature": ({"temperature": 0.5}, {"temperature": 0.5}),
    "seed": alike("sampling", seed=-(2**63)),
    "top_k": alike("sampling", top_k=3),
    "top_p": alike("sampling", top_p=0.25),
    "min_p": alike("sampling", min_p=0.5),
    "presence": alike("decoding", presence_penalty=2, allowed_token_ids=[70, 71, 72]),
    "frequency": alike("decoding", frequency_penalty=2, allowed_token_ids=[70, 71, 72]),
    "repetition": alike("decoding", repetition_penalty=0.25),
    "eos": (
        {"decoding": {"logit_bias": SPECIAL}, "stopping": {"ignore_eos": False, "min_new_tokens": 3}},
        {"logit_bias": SPECIAL, "ignore_eos": False, "min_tokens": 3},
    ),
    "special tokens skipped": alike("decoding", logit_bias=SPECIAL),
    "special tokens kept": (
        {"decoding": {"logit_bias": SPECIAL}, "response": {"skip_special_tokens": False}},
        {"logit_bias": SPECIAL, "skip_special_tokens": False},
    ),
    **{kind: constrained(kind, older=False) for kind in CONSTRAINTS},
    **{f"older {kind}": constrained(kind, older=True) for kind in CONSTRAINTS},
}


@pytest.fixture(scope="module")
def caller(server_loop, loaded):
    rig = Rig(server_loop, loaded, served_model_name=("tiny", "small"))
    yield Caller(rig)
    rig.close()


@pytest.mark.parametrize("name", OPTIONS)
def test_answer_equals_the_python_apis_streamed_or_not(name, caller, tiny_llm):
    fields, params = OPTIONS[name]
    (expected,) = solo(tiny_llm, **params).outputs
    for responses in ([caller.generate(**fields)], list(caller.stream(**fields))):
        *others, last = outputs = [response.outputs for response in responses]
        assert (tokens(responses), "".join(each.text for each in outputs)) == (expected.token_ids, expected.text)
        assert sum(each.num_tokens for each in outputs) == last.finish_info.num_output_tokens == len(expected.token_ids)
        assert pb.FinishInfo.FinishReason.Name(last.finish_info.finish_reason) == expected.finish_reason.upper()
        assert last.finish_info.eos_token_id == (tiny.EOS if expected.finish_reason == "stop" else 0)
        assert not any(each.HasField("finish_info") for each in others)


def test_stream_opens_with_the_prompt_alone_and_then_sends_each_token_as_it_comes(rig, tiny_llm):
    rig.hold_after(1)
    stream = Caller(rig).stream("Why?", response={"prompt_token_ids": True})
    expected = solo(tiny_llm, "Why?")
    prompt = {"num_prompt_tokens": len(expected.prompt_token_ids), "token_ids": expected.prompt_token_ids}
    assert next(stream) == pb.GenerateResponse(prompt_info=prompt)
    assert tokens([next(stream)]) == expected.outputs[0].token_ids[:1]
    rig.release()
    assert not any(response.HasField("prompt_info") for response in stream)


def test_response_holds_only_what_was_asked_for(caller):
    response = caller.generate(
        response={"output_text": False, "output_token_ids": False}, stopping={"stop_strings": ["no"]}
    )
    assert [field.name for field, _ in response.outputs.ListFields()] == ["num_tokens", "finish_info"]
    assert response.prompt_info == pb.PromptInfo(num_prompt_tokens=len(PROMPT))


def logprobs_of(parts):
    columns = (
        [each for part in parts for each in getattr(part, name)] for name in ("logprobs", "ranks", "candidate_tokens")
    )
    return [
        (logprob, rank, [(top.id, top.logprob, top.rank) for top in tops.tokens])
        for logprob, rank, tops in zip(*columns, strict=True)
    ]


def expected_logprobs(ids, positions, count):
    def best(position):
        return [(id, each.logprob, each.rank) for id, each in sorted(position.items(), key=lambda item: item[1].rank)]

    return [(each[id].logprob, each[id].rank, best(each)[:count]) for id, each in zip(ids, positions, strict=True)]


@pytest.mark.parametrize(("prompt", "count"), [(PROMPT, 0), (PROMPT * 3, 3)])
def test_logprobs_equal_the_python_apis_bit_for_bit(prompt, count, caller, tiny_llm):
    expected = solo(tiny_llm, prompt, logprobs=count, prompt_logprobs=count + 1)
    (choice,) = expected.outputs
    wanted = {"output_logprobs": True, "prompt_logprobs": True}
    wanted |= {"output_candidates": {"top_n": count}, "prompt_candidates": {"top_n": count + 1}}
    for responses in ([caller.generate(prompt, response=wanted)], list(caller.stream(prompt, response=wanted))):
        assert logprobs_of([each.outputs for each in responses]) == expected_logprobs(
            choice.token_ids, choice.logprobs, count
        )
        first, *others = logprobs_of([each.prompt_info for each in responses])
        assert (first, others) == ((0, 0, []), expected_logprobs(prompt[1:], expected.prompt_logprobs[1:], count + 1))


def test_big_messages_are_read_and_built_off_the_event_loop(caller, monkeypatch):
    threads = {}

    def watch(name, function):
        monkeypatch.setattr(inference, name, lambda *a: threads.update({name: threading.get_ident()}) or function(*a))

    for name in ("_raw_request", "_prompt_response", "_finish_info"):
        watch(name, getattr(inference, name))
    list(caller.stream(PROMPT * 3, response={"prompt_logprobs": True}))
    assert threads["_finish_info"] not in (threads["_raw_request"], threads["_prompt_response"])


@pytest.mark.parametrize("include", [False, True])
def test_stop_ends_the_answer_and_is_named(include, caller, tiny_llm):
    (plain,) = solo(tiny_llm, logit_bias=LETTERS).outputs
    for field, name, reason, stop in [
        ("stop_strings", "stop", "stop_string", plain.text[5:8]),
        ("stop_token_ids", "stop_token_ids", "stop_token_id", plain.token_ids[4]),
    ]:
        (expected,) = solo(tiny_llm, logit_bias=LETTERS, include_stop_str_in_output=include, **{name: [stop]}).outputs
        stopping = {field: [stop], "include_stop_strings": include}
        output = caller.generate(decoding={"logit_bias": LETTERS}, stopping=stopping).outputs
        assert (output.token_ids, output.text) == (expected.token_ids, expected.text)
        assert getattr(output.finish_info, reason) == stop


def test_truncated_prompt_with_no_limit_runs_to_the_end_of_the_context(caller, tiny_llm):
    response = caller.generate(PROMPT * 20, truncate_prompt_tokens=490, stopping={"max_new_tokens": 0})
    assert tokens([response]) == solo(tiny_llm, (PROMPT * 20)[-490:], max_tokens=22).outputs[0].token_ids


def test_unset_options_take_the_models_defaults_except_temperature(rig, tiny_llm):
    rig.instance.sampling_defaults = defaults = {"top_k": 3, "repetition_penalty": 0.25, "temperature": 2}
    for fields, params in [({}, {"temperature": 1}), ({"temperature": None}, {"temperature": 0})]:
        assert tokens(Caller(rig).stream(**fields)) == solo(tiny_llm, **defaults | params).outputs[0].token_ids
    unlimited = solo(tiny_llm, repetition_penalty=0.25).outputs[0].token_ids
    assert tokens(Caller(rig).stream(sampling={"top_k": 0})) == unlimited


def test_salt_shares_a_prompt_and_bypassing_the_cache_does_not(caller):
    kv_options = [{"cache_salt": "a"}, {"cache_salt": "b"}, {"cache_salt": "a", "bypass_prefix_cache": True}, {}, {}]
    cached = [caller.generate(kv=kv).outputs.finish_info.num_cached_tokens for kv in [*kv_options, {"cache_salt": "a"}]]
    assert cached == [0, 0, 0, 0, 0, 32]


def test_priority_reaches_the_engine(rig):
    rig.hold_after(0)
    stream = Caller(rig).stream(priority=-7)
    wait_until(lambda: rig.held)
    assert [job.request.priority for job in rig.loop.groups.values()] == [-7]
    stream.cancel()


def nested(depth):
    return reduce(lambda inner, _: {"a": inner}, range(depth), None)


def with_field_99(part, **fields):
    message = inference_request(**fields)
    part(message).MergeFromString(b"\x98\x06\x01")
    return message


BAD_TRANSFERS = [
    ("beyond 64 bits", {"a": [{"oversized_integer": 158541820065335999920888242752337176824}]}),
    ("not finite", {"a": nan}),
    ("not finite", {"a": [inf]}),
    ("deep", nested(20)),
    ("deep", nested(60)),
    ("at most", {"a": "x" * 2**18}),
    ("cannot do", {"do_remote_decode": True}),
]
BAD_FIELDS = [
    ("temperature", {"temperature": nan}),
    ("media[0].modality MODALITY_AUDIO", {"media": [{"modality": "MODALITY_AUDIO"}]}),
    ("media[0] is an image", {"media": [{"modality": "MODALITY_IMAGE", "raw_bytes": b"a"}]}),
    ("features", {"media": [{"modality": "MODALITY_IMAGE", "features": b""}]}),
    *((name, {name: b"\x08\x01"}) for name in ("kv_hints", "engine_reasoning_gate", "media_io_kwargs")),
    *(("token_ids", {"prompt": ids}) for ids in ([], [tiny.VOCAB], [1] * 512)),
    ("text", {"prompt": ""}),
    ("prompt is missing", {"token_ids": None}),
    ("truncate_prompt_tokens", {"truncate_prompt_tokens": 513}),
    ("num_sequences", {"sampling": {"num_sequences": 2}}),
    ("top_p", {"sampling": {"top_p": -0.5}}),
    ("bad_words_token_ids", {"decoding": {"bad_words_token_ids": [{"ids": [1]}]}}),
    ("structural_tag", {"decoding": {"structural_tag": ""}}),
    ("structural_tag", {"decoding": {"structured_output": {"structural_tag": "x"}}}),
    ("structured_output and regex", {"decoding": {"regex": "a", "structured_output": {"regex": "a"}}}),
    ("regex", {"decoding": {"regex": "(" + "\N{SNOWMAN}" * 9999}, "stopping": {"ignore_eos": False}}),
    ("min_new_tokens", {"stopping": {"min_new_tokens": 13}}),
    ("stop_strings", {"stopping": {"stop_strings": [""]}}),
    ("thinking_token_budget", {"stopping": {"thinking_token_budget": 0}}),
    ("output_candidates.all", {"response": {"output_logprobs": True, "output_candidates": {"all": True}}}),
    ("output_candidates.top_n", {"response": {"output_logprobs": True, "output_candidates": {"top_n": 21}}}),
    (
        "prompt_candidates.token_ids",
        {"response": {"prompt_logprobs": True, "prompt_candidates": {"token_ids": {"ids": [1]}}}},
    ),
    ("cache_salt", {"kv": {"cache_salt": "x" * 2000}}),
]
REFUSED = [
    *(((words,), inference_request(**fields)) for words, fields in BAD_FIELDS),
    *(
        ((name, words), inference_request(kv={name: value}))
        for name in ("kv_transfer_params", "ec_transfer_params")
        for words, value in BAD_TRANSFERS
    ),
    (("field 99 of Value",), with_field_99(lambda message: message.kv.kv_transfer_params.fields["a"])),
    (("field 99 of GenerateRequest",), with_field_99(lambda message: message)),
    (("field 99 of StringChoices",), with_field_99(lambda message: message.decoding.structured_output.choice)),
    (
        ("field 99 of Value",),
        with_field_99(lambda message: message.kv.ec_transfer_params.fields["a"].list_value.values.add()),
    ),
]


@pytest.mark.parametrize(("words", "bad"), REFUSED, ids=[" ".join(words) for words, _ in REFUSED])
def test_bad_request_is_refused_by_name(words, bad, caller):
    code, details = refusal(caller.inference.GenerateStream(bad, timeout=PATIENCE))
    assert code == caller.inference.Generate.future(bad, timeout=PATIENCE).code() == StatusCode.INVALID_ARGUMENT
    assert all(word in details for word in words), details
    caller.rig.wait_until_empty()


def test_only_the_served_names_and_rank_are_answered(caller):
    assert tokens(caller.stream(model="small"))
    assert refusal(caller.stream(model="other"))[0] == StatusCode.NOT_FOUND
    for rank, code in [("0", StatusCode.OK), ("1", StatusCode.INVALID_ARGUMENT)]:
        metadata = [("x-data-parallel-rank", rank)]
        assert caller.inference.Generate.future(inference_request(), PATIENCE, metadata).code() == code


@pytest.mark.parametrize("rpc", ["Generate", "GenerateStream"])
@pytest.mark.parametrize("ending", [StatusCode.CANCELLED, StatusCode.DEADLINE_EXCEEDED])
def test_cancellation_or_deadline_frees_the_request(rpc, ending, rig):
    rig.hold_after(2)
    method = getattr(Caller(rig).inference, rpc)
    start = method.future if isinstance(method, grpc.UnaryUnaryMultiCallable) else method
    call = start(inference_request(), timeout=PATIENCE if ending == StatusCode.CANCELLED else 0.2)
    if ending == StatusCode.CANCELLED:
        wait_until(lambda: rig.held)
        call.cancel()
    else:
        call.exception(PATIENCE) if rpc == "Generate" else refusal(call)
    assert call.code() == ending
    rig.wait_for_calls(0)
    rig.release()
    rig.wait_until_empty()
    assert rig.steps <= 3


def test_request_aborted_before_its_first_token_ends_normally(rig):
    rig.hold_after(0)
    stream = Caller(rig).stream(PROMPT * 8, request_id="it", response={"prompt_logprobs": True})
    wait_until(lambda: rig.held)
    Caller(rig).abort("it")
    rig.release()
    opening, last = stream
    assert opening.prompt_info == pb.PromptInfo(num_prompt_tokens=320)
    assert last.outputs == pb.SequenceOutput(finish_info={"finish_reason": "ABORTED", "num_cached_tokens": 0})


def test_control_describes_the_server_and_the_model(caller, tiny_folder):
    info = caller.control.GetServerInfo(pb.GetServerInfoRequest())
    assert (info.max_model_len, info.max_running_requests, info.max_batched_tokens) == (512, 4, 64)
    assert (info.kv_block_size, info.total_kv_blocks) == (16, caller.rig.loop.cache.available_pages)
    assert (info.api_version, info.parallelism.world_size) == ("vllm", 1)
    assert caller.control.GetModelInfo(pb.GetModelInfoRequest()) == pb.ModelInfo(
        model_id=str(tiny_folder),
        served_model_name="tiny",
        served_model_aliases=["small"],
        supports_text_input=True,
        supports_token_ids_input=True,
    )


def test_long_refusal_is_cut_so_that_the_client_still_gets_its_status(rig, monkeypatch):
    def refuse(*_):
        raise InvalidRequestError("text", "it is bad: \ud800" + "%\N{SNOWMAN}" * 9999)

    monkeypatch.setattr(rig.server.service.preprocessor.encoder, "encode", refuse)
    code, details = refusal(Caller(rig).stream("a"))
    assert code == StatusCode.INVALID_ARGUMENT
    assert "is bad" in details
