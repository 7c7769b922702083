"""Serves vllm.grpc.engine.VllmEngine, the protocol of `vllm serve --grpc`."""

import json
import time
from collections.abc import Iterable
from datetime import UTC, datetime
from functools import cache
from typing import Any

from jax_engine import __version__
from jax_engine.api.embedding import EmbeddingCall, Origin, PoolingParams, embedding_call
from jax_engine.core.checks import InvalidRequestError
from jax_engine.core.pacing import pause
from jax_engine.core.request.sampling import SamplingParams
from jax_engine.core.request.types import Request
from jax_engine.core.updates import TokenLogprobs, Update
from jax_engine.serve.call import Call
from jax_engine.serve.generated import smg_common_pb2 as common
from jax_engine.serve.generated import vllm_engine_pb2 as pb
from jax_engine.serve.grpc.fields import (
    abort_ids,
    image_part,
    optional,
    refuse_unsupported,
    renaming_error_fields,
    structured_outputs,
)
from jax_engine.serve.grpc.interceptor import Caller, Context
from jax_engine.serve.grpc.tokenizer_zip import tokenizer_chunks
from jax_engine.serve.handover.params import MAX_SIZE
from jax_engine.serve.images import ImageFields
from jax_engine.serve.preprocessor import RawPoolingRequest, RawRequest
from jax_engine.serve.service import Service

# Each has the one value that leaves its feature off.
_UNSUPPORTED = {
    "mm_inputs": b"",
    "extra_mm_inputs": None,
    "structural_tag": None,
    "data_parallel_rank": 0,
}
# This protocol's names for the fields that the validator's errors name.
_FIELD_NAMES = {
    "structured_outputs": "constraint",
    "structured_outputs.json": "json_schema",
    **{f"structured_outputs.{kind}": kind for kind in ("regex", "choice", "grammar")},
}


def _sampling_params(message: pb.SamplingParams) -> SamplingParams:
    return SamplingParams(
        n=message.n or 1,
        temperature=optional(message, "temperature", 1.0),
        top_p=message.top_p or 1.0,
        top_k=message.top_k,
        min_p=message.min_p,
        presence_penalty=message.presence_penalty,
        frequency_penalty=message.frequency_penalty,
        repetition_penalty=message.repetition_penalty or 1.0,
        seed=optional(message, "seed"),
        max_tokens=optional(message, "max_tokens"),
        min_tokens=message.min_tokens,
        logprobs=optional(message, "logprobs"),
        prompt_logprobs=optional(message, "prompt_logprobs"),
        logit_bias=message.logit_bias,
        stop=message.stop,
        stop_token_ids=message.stop_token_ids,
        structured_outputs=structured_outputs(message, "constraint"),
        ignore_eos=message.ignore_eos,
        include_stop_str_in_output=message.include_stop_str_in_output,
        detokenize=bool(message.stop),  # The protocol carries no text back.
        skip_special_tokens=message.skip_special_tokens,
    )


def _transfer_field(message: pb.GenerateRequest) -> str:
    """The field that an error names. The typed one holds only an address, so it is refused whenever it is set."""
    return "kv_transfer_params" if message.kv_transfer_params.ListFields() else "kv_transfer_params_json"


def _transfer_params(message: pb.GenerateRequest) -> object:
    if typed := message.kv_transfer_params.ListFields():
        return {field.name: value for field, value in typed}
    name = "kv_transfer_params_json"
    text = message.kv_transfer_params_json
    if len(text) > MAX_SIZE:
        raise InvalidRequestError(name, f"{name} may hold at most {MAX_SIZE} characters")
    try:
        return json.loads(text or "null")
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(name, f"{name} cannot be read as JSON: {error}") from error


def _images(message: pb.GenerateRequest) -> ImageFields:
    """It is the first to read a request, so it refuses what is unsupported."""
    refuse_unsupported(message, _UNSUPPORTED)
    items = enumerate(message.media_refs.items)
    return ImageFields([image_part(item, item.url, f"media_refs.items[{index}]") for index, item in items])


def _raw_request(message: pb.GenerateRequest) -> RawRequest:
    if message.WhichOneof("input") is None:
        raise InvalidRequestError("input", "input is missing: set text or tokenized")
    return RawRequest(
        prompt=message.text if message.HasField("text") else message.tokenized.input_ids,
        prompt_field="text" if message.HasField("text") else "input_ids",
        params=_sampling_params(message.sampling_params),
        truncate_prompt_tokens=optional(message.sampling_params, "truncate_prompt_tokens"),
        kv_transfer_params=_transfer_params(message),
    )


