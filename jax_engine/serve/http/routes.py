"""The HTTP routes, other than the admin's. A route's docstring is its description in the OpenAPI schema."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Request, Response
from pydantic import Field

from jax_engine.serve.http.generation import GenerationResponse
from jax_engine.serve.http.reading import CONTROL_SLACK, read_body, while_connected
from jax_engine.serve.http.replies import LongJsonResponse, reply
from jax_engine.serve.http.schema import OpenApiSchema
from jax_engine.serve.protocols import models
from jax_engine.serve.protocols.anthropic.body import CountTokensBody
from jax_engine.serve.protocols.anthropic.messages import MessagesHandler, count_tokens
from jax_engine.serve.protocols.bodies import Body, Items, Json
from jax_engine.serve.protocols.handler import RouteHandler
from jax_engine.serve.protocols.openai.chat import ChatCompletionHandler
from jax_engine.serve.protocols.openai.completions import CompletionHandler
from jax_engine.serve.protocols.openai.embeddings import EmbeddingHandler
from jax_engine.serve.protocols.openai.responses import ResponsesHandler
from jax_engine.serve.protocols.vllm import tokens
from jax_engine.serve.protocols.vllm.generate import TokenGenerationHandler
from jax_engine.serve.protocols.vllm.scores import RerankHandler, ScoreHandler
from jax_engine.serve.service import Service

MAX_ABORTED_IDS = 16384
METRICS_TYPE = "text/plain; version=0.0.4"
_MODEL_ID = {"name": "id", "in": "path", "required": True, "schema": {"type": "string"}}

router = APIRouter()
metrics_router = APIRouter()
schema = OpenApiSchema()


class AbortBody(Body):
    """Each is the `request_id` that a request was given, or the `id` of its response."""

    request_ids: Annotated[Items[str], Field(max_length=MAX_ABORTED_IDS)]


def _service(request: Request) -> Service:
    return request.app.state.service


def _post_at_every_path(handler_type: type[RouteHandler[Any]]) -> Callable[[Callable[..., Any]], None]:
    def add(route: Callable[..., Any]) -> None:
        for path in (handler_type.path, *handler_type.other_paths):
            router.post(path, **schema.takes(handler_type.body_type))(route)

    return add


def _long_reply(request: Request, build: Callable[[], Json]) -> Response:
    return LongJsonResponse(build, partial(_service(request).off_loop, request.state.ticket, kind="reply"))


def _handler_type_for(fields: Json, service: Service) -> type[RouteHandler[Any]]:
    """The route that a body is meant for, where the path does not say."""
    if not service.instance.limits.pools:
        return CompletionHandler if fields.get("messages") is None else ChatCompletionHandler
    if fields.get("query") is not None:
        return RerankHandler
    return ScoreHandler if fields.keys() & {"queries", "text_1", "data_1"} else EmbeddingHandler


async def _answer(request: Request, handler_type: type[RouteHandler[Any]] | None) -> Response:
    def make_handler(fields: Json) -> RouteHandler[Any]:
        chosen = handler_type or _handler_type_for(fields, _service(request))
        if fields.get("request_id") is None:
            fields["request_id"] = request.headers.get("x-request-id")
        return chosen(chosen.body_type.read(fields), _service(request))

    return GenerationResponse(await read_body(request, make_handler), request.state.ticket)


async def _count(request: Request, read: Callable[[Json], tokens.Counting]) -> Json:
    counting = await read_body(request, read)
    counted = _service(request).with_images(request.state.ticket, lambda: counting.images, counting.answer)
    body, _ = await while_connected(counted, request.receive)
    return body


@router.post("/v1/completions", **schema.takes(CompletionHandler.body_type, streams=True))
async def completions(request: Request) -> Response:
    """Continues one prompt or several."""
    return await _answer(request, CompletionHandler)


@router.post("/v1/chat/completions", **schema.takes(ChatCompletionHandler.body_type, streams=True))
async def chat_completions(request: Request) -> Response:
    """Answers a conversation."""
    return await _answer(request, ChatCompletionHandler)


@router.post("/v1/responses", **schema.takes(ResponsesHandler.body_type, streams=True))
async def responses(request: Request) -> Response:
    """Answers a conversation in OpenAI's Responses API. Nothing is stored."""
    return await _answer(request, ResponsesHandler)


@router.post("/v1/messages", **schema.takes(MessagesHandler.body_type, streams=True))
async def messages(request: Request) -> Response:
    """Answers a conversation in Anthropic's Messages API."""
    return await _answer(request, MessagesHandler)


@router.post("/v1/messages/count_tokens", **schema.takes(CountTokensBody))
async def count_message_tokens(request: Request) -> Response:
    """How many tokens the prompt of /v1/messages would have."""
    return reply(await _count(request, lambda fields: count_tokens(CountTokensBody.read(fields), _service(request))))


