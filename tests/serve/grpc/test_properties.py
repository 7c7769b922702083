"""No request fails inside the server or harms a neighbour. The requests are drawn from the schemas themselves."""

import json

import grpc
import pytest
from google.protobuf.descriptor import FieldDescriptor as Field
from grpc import StatusCode
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from jax_engine.serve.generated import smg_common_pb2, vllm_engine_pb2, vllm_inference_pb2
from tests import tiny
from tests.serve.grpc.clients import inference_request
from tests.serve.rig import PATIENCE, PROMPT, answer, request, solo

TEXTS = st.sampled_from(["tiny", "a", "a+", "{}", '{"type": "null"}', 'start: "a"', '{"a": NaN}', '"\\ud800"'])
JSON = st.recursive(
    st.none() | st.booleans() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner, max_size=2),
    max_leaves=4,
)


def integers(lowest, highest):
    edges = [lowest, highest, tiny.EOS, tiny.TOKENS, tiny.VOCAB - 1, tiny.VOCAB]
    return st.integers(max(lowest, -2), 12) | st.sampled_from(edges)


SCALARS = {
    Field.TYPE_BOOL: st.booleans(),
    Field.TYPE_FLOAT: st.floats(0, 1, width=32) | st.floats(width=32),
    Field.TYPE_INT32: integers(-(2**31), 2**31 - 1),
    Field.TYPE_UINT32: integers(0, 2**32 - 1),
    Field.TYPE_INT64: integers(-(2**63), 2**63 - 1),
    Field.TYPE_STRING: TEXTS | st.text(max_size=8) | JSON.map(json.dumps),
    Field.TYPE_ENUM: st.integers(0, 4),
    Field.TYPE_BYTES: st.binary(max_size=2),
}
# Hundreds of choices or tokens are legal, and only take time.
QUICK = {
    "n": st.sampled_from([0, 2, 1025, 2**32 - 1]),
    "max_tokens": st.integers(0, 6),
    "max_new_tokens": st.integers(1, 6),
}


def changes(descriptor):
    """For each field at any depth, a strategy for the arguments of a message that sets only it."""
    for field in descriptor.fields:
        inner = field.message_type
        if inner is None:
            kinds = [QUICK.get(field.name, SCALARS[field.type])]
        elif inner.GetOptions().map_entry:
            yield st.fixed_dictionaries(
                {field.name: st.dictionaries(*(SCALARS[f.type] for f in inner.fields), max_size=2)}
            )
            continue
        elif inner.name == "Struct":
            kinds = [st.dictionaries(st.text(max_size=2), JSON, max_size=2)]
        else:
            kinds = changes(inner)
        for kind in kinds:
            yield st.fixed_dictionaries({field.name: st.lists(kind, max_size=3) if field.is_repeated else kind})


@st.composite
def requests(draw, valid, possible):
    """A few changes to a valid request reach further than a random one, which the first check would refuse."""
    message = type(valid)()
    message.CopyFrom(valid)
    for change in draw(st.lists(st.sampled_from(possible), min_size=1, max_size=4)):
        message.MergeFrom(type(valid)(**draw(change)))
    is_damaged = draw(st.integers(0, 9)) == 9
    return message.SerializeToString() + (draw(st.binary(max_size=4)) if is_damaged else b"")


def status(rig, method, data):
    call = rig.channel.unary_stream(method)(data, timeout=PATIENCE)
    try:
        list(call)
    except grpc.RpcError as error:
        return error.code(), error.details()
    return StatusCode.OK, ""


SHORT = {"max_new_tokens": 3, "ignore_eos": False}
VALID = {
    "/vllm.grpc.engine.VllmEngine/Generate": request(PROMPT[:5], max_tokens=3, ignore_eos=False),
    "/vllm.Inference/Generate": inference_request(PROMPT[:5], stopping=SHORT),
    "/vllm.Inference/GenerateStream": inference_request(PROMPT[:5], stopping=SHORT),
    "/vllm.grpc.engine.VllmEngine/Abort": vllm_engine_pb2.AbortRequest(),
    "/vllm.grpc.engine.VllmEngine/GetLoads": vllm_engine_pb2.GetLoadsRequest(),
    "/vllm.grpc.engine.VllmEngine/FlushCache": smg_common_pb2.FlushCacheRequest(),
    "/vllm.Control/Abort": vllm_inference_pb2.AbortRequest(),
}


@pytest.mark.parametrize("method", VALID)
def test_any_request_is_served_or_refused_beside_a_healthy_stream(method, rig, tiny_llm):
    expected = solo(tiny_llm, max_tokens=4).outputs[0].token_ids
    seen = set()

    @settings(
        max_examples=60 if "Generate" in method else 5,
        phases=[Phase.generate],
        suppress_health_check=[HealthCheck.too_slow],
    )
    @given(requests(VALID[method], list(changes(VALID[method].DESCRIPTOR))))
    def check(data):
        healthy = rig.generate(max_tokens=4)
        code, details = status(rig, method, data)
        assert code in (StatusCode.OK, StatusCode.INVALID_ARGUMENT, StatusCode.NOT_FOUND), details
        assert answer(healthy) == expected
        seen.add(code)

    check()
    assert StatusCode.OK in seen
    rig.wait_until_empty()


def test_constraints_that_no_token_can_meet_are_the_callers_mistake(rig):
    impossible = request(regex="a", min_tokens=5, ignore_eos=False).SerializeToString()
    code, details = status(rig, "/vllm.grpc.engine.VllmEngine/Generate", impossible)
    assert code == StatusCode.INVALID_ARGUMENT
    assert "min_tokens" in details