def _add_top_logprobs(message: pb.OutputLogProbs | pb.InputLogProbs, positions: Iterable[TokenLogprobs]) -> None:
    for position in positions:
        pause()
        message.top_logprobs.add(token_ids=[id for id, _ in position.top], values=[value for _, value in position.top])


def _fill_shared_fields(
    message: pb.GenerateStreamChunk | pb.GenerateComplete, request: Request, update: Update
) -> None:
    """Sets the fields that a chunk and a complete message share. Filling a message in place avoids a copy."""
    message.index = update.choice
    message.prompt_tokens = len(request.prompt)
    message.completion_tokens = len(update.token_ids)
    message.cached_tokens = update.cached_tokens
    if update.logprobs:
        message.output_logprobs.token_ids.extend(update.token_ids)
        message.output_logprobs.token_logprobs.extend(position.logprob for position in update.logprobs)
        if request.sampling.logprobs:
            _add_top_logprobs(message.output_logprobs, update.logprobs)
    if (positions := update.prompt_logprobs) is not None:
        logprobs = message.input_logprobs
        logprobs.token_ids.extend(request.prompt)
        logprobs.token_logprobs.add()
        for position in positions:
            pause()
            logprobs.token_logprobs.add(value=position.logprob)
        if request.sampling.prompt_logprobs:
            logprobs.top_logprobs.add()
            _add_top_logprobs(logprobs, positions)


def _chunk(update: Update, request: Request) -> pb.GenerateResponse:
    response = pb.GenerateResponse()
    response.chunk.token_ids.extend(update.token_ids)
    _fill_shared_fields(response.chunk, request, update)
    return response


def _complete(whole: Update, call: Call) -> pb.GenerateResponse:
    fields: dict[str, Any] = {"spec_draft_tokens": whole.drafted, "spec_accepted_tokens": whole.accepted}
    if transfer := call.kv_transfer_params:
        fields["kv_transfer_params_json"] = json.dumps(transfer)
    if whole.stop_reason is not None:
        fields["matched_stop_str" if isinstance(whole.stop_reason, str) else "matched_token_id"] = whole.stop_reason
    fields |= {"output_ids": whole.token_ids, "finish_reason": whole.finish_reason}
    response = pb.GenerateResponse(complete=fields)
    _fill_shared_fields(response.complete, call.requests[0], whole)
    return response


