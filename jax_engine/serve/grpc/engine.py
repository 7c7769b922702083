"""Translates vllm.grpc.engine.VllmEngine, the protocol of `vllm serve --grpc`."""

import json
import time
from collections.abc import Iterable
from datetime import UTC, datetime
from functools import cache
from typing import Any

from jax_engine import __version__
from jax_engine.core.checks import InvalidRequestError
from jax_engine.core.pacing import pause
from jax_engine.core.request.sampling import SamplingParams
from jax_engine.core.request.types import Request
from jax_engine.core.updates import TokenLogprobs, Update
from jax_engine.serve.call import Call
from jax_engine.serve.generated import smg_common_pb2 as common
from jax_engine.serve.generated import vllm_engine_pb2 as pb
from jax_engine.serve.grpc.fields import abort_ids, field_names, optional, refuse_unsupported, structured_outputs
from jax_engine.serve.grpc.gate import Caller, Context
from jax_engine.serve.grpc.tokenizer_zip import tokenizer_chunks
from jax_engine.serve.handover.params import MAX_SIZE
from jax_engine.serve.preprocessor import RawRequest
from jax_engine.serve.service import Service

_REFUSED = {
    "mm_inputs": b"",
    "media_refs": b"",
    "extra_mm_inputs": None,
    "structural_tag": None,
    "data_parallel_rank": 0,
}
_NAMES = {
    "structured_outputs": "constraint",
    "structured_outputs.json": "json_schema",
    **{f"structured_outputs.{kind}": kind for kind in ("regex", "choice", "grammar")},
}


def _sampling_params(given: pb.SamplingParams) -> SamplingParams:
    return SamplingParams(
        n=given.n or 1,
        temperature=optional(given, "temperature", 1.0),
        top_p=given.top_p or 1.0,
        top_k=given.top_k,
        min_p=given.min_p,
        presence_penalty=given.presence_penalty,
        frequency_penalty=given.frequency_penalty,
        repetition_penalty=given.repetition_penalty or 1.0,
        seed=optional(given, "seed"),
        max_tokens=optional(given, "max_tokens"),
        min_tokens=given.min_tokens,
        logprobs=optional(given, "logprobs"),
        prompt_logprobs=optional(given, "prompt_logprobs"),
        logit_bias=given.logit_bias,
        stop=given.stop,
        stop_token_ids=given.stop_token_ids,
        structured_outputs=structured_outputs(given, "constraint"),
        ignore_eos=given.ignore_eos,
        include_stop_str_in_output=given.include_stop_str_in_output,
        detokenize=bool(given.stop),  # The protocol carries no text back.
        skip_special_tokens=given.skip_special_tokens,
    )


def _transfer_field(given: pb.GenerateRequest) -> str:
    """The typed form is only an address, so if it holds anything it is the one to refuse."""
    return "kv_transfer_params" if given.kv_transfer_params.ListFields() else "kv_transfer_params_json"


def _transfer(given: pb.GenerateRequest) -> object:
    if typed := given.kv_transfer_params.ListFields():
        return {field.name: value for field, value in typed}
    name, text = "kv_transfer_params_json", given.kv_transfer_params_json
    if len(text) > MAX_SIZE:
        raise InvalidRequestError(name, f"{name} may hold at most {MAX_SIZE} characters")
    try:
        return json.loads(text or "null")
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(name, f"{name} cannot be read as JSON: {error}") from error


def _ask(given: pb.GenerateRequest) -> RawRequest:
    refuse_unsupported(given, _REFUSED)
    if given.WhichOneof("input") is None:
        raise InvalidRequestError("input", "input is missing: set text or tokenized")
    return RawRequest(
        prompt=given.text if given.HasField("text") else given.tokenized.input_ids,
        prompt_field="text" if given.HasField("text") else "input_ids",
        params=_sampling_params(given.sampling_params),
        truncate_prompt_tokens=optional(given.sampling_params, "truncate_prompt_tokens"),
        kv_transfer_params=_transfer(given),
    )


def _add_top(message: pb.OutputLogProbs | pb.InputLogProbs, scores: Iterable[TokenLogprobs]) -> None:
    for score in scores:
        pause()
        message.top_logprobs.add(token_ids=[id for id, _ in score.top], values=[value for _, value in score.top])


def _fill(message: pb.GenerateStreamChunk | pb.GenerateComplete, request: Request, update: Update) -> None:
    """What a chunk and a complete message have in common. A message that is filled in place is never copied."""
    message.index = update.choice
    message.prompt_tokens = len(request.prompt)
    message.completion_tokens = len(update.token_ids)
    message.cached_tokens = update.cached_tokens
    if update.logprobs:
        message.output_logprobs.token_ids.extend(update.token_ids)
        message.output_logprobs.token_logprobs.extend(score.logprob for score in update.logprobs)
        if request.sampling.logprobs:
            _add_top(message.output_logprobs, update.logprobs)
    if (scores := update.prompt_logprobs) is not None:
        logprobs = message.input_logprobs
        logprobs.token_ids.extend(request.prompt)
        logprobs.token_logprobs.add()
        for score in scores:
            pause()
            logprobs.token_logprobs.add(value=score.logprob)
        if request.sampling.prompt_logprobs:
            logprobs.top_logprobs.add()
            _add_top(logprobs, scores)


