"""Calls a server through smg-grpc-proto's stubs, which cannot load beside ours. Requests and replies are JSON."""

import json
import sys

import grpc
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.json_format import MessageToDict, ParseDict
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase
from smg_grpc_proto.generated import common_pb2 as common
from smg_grpc_proto.generated import vllm_engine_pb2 as pb
from smg_grpc_proto.generated.vllm_engine_pb2_grpc import VllmEngineStub

channel = grpc.insecure_channel(sys.argv[1], [("grpc.enable_http_proxy", 0)])
engine = VllmEngineStub(channel)


def plain(message):
    return MessageToDict(message, preserving_proto_field_name=True, always_print_fields_with_no_presence=True)


def generate(request):
    """A request with an id is aborted after its first response."""
    responses = []
    try:
        for response in engine.Generate(ParseDict(request, pb.GenerateRequest())):
            if "request_id" in request and not responses:
                engine.Abort(pb.AbortRequest(request_ids=[request["request_id"]]))
            responses.append(plain(response))
    except grpc.RpcError as error:
        return [error.code().name, error.details()]
    return responses


replies = {name: generate(request) for name, request in json.load(sys.stdin).items()}
replies["HealthCheck"] = plain(engine.HealthCheck(pb.HealthCheckRequest()))
replies["GetModelInfo"] = plain(engine.GetModelInfo(pb.GetModelInfoRequest()))
replies["GetServerInfo"] = plain(engine.GetServerInfo(pb.GetServerInfoRequest()))
replies["GetLoads"] = plain(engine.GetLoads(pb.GetLoadsRequest(include=["core"])))
replies["FlushCache"] = plain(engine.FlushCache(common.FlushCacheRequest(timeout_s=1)))
replies["GetTokenizer"] = list(map(plain, engine.GetTokenizer(common.GetTokenizerRequest())))
replies["StartProfile"] = engine.StartProfile.future(common.StartProfileRequest()).code().name
replies["health"] = plain(health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest()))
reflected = ProtoReflectionDescriptorDatabase(channel)
pool = DescriptorPool(reflected)
replies["reflection"] = {
    name: [method.name for method in pool.FindServiceByName(name).methods] for name in reflected.get_services()
}
json.dump(replies, sys.stdout)
