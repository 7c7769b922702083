"""The fields that request bodies share. Only their types are checked here; `RequestValidator` checks their ranges."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import BaseModel, Field, StrictInt, ValidationError, model_validator

from jax_engine.core.checks import InvalidRequestError
from jax_engine.core.pacing import pause
from jax_engine.core.request.sampling import SamplingParams
from jax_engine.core.request.structure import STRUCTURE_KINDS, StructuredOutputsParams
from jax_engine.serve.preprocessor import RawRequest
from jax_engine.serve.protocols.validation import as_refusal
from jax_engine.text.prompt import Prompt

T = TypeVar("T")

Json = dict[str, Any]
Items = Annotated[list[T], Field(fail_fast=True)]  # Otherwise a million bad items make a million errors.
TokenIds = Items[StrictInt]
Unsupported = Mapping[str, tuple[object, ...]]

# What to send in place of a refused field. Leaving the field out would lose what it asks for.
_REPLACEMENTS = {
    **{f"guided_{name}": f"structured_outputs.{name}" for name in (*STRUCTURE_KINDS, "whitespace_pattern")},
    "guided_decoding": "structured_outputs",
    "structural_tag": "structured_outputs.grammar",
    "lora_request": "the adapter's name as the model",
    **dict.fromkeys(("input_type", "instruction", "task"), "prompt_name, or put the instruction in the text"),
    **dict.fromkeys(("activation", "softmax"), "use_activation"),
    **dict.fromkeys(("max_tokens_per_query", "max_tokens_per_doc", "max_chunks_per_doc"), "truncate_prompt_tokens"),
    "mm_processor_kwargs": "the server's --mm-processor-kwargs",
    "multi_modal_data": "image_url parts in a chat, or content_parts in /inference/v1/generate",
    "features": "content_parts",
    "images": "image_url parts in the message's content",
    "file_id": "image_url, with a data URL",
    "functions": "tools",
    "function_call": "tool_choice, or tool_calls in a message",
    "chat_template": "the server's --chat-template",
    # Only /v1/responses and /v1/messages refuse these.
    "max_completion_tokens": "max_output_tokens in /v1/responses, or max_tokens in /v1/messages",
    "reasoning_effort": "reasoning.effort in /v1/responses, or output_config.effort in /v1/messages",
    "response_format": "text.format in /v1/responses, or output_config.format in /v1/messages",
    "tool_calls": "function_call items in /v1/responses, or tool_use blocks in /v1/messages",
}


class Body(BaseModel):
    """A JSON object from a caller. A null is unset, and an unknown field is ignored."""

    # Fields that would change the answer and that the server does not support, each with the values that leave it off.
    unsupported: ClassVar[Unsupported] = {}

    @classmethod
    def read(cls, fields: Json) -> Self:
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            raise as_refusal(error, fields) from None

    @model_validator(mode="before")
    @classmethod
    def _drop_unset(cls, fields: Any) -> Any:
        """Refuses unsupported fields, and drops nulls and unknown ones."""
        if not isinstance(fields, dict):
            return fields
        pause()
        for name, off_values in cls.unsupported.items():
            if fields.get(name) not in (None, *off_values):
                remedy = f"; use {_REPLACEMENTS[name]}" if name in _REPLACEMENTS else ""
                raise InvalidRequestError(name, f"{name} is not supported by this server{remedy}")
        return {name: fields[name] for name in fields.keys() & cls._names() if fields[name] is not None}

    @classmethod
    def _names(cls) -> list[str]:
        return [field.alias or name for name, field in cls.model_fields.items()]


class StructuredOutputs(Body):
    unsupported: ClassVar[Unsupported] = {"structural_tag": ()}

    json_: str | Json | None = Field(None, alias="json")
    regex: str | None = None
    choice: Items[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None
    disable_any_whitespace: bool = False
    disable_additional_properties: bool = False
    whitespace_pattern: str | None = None


class JsonSchema(Body):
    schema_: Json = Field(alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    def structure(self) -> Json | None:
        if self.type != "json_schema":
            return {"json_object": True} if self.type == "json_object" else None
        if self.json_schema is None:
            message = "response_format of type json_schema needs a json_schema that holds a schema"
            raise InvalidRequestError("response_format", message)
        return {"json": self.json_schema.schema_}


class SamplingFields(Body):
    """The fields of `SamplingParams` that every route spells alike. One left out takes the model's default."""

    unsupported: ClassVar[Unsupported] = {
        "best_of": (1,),
        "use_beam_search": (False,),
        "length_penalty": (1,),
        "watermarking": (False,),
        "spaces_between_special_tokens": (True,),
        "logits_processors": ([],),
        "logprob_token_ids": ([],),
        "repetition_detection": ({},),
        "thinking_token_budget": (-1,),
        "routed_experts_prompt_start": (0,),
        "structural_tag": (),
        **{name: (False,) for name in _REPLACEMENTS if name.startswith("guided_")},
    }

    n: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    max_tokens: int | None = None
    min_tokens: int | None = None
    prompt_logprobs: int | None = None
    logit_bias: Annotated[dict[int, float], Field(fail_fast=True)] | None = None
    stop: str | Items[str] | None = None
    stop_token_ids: TokenIds | None = None
    allowed_token_ids: TokenIds | None = None
    bad_words: Items[str] | None = None
    structured_outputs: StructuredOutputs | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None

    def params(self, defaults: Mapping[str, Any], **overrides: Any) -> SamplingParams:
        """`defaults` fill in what the caller left out, and the route's `overrides` overrule both."""
        sent = {name: getattr(self, name) for name in self.model_fields_set & SamplingFields.model_fields.keys()}
        if (structure := self.structure()) is not None:
            sent["structured_outputs"] = StructuredOutputsParams(**structure)
        return SamplingParams(**{**defaults, **sent, **overrides})

    def structure(self) -> Json | None:
        """The arguments of `StructuredOutputsParams`, if the caller constrains the answer."""
        return self.structured_outputs.model_dump(by_alias=True) if self.structured_outputs else None

    def structure_with(self, format: Json | None, field: str) -> Json | None:
        """The structure, where the protocol's own `field` may give it. `structured_outputs` may add options to that."""
        structure = SamplingFields.structure(self)
        if format is None:
            return structure
        if structure and any(map(structure.get, STRUCTURE_KINDS)):
            raise InvalidRequestError(field, f"{field} and structured_outputs cannot both give the answer's form")
        return (structure or {}) | format


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class CallFields(Body):
    """The fields of every route that runs the model, other than its prompt and its sampling parameters."""

    unsupported: ClassVar[Unsupported] = {
        "lora_request": (),
        "prompt_embeds": ([],),
        "multi_modal_data": ({},),
        "mm_processor_kwargs": ({},),
        "media_io_kwargs": ({},),
        "vllm_xargs": ({},),
        "return_token_offsets": (False,),
        "truncation_side": ("left",),
    }

    model: str | None = None
    stream: bool = False
    request_id: str | None = Field(None, max_length=1024)
    priority: int = 0
    cache_salt: str | None = None
    truncate_prompt_tokens: int | None = None

    def raw_request(self, prompt: Prompt, params: SamplingParams, **overrides: Any) -> RawRequest:
        """`overrides` are further fields of `RawRequest`."""
        return RawRequest(
            prompt=prompt,
            params=params,
            model=self.model,
            truncate_prompt_tokens=self.truncate_prompt_tokens,
            priority=self.priority,
            cache_salt=self.cache_salt,
            streamed=self.stream,
            **overrides,
        )


class ChoicesFields(CallFields):
    """The further fields of the routes whose reply is a list of `choices`."""

    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    kv_transfer_params: Json | None = None
    ec_transfer_params: Json | None = None

    def raw_request(self, prompt: Prompt, params: SamplingParams, **overrides: Any) -> RawRequest:
        return super().raw_request(prompt, params, kv_transfer_params=self.kv_transfer_params, **overrides)


class OpenAIFields(ChoicesFields, SamplingFields):
    """What completions and chat completions share."""

    unsupported: ClassVar[Unsupported] = {**CallFields.unsupported, **SamplingFields.unsupported}

    response_format: ResponseFormat | None = None
    return_tokens_as_token_ids: bool = False

    def structure(self) -> Json | None:
        format = self.response_format.structure() if self.response_format else None
        return self.structure_with(format, "response_format")
