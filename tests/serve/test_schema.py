import subprocess
import sys

import pytest
from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto

from jax_engine.serve.generated import vllm_engine_pb2
from tests.serve.rig import ROOT

OURS = FileDescriptorProto.FromString(vllm_engine_pb2.DESCRIPTOR.serialized_pb)
READ_AS_BYTES = {"mm_inputs", "media_refs", "extra_mm_inputs"}
NEVER_SENT = {"kv_transfer_params", "kv_transfer_params_json", "media_identity"}


@pytest.fixture(scope="module")
def published():
    """Two copies of one schema cannot load in one process."""
    program = (
        "import sys; from smg_grpc_proto.generated.vllm_engine_pb2 import DESCRIPTOR\n"
        "sys.stdout.buffer.write(DESCRIPTOR.serialized_pb)"
    )
    return FileDescriptorProto.FromString(subprocess.check_output([sys.executable, "-c", program]))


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
    assert len(fresh) == 3
    assert kept == fresh, "run `python proto/generate.py`"


@pytest.mark.parametrize("message", OURS.message_type, ids=lambda message: message.name)
def test_message_matches_the_published_one_field_by_field(message, published):
    (theirs,) = (each for each in published.message_type if each.name == message.name)
    left_out = NEVER_SENT if message.name == "GenerateComplete" else ()
    assert described(message) == {name: field for name, field in described(theirs).items() if name not in left_out}
    assert list(map(described, message.nested_type)) == list(map(described, theirs.nested_type))


def test_rpcs_match_the_published_ones(published):
    (ours,), (theirs,) = OURS.service, published.service
    assert (OURS.package, ours.name) == (published.package, theirs.name)
    assert {method.name for method in ours.method} == {"Generate", "Abort", "HealthCheck", "GetModelInfo"}
    assert all(method in theirs.method for method in ours.method)
