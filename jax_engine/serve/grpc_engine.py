"""Translates the vllm.grpc.engine protocol to and from the service."""

import json
import re
from collections.abc import Sequence
from typing import Any

import grpc
from google.protobuf.message import Message
from google.protobuf.unknown_fields import UnknownFieldSet

from jax_engine.core.request import Request
from jax_engine.core.sampling import SamplingParams
from jax_engine.core.structure import StructuredOutputsParams
from jax_engine.core.updates import Score, Update, join
from jax_engine.serve.asks import Ask
from jax_engine.serve.errors import RequestFailedError, SlowReaderError, UnavailableError
from jax_engine.serve.generated import vllm_engine_pb2 as pb
from jax_engine.serve.generated.vllm_engine_pb2_grpc import VllmEngineServicer
from jax_engine.serve.service import Service

Context = grpc.aio.ServicerContext[Any, Any]

_STATUSES: dict[type[Exception], grpc.StatusCode] = {
    ValueError: grpc.StatusCode.INVALID_ARGUMENT,
    SlowReaderError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    UnavailableError: grpc.StatusCode.UNAVAILABLE,
    RequestFailedError: grpc.StatusCode.INTERNAL,
}
_REFUSED_FIELDS = {
    *("kv_transfer_params", "kv_transfer_params_json", "mm_inputs", "media_refs", "extra_mm_inputs"),
    "data_parallel_rank",
}


def _refuse_unsupported(message: Message) -> None:
    for field, value in message.ListFields():
        if field.name in _REFUSED_FIELDS and value not in (0, b"", pb.KvTransferParams()):
            raise ValueError(f"{field.name} is not supported")
    if unknown := UnknownFieldSet(message):
        raise ValueError(f"field {unknown[0].field_number} of {message.DESCRIPTOR.name} is not supported")


def _optional(message: Message, name: str, default: Any = None) -> Any:
    return getattr(message, name) if message.HasField(name) else default


def _structured_outputs(given: pb.SamplingParams) -> StructuredOutputsParams | None:
    kind = given.WhichOneof("constraint")
    if kind is None or (kind == "json_object" and not given.json_object):
        return None
    value: Any = given.choice.choices if kind == "choice" else getattr(given, kind)
    return StructuredOutputsParams(**{kind.removesuffix("_schema"): value})


def _sampling_params(given: pb.SamplingParams) -> SamplingParams:
    return SamplingParams(
        n=given.n or 1,
        temperature=_optional(given, "temperature", 1.0),
        top_p=given.top_p or 1.0,
        top_k=given.top_k,
        min_p=given.min_p,
        presence_penalty=given.presence_penalty,
        frequency_penalty=given.frequency_penalty,
        repetition_penalty=given.repetition_penalty or 1.0,
        seed=_optional(given, "seed"),
        max_tokens=_optional(given, "max_tokens"),
        min_tokens=given.min_tokens,
        logprobs=_optional(given, "logprobs"),
        prompt_logprobs=_optional(given, "prompt_logprobs"),
        logit_bias=given.logit_bias,
        stop=given.stop,
        stop_token_ids=given.stop_token_ids,
        structured_outputs=_structured_outputs(given),
        ignore_eos=given.ignore_eos,
        include_stop_str_in_output=given.include_stop_str_in_output,
        detokenize=bool(given.stop),  # The protocol carries no text back.
        skip_special_tokens=given.skip_special_tokens,
    )


def _prompt(request: pb.GenerateRequest) -> str | Sequence[int]:
    if request.WhichOneof("input") is None:
        raise ValueError("input is missing: set text or tokenized")
    return request.text if request.HasField("text") else request.tokenized.input_ids


def _ask(call: pb.GenerateRequest) -> Ask:
    given = call.sampling_params
    for message in (call, given, call.tokenized):
        _refuse_unsupported(message)
    return Ask(
        prompt=_prompt(call),
        params=_sampling_params(given),
        prompt_field="text" if call.HasField("text") else "input_ids",
        truncate_prompt_tokens=_optional(given, "truncate_prompt_tokens"),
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


def _complete(request: Request, whole: Update) -> pb.GenerateComplete:
    fields = _shared_fields(request, whole)
    fields |= {"spec_draft_tokens": whole.drafted, "spec_accepted_tokens": whole.accepted}
    if whole.stop_reason is not None:
        fields["matched_stop_str" if isinstance(whole.stop_reason, str) else "matched_token_id"] = whole.stop_reason
    return pb.GenerateComplete(output_ids=whole.token_ids, finish_reason=whole.finish_reason, **fields)


class EngineServicer(VllmEngineServicer):
    def __init__(self, service: Service) -> None:
        self._service = service

    async def Generate(self, call: pb.GenerateRequest, context: Context) -> None:
        try:
            so_far: dict[int, list[Update]] = {}
            async with self._service.call("", call.request_id, lambda: [_ask(call)]) as served:
                (request,) = served.requests
                async for _, update in served.updates():
                    so_far.setdefault(update.choice, []).append(update)
                    if call.stream and update.token_ids:
                        chunk = pb.GenerateStreamChunk(token_ids=update.token_ids, **_shared_fields(request, update))
                        await context.write(pb.GenerateResponse(chunk=chunk))
                    if update.finish_reason:
                        whole = join(so_far.pop(update.choice))
                        await context.write(pb.GenerateResponse(complete=_complete(request, whole)))
        except tuple(_STATUSES) as error:
            details = re.sub(r"^structured_outputs\.json\b", "json_schema", str(error))  # The protocol's name for it.
            await context.abort(next(code for kind, code in _STATUSES.items() if isinstance(error, kind)), details)

    async def Abort(self, call: pb.AbortRequest, context: Context) -> pb.AbortResponse:
        self._service.abort("", call.request_ids)
        return pb.AbortResponse()

    async def HealthCheck(self, call: pb.HealthCheckRequest, context: Context) -> pb.HealthCheckResponse:
        return pb.HealthCheckResponse(healthy=self._service.state == "ready", message=self._service.state)

    async def GetModelInfo(self, call: pb.GetModelInfoRequest, context: Context) -> pb.GetModelInfoResponse:
        try:
            instance = self._service.instance
        except UnavailableError as error:
            await context.abort(grpc.StatusCode.UNAVAILABLE, str(error))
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
