"""Every HTTP route. A route's docstring is its description in the OpenAPI schema."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Request, Response
from pydantic import Field

from jax_engine.serve.errors import UnavailableError
from jax_engine.serve.http.generation import Generation
from jax_engine.serve.http.reading import SLACK, read
from jax_engine.serve.http.replies import LongReply, reply
from jax_engine.serve.http.schema import Schema
from jax_engine.serve.protocols.bodies import Body, Items, Json
from jax_engine.serve.protocols.openai.chat import Chat
from jax_engine.serve.protocols.openai.completions import Completion
from jax_engine.serve.protocols.translation import Translation
from jax_engine.serve.protocols.vllm import tokens
from jax_engine.serve.protocols.vllm.generate import Generate
from jax_engine.serve.service import Service

MAX_ABORTED_IDS = 16384
METRICS_TYPE = "text/plain; version=0.0.4"

router, metrics_router, schema = APIRouter(), APIRouter(), Schema()


class AbortBody(Body):
    """Each is the `request_id` that a request was given, or the `id` of its response."""

    request_ids: Annotated[Items[str], Field(max_length=MAX_ABORTED_IDS)]


def _service(request: Request) -> Service:
    return request.app.state.service


def _long_reply(request: Request, build: Callable[[], Json]) -> Response:
    return LongReply(build, partial(_service(request).off_loop, request.state.ticket, kind="reply"))


async def _generation(request: Request, kind: type[Translation[Any]] | None) -> Response:
    """Without a `kind`, the body tells whether it is a chat."""

    def translate(fields: Json) -> Translation[Any]:
        chosen: type[Translation[Any]] = kind or (Completion if fields.get("messages") is None else Chat)
        if fields.get("request_id") is None:
            fields["request_id"] = request.headers.get("x-request-id")
        return chosen(chosen.body_type.read(fields), _service(request))

    return Generation(await read(request, translate), request.state.ticket)


@router.post("/v1/completions", **schema.takes(Completion.body_type, streams=True))
async def completions(request: Request) -> Response:
    """Continues one prompt or several."""
    return await _generation(request, Completion)


@router.post("/v1/chat/completions", **schema.takes(Chat.body_type, streams=True))
async def chat_completions(request: Request) -> Response:
    """Answers a conversation."""
    return await _generation(request, Chat)


@router.post("/invocations", **schema.takes(Completion.body_type, Chat.body_type, streams=True))
async def invocations(request: Request) -> Response:
    """SageMaker's name for completions and chat completions."""
    return await _generation(request, None)


@router.post("/inference/v1/generate", **schema.takes(Generate.body_type, streams=True))
async def generate(request: Request) -> Response:
    """Token ids in, token ids out."""
    return await _generation(request, Generate)


@router.post("/inference/v1/abort_requests", **schema.takes(AbortBody))
async def abort_requests(request: Request) -> Response:
    """Ends those of the caller's own requests that have these ids. Other ids are ignored."""

    def labels(fields: Json) -> set[str]:
        ids = AbortBody.read(fields).request_ids
        return {id.removeprefix(kind.id_prefix) for id in ids for kind in (Completion, Chat, Generate)}

    _service(request).abort(request.state.ticket.tenant, await read(request, labels, is_abort=True))
    return reply({})


@router.post("/reset_prefix_cache")
async def reset_prefix_cache(request: Request) -> Response:
    """Forgets the caller's own cached prompts."""
    _service(request).flush_cache(request.state.ticket.tenant)
    return reply({"success": True})


@router.post("/tokenize", **schema.takes(tokens.TokenizeText, tokens.TokenizeChat))
async def tokenize(request: Request) -> Response:
    """The token ids of a text or a conversation."""

    def answer(fields: Json) -> Json:
        kind = tokens.TokenizeText if fields.get("messages") is None else tokens.TokenizeChat
        return tokens.tokenize(kind.read(fields), _service(request))

    body = await read(request, answer)
    return _long_reply(request, lambda: body)


@router.post("/detokenize", **schema.takes(tokens.DetokenizeBody))
async def detokenize(request: Request) -> Response:
    """The text of token ids, special tokens included."""
    text_of = partial(tokens.detokenize, service=_service(request))
    body = await read(request, lambda fields: text_of(tokens.DetokenizeBody.read(fields)))
    return _long_reply(request, lambda: body)


@router.get("/tokenizer_info")
async def tokenizer_info(request: Request) -> Response:
    """The special tokens and the chat template."""
    return reply(tokens.tokenizer_info(_service(request)))


@router.get("/v1/models")
async def models(request: Request) -> Response:
    """The names that the model is served under."""
    service = _service(request)
    card = {"object": "model", "created": request.app.state.created, "owned_by": "jax-engine", "parent": None}
    card |= {"root": service.instance.config.model, "max_model_len": service.instance.limits.max_model_len}
    return reply({"object": "list", "data": [{"id": name, **card} for name in service.names]})


@router.get("/health")
@router.get("/ping")
@router.post("/ping")
async def health(request: Request) -> Response:
    """200 when the server is ready, and 503 while it is starting, stopping or broken."""
    if (state := _service(request).state) != "ready":
        raise UnavailableError(f"the server is {state}")
    return reply({})


@router.get("/version")
async def version(request: Request) -> Response:
    """jax-engine's version."""
    return reply({"version": request.app.version})


@router.get("/openapi.json", include_in_schema=False)
async def openapi(request: Request) -> Response:
    request.state.ticket.take(request.app.state.connections, SLACK)
    return _long_reply(request, partial(schema.of, request.app))


@metrics_router.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
async def metrics(request: Request) -> Response:
    """Prometheus metrics, under vLLM's names: the overall load, and the caller's own requests."""
    service, ticket = _service(request), request.state.ticket
    ticket.take(request.app.state.connections, SLACK)
    text = await service.off_loop(ticket, service.metrics.writer(ticket.tenant), "reply")
    return Response(text, media_type=METRICS_TYPE)