@router.post("/invocations", **schema.takes(CompletionHandler.body_type, ChatCompletionHandler.body_type, streams=True))
async def invocations(request: Request) -> Response:
    """SageMaker's name for completions and chat completions, or for embeddings, scores and reranking."""
    return await _answer(request, None)


@router.post("/inference/v1/generate", **schema.takes(TokenGenerationHandler.body_type, streams=True))
async def generate(request: Request) -> Response:
    """Token ids in, token ids out."""
    return await _answer(request, TokenGenerationHandler)


@router.post("/v1/embeddings", **schema.takes(EmbeddingHandler.body_type))
async def embeddings(request: Request) -> Response:
    """A vector for each text."""
    return await _answer(request, EmbeddingHandler)


@_post_at_every_path(RerankHandler)
async def rerank(request: Request) -> Response:
    """Sorts documents by how well they answer a query."""
    return await _answer(request, RerankHandler)


@_post_at_every_path(ScoreHandler)
async def score(request: Request) -> Response:
    """A number for each pair of texts: a cross-encoder's score, or the cosine of their embeddings."""
    return await _answer(request, ScoreHandler)


@router.post("/inference/v1/abort_requests", **schema.takes(AbortBody))
async def abort_requests(request: Request) -> Response:
    """Ends those of the caller's own requests that have these ids. Other ids are ignored."""

    def labels(fields: Json) -> set[str]:
        ids = AbortBody.read(fields).request_ids
        handlers = (CompletionHandler, ChatCompletionHandler, ResponsesHandler, MessagesHandler, TokenGenerationHandler)
        return {id.removeprefix(handler.id_prefix) for id in ids for handler in handlers}

    _service(request).abort(request.state.ticket.tenant, await read_body(request, labels, is_abort=True))
    return reply({})


@router.post("/reset_prefix_cache")
async def reset_prefix_cache(request: Request) -> Response:
    """Forgets the caller's own cached prompts."""
    _service(request).flush_cache(request.state.ticket.tenant)
    return reply({"success": True})


@router.post("/tokenize", **schema.takes(tokens.TokenizeText, tokens.TokenizeChat))
async def tokenize(request: Request) -> Response:
    """The token ids of a text or a conversation."""

    def read(fields: Json) -> tokens.Counting:
        body_type = tokens.TokenizeText if fields.get("messages") is None else tokens.TokenizeChat
        return tokens.tokenize(body_type.read(fields), _service(request))

    body = await _count(request, read)
    return _long_reply(request, lambda: body)


@router.post("/detokenize", **schema.takes(tokens.DetokenizeBody))
async def detokenize(request: Request) -> Response:
    """The text of token ids, special tokens included."""
    text_of = partial(tokens.detokenize, service=_service(request))
    body = await read_body(request, lambda fields: text_of(tokens.DetokenizeBody.read(fields)))
    return _long_reply(request, lambda: body)


@router.get("/tokenizer_info")
async def tokenizer_info(request: Request) -> Response:
    """The special tokens and the chat template."""
    return reply(tokens.tokenizer_info(_service(request)))


@router.get("/v1/models")
async def list_models(request: Request) -> Response:
    """The names that the model is served under, and those of the adapters."""
    return reply(models.model_list(_service(request), request.app.state.created))


@router.get("/v1/models/{id:path}", openapi_extra={"parameters": [_MODEL_ID]})
async def retrieve_model(request: Request) -> Response:
    """One served name, which may hold slashes."""
    service = _service(request)
    if not (name := request.path_params["id"]):
        return await list_models(request)
    return reply(models.model_card(name, service, request.app.state.created))


@router.get("/health")
@router.get("/ping")
@router.post("/ping")
async def health(request: Request) -> Response:
    """200 when the server is ready, and 503 while it is starting, asleep, stopping or broken."""
    _service(request).check_ready()
    return reply({})


@router.get("/version")
async def version(request: Request) -> Response:
    """jax-engine's version."""
    return reply({"version": request.app.version})


@router.get("/openapi.json", include_in_schema=False)
async def openapi(request: Request) -> Response:
    request.state.ticket.take(request.app.state.connections, CONTROL_SLACK)
    return _long_reply(request, partial(schema.document, request.app))


@metrics_router.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
async def metrics(request: Request) -> Response:
    """Prometheus metrics, under vLLM's names: the overall load, and the caller's own requests."""
    service = _service(request)
    ticket = request.state.ticket
    ticket.take(request.app.state.connections, CONTROL_SLACK)
    text = await service.off_loop(ticket, service.metrics.writer(ticket.tenant), "reply")
    return Response(text, media_type=METRICS_TYPE)