class EngineServicer:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._version = __version__
        self._started = time.monotonic()
        self._tokenizer_chunks = cache(lambda: tokenizer_chunks(service.instance.files))

    async def Generate(self, message: pb.GenerateRequest, caller: Caller) -> None:
        with renaming_error_fields(_FIELD_NAMES | {"kv_transfer_params": _transfer_field(message)}):
            async with self._service.call(
                caller.ticket,
                message.request_id,
                lambda: [_raw_request(message)],
                lambda: _images(message),
                message.stream,
            ) as call:
                (request,) = call.requests
                async for _, update in call.updates():
                    if message.stream and update.token_ids:
                        await caller.send(await caller.build_message(update, _chunk, request))
                    call.collect(update)
                    if update.finish_reason:
                        whole = call.collector.pop(update.request_id, update.choice)
                        await caller.send(await caller.build_message(whole, _complete, call))

    async def Embed(self, message: pb.EmbedRequest, caller: Caller) -> pb.EmbedResponse:
        service = self._service
        service.instance.validator.require_task(pools=True)
        tokenized = message.tokenized
        field = "input_ids" if tokenized.input_ids or not tokenized.original_text else "original_text"
        inputs = [getattr(tokenized, field)]
        embeddings: EmbeddingCall

        def build(origin: Origin) -> list[Request]:
            nonlocal embeddings
            refuse_unsupported(message, {})
            embeddings = embedding_call(service.instance, inputs, PoolingParams(), origin, field)
            return embeddings.requests

        raw_request = RawPoolingRequest(prompts=[inputs], build=build, prompt_field=field)
        async with service.call(caller.ticket, message.request_id, lambda: [raw_request]) as call:
            (pooled,) = service.pooled(await call.answers())
            vector = await service.off_loop(caller.ticket, lambda: embeddings.embedding(pooled).tolist(), "reply")
        tokens = len(call.requests[0].prompt)
        return pb.EmbedResponse(embedding=vector, prompt_tokens=tokens, embedding_dim=len(vector))

    async def Abort(self, message: pb.AbortRequest, caller: Caller) -> pb.AbortResponse:
        self._service.abort(caller.tenant, abort_ids(message.request_ids))
        return pb.AbortResponse()

    async def FlushCache(self, message: common.FlushCacheRequest, caller: Caller) -> common.FlushCacheResponse:
        self._service.flush_cache(caller.tenant)
        return common.FlushCacheResponse(success=True)

    async def HealthCheck(self, message: pb.HealthCheckRequest, context: Context) -> pb.HealthCheckResponse:
        return pb.HealthCheckResponse(healthy=self._service.status == "ready", message=self._service.status)

    async def GetTokenizer(self, message: common.GetTokenizerRequest, caller: Caller) -> None:
        for chunk in await self._service.off_loop(caller.ticket, self._tokenizer_chunks, "large"):
            await caller.send(chunk)

    async def GetLoads(self, message: pb.GetLoadsRequest, caller: Caller) -> pb.GetLoadsResponse:
        if message.dp_rank:
            raise InvalidRequestError("dp_rank", "dp_rank must be 0, since this server has one rank")
        limits = self._service.instance.limits
        stats = self._service.metrics.scheduler_stats()
        pool_tokens = limits.pages * limits.block_size
        load = pb.SchedulerLoad(
            num_running_reqs=stats.running,
            num_waiting_reqs=stats.waiting,
            num_total_reqs=stats.running + stats.waiting,
            num_used_tokens=round(stats.kv_cache_usage * pool_tokens),
            max_total_num_tokens=pool_tokens,
            token_usage=stats.kv_cache_usage,
            utilization=stats.kv_cache_usage,
            max_running_requests=limits.max_num_seqs,
        )
        now = datetime.now(UTC).isoformat()
        return pb.GetLoadsResponse(timestamp=now, version=self._version, dp_rank_count=1, loads=[load])

    async def GetServerInfo(self, message: pb.GetServerInfoRequest, caller: Caller) -> pb.GetServerInfoResponse:
        instance = self._service.instance
        stats = self._service.metrics.scheduler_stats()
        info = pb.GetServerInfoResponse(
            active_requests=stats.running + stats.waiting,
            is_paused=bool(self._service.paused),
            uptime_seconds=time.monotonic() - self._started,
            server_type="vllm-grpc",  # Gateways know the protocol by this name.
            data_parallel_size=1,
            kv_cache_dtype=instance.config.cache_quantization,
            block_size=instance.limits.block_size,
            model_dtype=instance.config.dtype,
            max_num_seqs=instance.limits.max_num_seqs,
            constrained_decoding_start="first_token",
        )
        if instance.limits.images:  # A gateway then sends URLs, and not tensors that it has made of them.
            info.mm_processor = "inprocess"
            info.mm_media_ref_schemes = ",".join(instance.images.urls.schemes)
            info.mm_item_limits = f"image={instance.config.most_images}"
        if handover := self._service.handover:  # Gateways know KV transfer by the name of vLLM's connector.
            info.kv_connector = "NixlConnector"
            info.kv_role = "kv_both"
            info.kv_engine_id = handover.holds.engine_id
        return info

    async def GetModelInfo(self, message: pb.GetModelInfoRequest, caller: Caller) -> pb.GetModelInfoResponse:
        instance = self._service.instance
        architecture = instance.runner.programs.architecture
        limits = instance.limits
        return pb.GetModelInfoResponse(
            model_path=instance.config.model,
            is_generation=not limits.pools,
            max_context_length=limits.max_model_len,
            vocab_size=limits.vocab_size,
            supports_vision=bool(limits.images),
            served_model_name=self._service.model_names[0],
            tokenizer_path=str(instance.tokenizer_folder.path.resolve()),
            model_type=architecture.family,
            architectures=[architecture.class_name],
            eos_token_ids=sorted(instance.validator.eos_token_ids),
            pad_token_id=instance.tokenizer.pad_token_id,
            bos_token_id=instance.tokenizer.bos_token_id,
            max_req_input_len=limits.max_model_len - (not limits.pools),
            default_sampling_params_json=json.dumps(instance.sampling_defaults),
        )