def _chunk(update: Update, request: Request) -> pb.GenerateResponse:
    response = pb.GenerateResponse()
    response.chunk.token_ids.extend(update.token_ids)
    _fill(response.chunk, request, update)
    return response


def _complete(whole: Update, call: Call) -> pb.GenerateResponse:
    fields: dict[str, Any] = {"spec_draft_tokens": whole.drafted, "spec_accepted_tokens": whole.accepted}
    if transfer := call.kv_transfer_params:
        fields["kv_transfer_params_json"] = json.dumps(transfer)
    if whole.stop_reason is not None:
        fields["matched_stop_str" if isinstance(whole.stop_reason, str) else "matched_token_id"] = whole.stop_reason
    fields |= {"output_ids": whole.token_ids, "finish_reason": whole.finish_reason}
    response = pb.GenerateResponse(complete=fields)
    _fill(response.complete, call.requests[0], whole)
    return response


class EngineServicer:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._version, self._started = __version__, time.monotonic()
        self._tokenizer_chunks = cache(lambda: tokenizer_chunks(service.instance.files))

    async def Generate(self, given: pb.GenerateRequest, caller: Caller) -> None:
        with field_names(_NAMES | {"kv_transfer_params": _transfer_field(given)}):
            async with self._service.call(caller.ticket, given.request_id, lambda: [_ask(given)]) as call:
                (request,) = call.requests
                async for _, update in call.updates():
                    if given.stream and update.token_ids:
                        await caller.send(await caller.built(update, _chunk, request))
                    call.collect(update)
                    if update.finish_reason:
                        whole = call.collector.pop(update.request_id, update.choice)
                        await caller.send(await caller.built(whole, _complete, call))

    async def Abort(self, given: pb.AbortRequest, caller: Caller) -> pb.AbortResponse:
        self._service.abort(caller.tenant, abort_ids(given.request_ids))
        return pb.AbortResponse()

    async def FlushCache(self, given: common.FlushCacheRequest, caller: Caller) -> common.FlushCacheResponse:
        self._service.flush_cache(caller.tenant)
        return common.FlushCacheResponse(success=True)

    async def HealthCheck(self, given: pb.HealthCheckRequest, context: Context) -> pb.HealthCheckResponse:
        return pb.HealthCheckResponse(healthy=self._service.state == "ready", message=self._service.state)

    async def GetTokenizer(self, given: common.GetTokenizerRequest, caller: Caller) -> None:
        for chunk in await self._service.off_loop(caller.ticket, self._tokenizer_chunks, "large"):
            await caller.send(chunk)

    async def GetLoads(self, given: pb.GetLoadsRequest, caller: Caller) -> pb.GetLoadsResponse:
        if given.dp_rank:
            raise InvalidRequestError("dp_rank", "dp_rank must be 0, since this server has one rank")
        limits, load = self._service.instance.limits, self._service.metrics.load()
        pool = limits.pages * limits.block_size
        ours = pb.SchedulerLoad(
            num_running_reqs=load.running,
            num_waiting_reqs=load.waiting,
            num_total_reqs=load.running + load.waiting,
            num_used_tokens=round(load.pool_use * pool),
            max_total_num_tokens=pool,
            token_usage=load.pool_use,
            utilization=load.pool_use,
            max_running_requests=limits.max_num_seqs,
        )
        now = datetime.now(UTC).isoformat()
        return pb.GetLoadsResponse(timestamp=now, version=self._version, dp_rank_count=1, loads=[ours])

    async def GetServerInfo(self, given: pb.GetServerInfoRequest, caller: Caller) -> pb.GetServerInfoResponse:
        instance, load = self._service.instance, self._service.metrics.load()
        info = pb.GetServerInfoResponse(
            active_requests=load.running + load.waiting,
            uptime_seconds=time.monotonic() - self._started,
            server_type="vllm-grpc",  # Gateways know the protocol by this name.
            data_parallel_size=1,
            kv_cache_dtype="auto",
            block_size=instance.limits.block_size,
            model_dtype=instance.config.dtype,
            max_num_seqs=instance.limits.max_num_seqs,
            constrained_decoding_start="first_token",
        )
        if handover := self._service.handover:  # Gateways know the exchange by the name of vLLM's connector.
            info.kv_connector, info.kv_role, info.kv_engine_id = "NixlConnector", "kv_both", handover.holds.engine_id
        return info

    async def GetModelInfo(self, given: pb.GetModelInfoRequest, caller: Caller) -> pb.GetModelInfoResponse:
        instance = self._service.instance
        architecture, limits = instance.runner.programs.architecture, instance.limits
        return pb.GetModelInfoResponse(
            model_path=instance.config.model,
            is_generation=True,
            max_context_length=limits.max_model_len,
            vocab_size=limits.vocab_size,
            served_model_name=self._service.names[0],
            tokenizer_path=str(instance.tokenizer_path.resolve()),
            model_type=architecture.family,
            architectures=[architecture.class_name],
            eos_token_ids=sorted(instance.validator.eos_token_ids),
            pad_token_id=instance.tokenizer.pad_token_id,
            bos_token_id=instance.tokenizer.bos_token_id,
            max_req_input_len=limits.max_model_len - 1,
            default_sampling_params_json=json.dumps(instance.sampling_defaults),
        )
