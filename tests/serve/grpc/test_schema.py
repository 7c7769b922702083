import subprocess
import sys

import pytest
from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto

from jax_engine.serve.generated import smg_common_pb2, vllm_engine_pb2
from tests.serve.rig import ROOT

OURS = [FileDescriptorProto.FromString(module.DESCRIPTOR.serialized_pb) for module in (vllm_engine_pb2, smg_common_pb2)]
MESSAGES = {f"{file.package}.{message.name}": message for file in OURS for message in file.message_type}
READ_AS_BYTES = {"mm_inputs", "extra_mm_inputs"}
WITH_FIELDS_NEVER_SENT = {"GenerateComplete", "GetServerInfoResponse", "SchedulerLoad"}


@pytest.fixture(scope="module")
def published():
    """Two copies of one schema cannot load in one process."""
    program = (
        "from smg_grpc_proto.generated import common_pb2, vllm_engine_pb2\n"
        "print(vllm_engine_pb2.DESCRIPTOR.serialized_pb.hex(), common_pb2.DESCRIPTOR.serialized_pb.hex())"
    )
    files = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    return [FileDescriptorProto.FromString(bytes.fromhex(file)) for file in files]


def described(message):
    def oneof(field):
        declared = field.HasField("oneof_index") and not field.proto3_optional
        return message.oneof_decl[field.oneof_index].name if declared else None

    return {
        field.name: (field.number, field.label, FieldDescriptorProto.TYPE_BYTES)
        if field.name in READ_AS_BYTES
        else (field.number, field.label, field.type, field.type_name, field.proto3_optional, oneof(field))
        for field in message.field
    }


def test_generated_code_is_in_step_with_the_schema(tmp_path):
    subprocess.run([sys.executable, ROOT / "proto/generate.py", tmp_path], check=True)
    fresh, kept = (
        {file.name: file.read_text() for file in root.glob("jax_engine/serve/generated/*_pb2*")}
        for root in (tmp_path, ROOT)
    )
    assert len(fresh) == 12
    assert kept == fresh, "run `python proto/generate.py`"


@pytest.mark.parametrize("name", MESSAGES)
def test_message_matches_the_published_one_field_by_field(name, published):
    (theirs,) = (each for file in published for each in file.message_type if f"{file.package}.{each.name}" == name)
    message = MESSAGES[name]
    expected = described(message if message.name in WITH_FIELDS_NEVER_SENT else theirs)
    assert described(message) == {field: described(theirs)[field] for field in expected}
    assert list(map(described, message.nested_type)) == list(map(described, theirs.nested_type))


def test_rpcs_match_the_published_ones(published):
    (ours,), (theirs,) = OURS[0].service, published[0].service
    assert (OURS[0].package, ours.name) == (published[0].package, theirs.name)
    left_out = {"StartProfile", "StopProfile", "SubscribeKvEvents"}
    assert list(ours.method) == [method for method in theirs.method if method.name not in left_out]
