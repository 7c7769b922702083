"""Serves vllm.Inference, the generating half of the protocol of vLLM's Rust front end."""

from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from dataclasses import replace
from itertools import chain

from google.protobuf.struct_pb2 import Struct, Value

from jax_engine.core.checks import InvalidRequestError
from jax_engine.core.pacing import pause
from jax_engine.core.request.sampling import SamplingParams
from jax_engine.core.request.types import Request
from jax_engine.core.updates import TokenLogprobs, Update
from jax_engine.serve.call import Call
from jax_engine.serve.generated import vllm_inference_pb2 as pb
from jax_engine.serve.grpc.fields import (
    image_part,
    optional,
    refuse_unsupported,
    renaming_error_fields,
    structured_outputs,
)
from jax_engine.serve.grpc.interceptor import Caller
from jax_engine.serve.images import ImageFields
from jax_engine.serve.preprocessor import RawRequest
from jax_engine.serve.service import Service

_MAX_STRUCT_BYTES = 2**18  # It holds 20,000 page ids. Each value of a Struct is slow to reach from Python.
# Each has the one value that leaves its feature off.
_UNSUPPORTED = {
    **dict.fromkeys(("features", "bad_words_token_ids", "structural_tag")),
    **dict.fromkeys(("kv_hints", "engine_reasoning_gate", "media_io_kwargs"), b""),
    "thinking_token_budget": -1,
}
# This protocol's names for the fields that the validator's errors name.
_FIELD_NAMES = {
    "max_tokens": "max_new_tokens",
    "min_tokens": "min_new_tokens",
    "stop": "stop_strings",
    "logprobs": "output_candidates.top_n",
    "prompt_logprobs": "prompt_candidates.top_n",
    "structured_outputs": "structured_output",
    **{f"structured_outputs.{kind}": kind for kind in ("json", "regex", "choice", "grammar")},
}
_FINISH_REASONS = {"length": pb.FinishInfo.LENGTH, "stop": pb.FinishInfo.STOP, "abort": pb.FinishInfo.ABORTED}
_FIRST_PROMPT_LOGPROBS = TokenLogprobs(token=0, logprob=0, rank=0, top=())  # Nothing predicts that token.


def _json(value: Value) -> object:
    """Unlike the library's conversion, it leaves numbers that are not finite for the validator to name."""
    match kind := value.WhichOneof("kind"):
        case None | "null_value":
            return None
        case "struct_value":
            return _json_object(value.struct_value)
        case "list_value":
            return list(map(_json, value.list_value.values))
    return getattr(value, kind)


def _json_object(struct: Struct) -> dict[str, object]:
    """Protobuf's parser has bounded its depth."""
    return {key: _json(value) for key, value in struct.fields.items()}


def _candidates(name: str, candidates: pb.CandidateTokens) -> int:
    if candidates.all or candidates.token_ids.ids:
        field = f"{name}.{candidates.WhichOneof('select')}"
        raise InvalidRequestError(field, f"{field} is not supported; use top_n")
    return candidates.top_n


def _sampling_params(message: pb.GenerateRequest, defaults: SamplingParams) -> SamplingParams:
    sampling = message.sampling
    decoding = message.decoding
    stopping = message.stopping
    options = message.response
    if sampling.num_sequences > 1:
        raise InvalidRequestError("num_sequences", "num_sequences above 1 is not supported")
    if decoding.HasField("structured_output") and (older_field := decoding.WhichOneof("kind")):
        raise InvalidRequestError("structured_output", f"structured_output and {older_field} cannot both be set")
    return SamplingParams(
        temperature=message.temperature,
        top_k=optional(sampling, "top_k", defaults.top_k),
        top_p=optional(sampling, "top_p", defaults.top_p),
        min_p=optional(sampling, "min_p", defaults.min_p),
        seed=optional(sampling, "seed"),
        presence_penalty=decoding.presence_penalty or defaults.presence_penalty,
        frequency_penalty=decoding.frequency_penalty or defaults.frequency_penalty,
        repetition_penalty=decoding.repetition_penalty or defaults.repetition_penalty,
        logit_bias=decoding.logit_bias,
        allowed_token_ids=decoding.allowed_token_ids or None,
        structured_outputs=structured_outputs(optional(decoding, "structured_output", decoding), "kind"),
        max_tokens=stopping.max_new_tokens or defaults.max_tokens,
        min_tokens=stopping.min_new_tokens,
        stop_token_ids=stopping.stop_token_ids,
        stop=stopping.stop_strings,
        include_stop_str_in_output=stopping.include_stop_strings,
        ignore_eos=stopping.ignore_eos,
        logprobs=_candidates("output_candidates", options.output_candidates) if options.output_logprobs else None,
        prompt_logprobs=_candidates("prompt_candidates", options.prompt_candidates)
        if options.prompt_logprobs
        else None,
        detokenize=optional(options, "output_text", True) or bool(stopping.stop_strings),
        skip_special_tokens=optional(options, "skip_special_tokens", True),
    )


def _images(message: pb.GenerateRequest) -> ImageFields:
    """It is the first to read a request, so it refuses what is unsupported."""
    # Their sizes are checked first, since `refuse_unsupported` would be slow on a large one.
    for name in ("kv_transfer_params", "ec_transfer_params"):
        if getattr(message.kv, name).ByteSize() > _MAX_STRUCT_BYTES:
            raise InvalidRequestError(name, f"{name} may take at most {_MAX_STRUCT_BYTES} bytes")
    refuse_unsupported(message, _UNSUPPORTED)
    parts = []
    for index, item in enumerate(message.media):
        kind = item.WhichOneof("source")
        parts.append(image_part(item, kind and getattr(item, kind), f"media[{index}]", item.uuid or None))
    return ImageFields(parts, _json_object(message.kv.ec_transfer_params), returns_handles=True)


