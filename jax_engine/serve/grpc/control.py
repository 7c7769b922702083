"""Serves vllm.Control, which describes the server and aborts requests for the clients of vllm.Inference."""

import uuid

from jax_engine import __version__
from jax_engine.serve.generated import vllm_inference_pb2 as pb
from jax_engine.serve.grpc.fields import abort_ids
from jax_engine.serve.grpc.interceptor import Caller
from jax_engine.serve.service import Service


class ControlServicer:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._version = __version__
        self._id = uuid.uuid4().hex

    async def GetServerInfo(self, request: pb.GetServerInfoRequest, caller: Caller) -> pb.ServerInfo:
        limits = self._service.instance.limits
        devices = self._service.instance.config.tensor_parallel_size
        return pb.ServerInfo(
            engine_version=self._version,
            api_version="vllm",
            instance_id=self._id,
            parallelism=pb.ParallelismInfo(
                tensor_parallel_size=devices,
                pipeline_parallel_size=1,
                data_parallel_size=1,
                data_parallel_size_local=1,
                decode_context_parallel_size=1,
                world_size=devices,
            ),
            max_model_len=limits.max_model_len,
            kv_block_size=limits.block_size,
            effective_attention_block_size=limits.block_size,
            total_kv_blocks=limits.pages,
            max_running_requests=limits.max_num_seqs,
            max_batched_tokens=limits.max_num_batched_tokens,
        )

    async def GetModelInfo(self, request: pb.GetModelInfoRequest, caller: Caller) -> pb.ModelInfo:
        service = self._service
        return pb.ModelInfo(
            model_id=service.instance.config.model,
            served_model_name=service.model_names[0],
            served_model_aliases=service.model_names[1:],
            supports_text_input=True,
            supports_token_ids_input=True,
            reasoning_parser=service.config.reasoning_parser,
            tool_call_parser=service.config.tool_call_parser,
        )

    async def Abort(self, request: pb.AbortRequest, caller: Caller) -> pb.AbortResponse:
        self._service.abort(caller.tenant, abort_ids(request.request_ids))
        return pb.AbortResponse()
