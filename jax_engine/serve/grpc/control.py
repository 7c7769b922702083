"""Serves vllm.Control, which describes the server, aborts requests and takes the admin's calls."""

import uuid
import zlib

from jax_engine import __version__
from jax_engine.core.checks import InvalidRequestError
from jax_engine.serve.admin import Admin
from jax_engine.serve.generated import vllm_inference_pb2 as pb
from jax_engine.serve.grpc.fields import abort_ids, optional
from jax_engine.serve.grpc.interceptor import Caller
from jax_engine.serve.protocols.parsing import parse_object
from jax_engine.serve.service import Service

_SLEEP_MODES = {pb.PAUSE_MODE_UNSPECIFIED: "wait", pb.PAUSE_MODE_WAIT: "wait", pb.PAUSE_MODE_ABORT: "abort"}
_LONGEST_UPDATE_INFO = 2**15


def _update_path(info: bytes) -> str:
    field = "update_info_json"
    fields = parse_object(info, field) if len(info) <= _LONGEST_UPDATE_INFO else {}
    if fields.keys() != {"path"} or not isinstance(fields["path"], str):
        message = f'{field} must be {{"path": PATH}}, for safetensors under the server\'s --admin-dir'
        raise InvalidRequestError(field, message)
    return fields["path"]


class ControlServicer:
    def __init__(self, service: Service, admin: Admin) -> None:
        self._service = service
        self._admin = admin
        self._version = __version__
        self._id = uuid.uuid4().hex

    async def GetServerInfo(self, request: pb.GetServerInfoRequest, caller: Caller) -> pb.ServerInfo:
        limits = self._service.instance.limits
        config = self._service.config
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
            max_loras=limits.adapter_slots,
            rl_capabilities=pb.RlCapabilities(
                weight_transfer_enabled=bool(config.admin_dir),
                weight_transfer_backend="safetensors" if config.admin_dir else "",
                sleep_mode_enabled=bool(config.admin_key),
            ),
        )

    async def GetModelInfo(self, request: pb.GetModelInfoRequest, caller: Caller) -> pb.ModelInfo:
        service = self._service
        return pb.ModelInfo(
            model_id=service.instance.config.model,
            served_model_name=service.model_names[0],
            served_model_aliases=service.model_names[1:],
            supports_text_input=True,
            supports_token_ids_input=True,
            supports_lora=service.instance.config.has_adapters,
            supports_multimodal=bool(service.instance.limits.images),
            reasoning_parser=service.config.reasoning_parser,
            tool_call_parser=service.config.tool_call_parser,
        )

    async def Abort(self, request: pb.AbortRequest, caller: Caller) -> pb.AbortResponse:
        self._service.abort(caller.tenant, abort_ids(request.request_ids))
        return pb.AbortResponse()

    async def ListLoras(self, request: pb.ListLorasRequest, caller: Caller) -> pb.ListLorasResponse:
        return pb.ListLorasResponse(adapters=map(self._described, self._service.instance.adapters.names()))

    async def LoadLora(self, request: pb.LoadLoraRequest, caller: Caller) -> pb.LoadLoraResponse:
        await self._admin.load_adapter(request.lora_name, "source_path", request.source_path)
        return pb.LoadLoraResponse(adapter=self._described(request.lora_name))

    async def UnloadLora(self, request: pb.UnloadLoraRequest, caller: Caller) -> pb.UnloadLoraResponse:
        adapter = self._described(request.lora_name)
        self._admin.unload_adapter(request.lora_name)
        return pb.UnloadLoraResponse(adapter=adapter)

    def _described(self, name: str) -> pb.LoraAdapter:
        source = self._service.instance.adapters.source(name)
        return pb.LoraAdapter(lora_id=zlib.crc32(name.encode()) + 1, lora_name=name, source_path=source)

    async def Sleep(self, request: pb.SleepRequest, caller: Caller) -> pb.SleepResponse:
        await self._admin.sleep(optional(request, "level", 1), _SLEEP_MODES.get(request.mode, "keep"))
        return pb.SleepResponse()

    async def WakeUp(self, request: pb.WakeUpRequest, caller: Caller) -> pb.WakeUpResponse:
        await self._admin.wake_up(request.tags)
        return pb.WakeUpResponse()

    async def IsSleeping(self, request: pb.IsSleepingRequest, caller: Caller) -> pb.IsSleepingResponse:
        return pb.IsSleepingResponse(sleeping=self._service.instance.runner.asleep)

    async def UpdateWeights(self, request: pb.UpdateWeightsRequest, caller: Caller) -> pb.UpdateWeightsResponse:
        await self._admin.update_weights_at("path", _update_path(request.update_info_json))
        return pb.UpdateWeightsResponse()

    async def GetWeightVersion(
        self, request: pb.GetWeightVersionRequest, caller: Caller
    ) -> pb.GetWeightVersionResponse:
        return pb.GetWeightVersionResponse(weight_version=str(self._service.instance.weight_version))
