"""Translates vllm.grpc.engine.VllmEngine, the protocol of `vllm serve --grpc`."""

import json
import time
from collections.abc import Sequence
from datetime import UTC, datetime
from functools import cache
from importlib.metadata import version
from typing import Any

from jax_engine.core.request import Request
from jax_engine.core.sampling import SamplingParams
from jax_engine.core.updates import Score, Update, join
from jax_engine.serve.asks import Ask
from jax_engine.serve.call import Call
from jax_engine.serve.generated import smg_common_pb2 as common
from jax_engine.serve.generated import vllm_engine_pb2 as pb
from jax_engine.serve.grpc.fields import abort_ids, field_names, optional, refuse_unsupported, structured_outputs
from jax_engine.serve.grpc.gate import Caller, Context
from jax_engine.serve.grpc.tokenizer_zip import tokenizer_chunks
from jax_engine.serve.service import Service
from jax_engine.serve.transfer import MAX_SIZE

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
    if len(text := given.kv_transfer_params_json) > MAX_SIZE:
        raise ValueError(f"kv_transfer_params_json may hold at most {MAX_SIZE} characters")
    try:
        return json.loads(text or "null")
    except (ValueError, RecursionError) as error:
        raise ValueError(f"kv_transfer_params_json cannot be read as JSON: {error}") from error


def _ask(given: pb.GenerateRequest) -> Ask:
    refuse_unsupported(given, _REFUSED)
    if given.WhichOneof("input") is None:
        raise ValueError("input is missing: set text or tokenized")
    return Ask(
        prompt=given.text if given.HasField("text") else given.tokenized.input_ids,
        prompt_field="text" if given.HasField("text") else "input_ids",
        params=_sampling_params(given.sampling_params),
        truncate_prompt_tokens=optional(given.sampling_params, "truncate_prompt_tokens"),
        kv_transfer_params=_transfer(given),
    )


def _top(scores: Sequence[Score]) -> list[pb.TopLogProbs]:
    return [pb.TopLogProbs(token_ids=[id for id, _ in s.top], values=[value for _, value in s.top]) for s in scores]


def _shared_fields(request: Request, update: Update) -> dict[str, Any]:
    """What a chunk and a complete message have in common."""
    fields: dict[str, Any] = {
        "index": update.choice,
        "prompt_tokens": len(request.prompt),
        "completion_tokens": len(update.token_ids),
        "cached_tokens": update.cached_tokens,
    }
    if update.scores:
        fields["output_logprobs"] = pb.OutputLogProbs(
            token_ids=update.token_ids,
            token_logprobs=[score.logprob for score in update.scores],
            top_logprobs=_top(update.scores) if request.sampling.logprobs else [],
        )
    if (scores := update.prompt_scores) is not None:
        fields["input_logprobs"] = pb.InputLogProbs(
            token_ids=request.prompt,
            token_logprobs=[pb.InputTokenLogProb(), *(pb.InputTokenLogProb(value=score.logprob) for score in scores)],
            top_logprobs=[pb.TopLogProbs(), *_top(scores)] if request.sampling.prompt_logprobs else [],
        )
    return fields


def _chunk(update: Update, request: Request) -> pb.GenerateResponse:
    return pb.GenerateResponse(chunk={"token_ids": update.token_ids, **_shared_fields(request, update)})


def _complete(whole: Update, call: Call) -> pb.GenerateResponse:
    fields = _shared_fields(call.requests[0], whole)
    if transfer := call.kv_transfer_params:
        fields["kv_transfer_params_json"] = json.dumps(transfer)
    fields |= {"spec_draft_tokens": whole.drafted, "spec_accepted_tokens": whole.accepted}
    if whole.stop_reason is not None:
        fields["matched_stop_str" if isinstance(whole.stop_reason, str) else "matched_token_id"] = whole.stop_reason
    return pb.GenerateResponse(complete={"output_ids": whole.token_ids, "finish_reason": whole.finish_reason, **fields})


class EngineServicer:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._version, self._started = version("jax-engine"), time.monotonic()
        self._tokenizer_chunks = cache(lambda: tokenizer_chunks(service.instance.files))

    async def Generate(self, given: pb.GenerateRequest, caller: Caller) -> None:
        so_far: dict[int, list[Update]] = {}
        with field_names(_NAMES | {"kv_transfer_params": _transfer_field(given)}):
            async with self._service.call(caller.tenant, given.request_id, lambda: [_ask(given)]) as call:
                (request,) = call.requests
                async for _, update in call.updates():
                    so_far.setdefault(update.choice, []).append(update)
                    if given.stream and update.token_ids:
                        await caller.send(await caller.built(update, _chunk, request))
                    if update.finish_reason:
                        await caller.send(await caller.built(join(so_far.pop(update.choice)), _complete, call))

    async def Abort(self, given: pb.AbortRequest, caller: Caller) -> pb.AbortResponse:
        self._service.abort(caller.tenant, abort_ids(given.request_ids))
        return pb.AbortResponse()

    async def FlushCache(self, given: common.FlushCacheRequest, caller: Caller) -> common.FlushCacheResponse:
        self._service.flush_cache(caller.tenant)
        return common.FlushCacheResponse(success=True)

    async def HealthCheck(self, given: pb.HealthCheckRequest, context: Context) -> pb.HealthCheckResponse:
        return pb.HealthCheckResponse(healthy=self._service.state == "ready", message=self._service.state)

    async def GetTokenizer(self, given: common.GetTokenizerRequest, caller: Caller) -> None:
        for chunk in await self._service.off_loop(caller.tenant, self._tokenizer_chunks):
            await caller.send(chunk)

    async def GetLoads(self, given: pb.GetLoadsRequest, caller: Caller) -> pb.GetLoadsResponse:
        if given.dp_rank:
            raise ValueError("dp_rank must be 0, since this server has one rank")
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
            eos_token_ids=sorted(instance.door.eos_token_ids),
            pad_token_id=instance.tokenizer.pad_token_id,
            bos_token_id=instance.tokenizer.bos_token_id,
            max_req_input_len=limits.max_model_len - 1,
            default_sampling_params_json=json.dumps(instance.sampling_defaults),
        )