def _raw_request(message: pb.GenerateRequest, defaults: SamplingParams) -> RawRequest:
    if (field := message.WhichOneof("prompt")) is None:
        raise InvalidRequestError("prompt", "prompt is missing: set text or token_ids")
    return RawRequest(
        prompt=message.text if field == "text" else message.token_ids.ids,
        prompt_field=field,
        params=_sampling_params(message, defaults),
        model=message.lora_name or message.model,
        truncate_prompt_tokens=message.truncate_prompt_tokens or None,
        priority=message.priority,
        cache_salt=message.kv.cache_salt or None,
        bypass_cache=message.kv.bypass_prefix_cache,
        kv_transfer_params=_json_object(message.kv.kv_transfer_params),
    )


def _check_names(message: pb.GenerateRequest, service: Service) -> None:
    service.check_model(message.model)
    if message.lora_name:
        service.check_adapter(message.lora_name)
        if message.model not in ("", message.lora_name, *service.model_names):
            raise InvalidRequestError("lora_name", "model and lora_name name two adapters, and a request may have one")


def _add_logprobs(message: pb.PromptInfo | pb.SequenceOutput, positions: Iterable[TokenLogprobs]) -> None:
    for position in positions:
        pause()
        message.logprobs.append(position.logprob)
        message.ranks.append(position.rank)
        candidates = message.candidate_tokens.add().tokens
        for rank, (id, logprob) in enumerate(position.top, 1):
            candidates.add(id=id, logprob=logprob, rank=rank)


def _prompt_response(first: Update, request: Request, options: pb.ResponseOptions) -> pb.GenerateResponse:
    """The response that describes the prompt, which comes before any output."""
    response = pb.GenerateResponse()
    response.prompt_info.num_prompt_tokens = len(request.prompt)
    if options.prompt_token_ids:
        response.prompt_info.token_ids.extend(request.prompt)
    if first.prompt_logprobs is not None:
        _add_logprobs(response.prompt_info, chain([_FIRST_PROMPT_LOGPROBS], first.prompt_logprobs))
    return response


def _finish_info(last: Update, generated: int, call: Call) -> pb.FinishInfo:
    reason = _FINISH_REASONS[str(last.finish_reason)]
    info = pb.FinishInfo(num_output_tokens=generated, finish_reason=reason, num_cached_tokens=last.cached_tokens)
    if transfer := call.kv_transfer_params:
        info.kv_transfer_params.update(transfer)
    if handles := call.ec_transfer_params:
        info.ec_transfer_params.update(handles)
    if isinstance(last.stop_reason, str):
        info.stop_string = last.stop_reason
    elif last.stop_reason is not None:
        info.stop_token_id = last.stop_reason
    elif last.finish_reason == "stop" and last.token_ids:
        info.eos_token_id = last.token_ids[-1]
    return info


def _add_output(
    update: Update, generated: int, call: Call, options: pb.ResponseOptions, response: pb.GenerateResponse
) -> pb.GenerateResponse:
    """Adds an update to `response`. It runs for every token, so it fills the message in place to avoid a copy."""
    output = response.outputs
    output.num_tokens = len(update.token_ids)
    if update.text and optional(options, "output_text", True):
        output.text = update.text
    if options.output_token_ids:
        output.token_ids.extend(update.token_ids)
    _add_logprobs(output, update.logprobs)
    if update.finish_reason:
        output.finish_info.CopyFrom(_finish_info(update, generated, call))
    return response


def _whole_response(answer: Update, call: Call, options: pb.ResponseOptions) -> pb.GenerateResponse:
    return _add_output(
        answer, len(answer.token_ids), call, options, _prompt_response(answer, call.requests[0], options)
    )


class InferenceServicer:
    def __init__(self, service: Service) -> None:
        self._service = service

    @asynccontextmanager
    async def _call(self, message: pb.GenerateRequest, caller: Caller, is_streamed: bool) -> AsyncIterator[Call]:
        _check_names(message, self._service)
        defaults = replace(SamplingParams(max_tokens=None), **self._service.instance.sampling_defaults)
        with renaming_error_fields(_FIELD_NAMES):
            async with self._service.call(
                caller.ticket,
                message.request_id,
                lambda: [_raw_request(message, defaults)],
                lambda: _images(message),
                is_streamed,
            ) as call:
                yield call

    async def Generate(self, message: pb.GenerateRequest, caller: Caller) -> pb.GenerateResponse:
        async with self._call(message, caller, is_streamed=False) as call:
            ((answer,),) = await call.answers()
            return await caller.build_message(answer, _whole_response, call, message.response)

    async def GenerateStream(self, message: pb.GenerateRequest, caller: Caller) -> None:
        options = message.response
        generated = 0
        async with self._call(message, caller, is_streamed=True) as call:
            async for _, update in call.updates():
                if not generated:
                    await caller.send(await caller.build_message(update, _prompt_response, call.requests[0], options))
                generated += len(update.token_ids)
                await caller.send(
                    await caller.build_message(update, _add_output, generated, call, options, pb.GenerateResponse())
                )
