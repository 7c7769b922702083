"""What every RPC passes through: its key on the way in, and its error's status on the way out."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from typing import Any, NamedTuple, NoReturn, TypeVar

import grpc
from google.protobuf.message import DecodeError, Message

from jax_engine.core.checks import InvalidRequestError
from jax_engine.core.updates import Update
from jax_engine.serve import errors
from jax_engine.serve.grpc.fields import refuse_unknown
from jax_engine.serve.grpc.readers import Readers
from jax_engine.serve.handover.params import MAX_DEPTH
from jax_engine.serve.keys import Keys
from jax_engine.serve.listening import UNREAD_SECONDS
from jax_engine.serve.quota import Quota, Ticket
from jax_engine.serve.service import SMALL_BODY_BYTES, Service

M = TypeVar("M", bound=Message)
Context = grpc.aio.ServicerContext[Any, Any]

# Probes send no key, and reflection shows only the schemas, which are public.
_OPEN_RPCS = (
    *(f"/grpc.health.v1.Health/{name}" for name in ("Check", "List", "Watch")),
    "/vllm.grpc.engine.VllmEngine/HealthCheck",
    "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo",
)
_OPEN_MESSAGE_BYTES = 1024
_OPEN_STREAMS = 4096
# The seconds that a message may take to arrive while others wait. A probe often has only one second in all.
_PATIENCE = 5
_OPEN_PATIENCE = 0.5
_PEER_RPCS = "/jax_engine.Handover/"  # They take the workers' secret in place of an API key.
_STATUSES: dict[type[Exception], grpc.StatusCode] = {
    InvalidRequestError: grpc.StatusCode.INVALID_ARGUMENT,
    errors.UnauthenticatedError: grpc.StatusCode.UNAUTHENTICATED,
    errors.UnknownModelError: grpc.StatusCode.NOT_FOUND,
    errors.UnknownHandleError: grpc.StatusCode.NOT_FOUND,
    errors.MismatchError: grpc.StatusCode.FAILED_PRECONDITION,
    errors.QueueFullError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    errors.SlowReaderError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    errors.UnavailableError: grpc.StatusCode.UNAVAILABLE,
    errors.RequestFailedError: grpc.StatusCode.INTERNAL,
}
_LONGEST_DETAILS = 2000  # Escaping may triple it, and a client drops a status whose metadata is over 8 KiB.
_RANK = "x-data-parallel-rank"
_PARSED_BYTES_A_BYTE = 32
_SCORES_BUILT_ON_THE_LOOP = 64
_UNKNOWN_BYTES_LISTED = 2**16  # Naming one unknown field lists them all, which takes seconds for millions.


class Caller(NamedTuple):
    """What an RPC that needs a key gets in place of its context."""

    service: Service
    ticket: Ticket
    context: Context

    @property
    def tenant(self) -> str:
        return self.ticket.tenant

    async def send(self, message: Message) -> None:
        try:
            async with asyncio.timeout(UNREAD_SECONDS):
                await self.context.write(message)
        except TimeoutError:
            raise errors.SlowReaderError(f"the stream was left unread for {UNREAD_SECONDS} s") from None

    async def built(self, update: Update, build: Callable[..., M], *arguments: Any) -> M:
        """`build(update, *arguments)`, off the loop if it has many logprobs: a long prompt's would stall others."""
        if len(update.logprobs) + len(update.prompt_logprobs or ()) > _SCORES_BUILT_ON_THE_LOOP:
            return await self.service.off_loop(self.ticket, partial(build, update, *arguments), "reply")
        return build(update, *arguments)


def _escaped(text: str) -> str:
    return text[:_LONGEST_DETAILS].encode("ascii", "backslashreplace")[:_LONGEST_DETAILS].decode()


def _status(error: Exception) -> tuple[grpc.StatusCode, str, tuple[tuple[str, str], ...]]:
    """A code, a message and trailing metadata, for any exception."""
    told = error if isinstance(error, tuple(_STATUSES)) else errors.our_fault(error)
    errors.drop_frames(error)
    code = next(code for kind, code in _STATUSES.items() if isinstance(told, kind))
    field = told.field if isinstance(told, InvalidRequestError | errors.UnknownModelError) else None
    return code, _escaped(str(told)), (("param", field),) if field else ()


async def _fail(error: Exception, _: object, context: Context) -> NoReturn:
    await context.abort(*_status(error))


def _parse(handler: Any, data: bytes) -> Message:
    try:
        message = handler.request_deserializer(data)
    except DecodeError as error:  # The parser has its own bound on depth, and only these two fields can reach it.
        deep = f"its kv_transfer_params or ec_transfer_params is nested more than {MAX_DEPTH} deep"
        raise InvalidRequestError(None, f"the request is malformed, or {deep}: {error}") from error
    size = message.ByteSize()
    message.DiscardUnknownFields()
    if (unknown := size - message.ByteSize()) > _UNKNOWN_BYTES_LISTED:
        raise InvalidRequestError(None, f"the request has {unknown} bytes in fields that are not supported")
    if unknown:  # Those further in are found with the rest of the call's checks.
        refuse_unknown(message := handler.request_deserializer(data))
    return message


async def _request(handler: Any, caller: Caller, readers: Readers, is_abort: bool) -> Message:
    service, ticket, context = caller
    if dict(context.invocation_metadata() or ()).get(_RANK, "0") != "0":
        raise InvalidRequestError(_RANK, f"{_RANK} must be 0, since this server has one rank")
    if (data := await readers.read(context)) is None:
        raise InvalidRequestError(None, "the call sent no request")
    ticket.body_bytes = len(data)
    if len(data) > SMALL_BODY_BYTES:
        ticket.reserve(_PARSED_BYTES_A_BYTE * len(data))
        return await service.off_loop(ticket, partial(_parse, handler, data), "abort" if is_abort else "large")
    return _parse(handler, data)


async def _open_requests(handler: Any, readers: Readers, context: Context) -> AsyncIterator[Message]:
    while (data := await readers.read(context)) is not None:
        if len(data) > _OPEN_MESSAGE_BYTES:
            raise InvalidRequestError(None, f"a request with no key may have at most {_OPEN_MESSAGE_BYTES} bytes")
        yield _parse(handler, data)


class Gate(grpc.aio.ServerInterceptor):
    """Its handlers read their own requests, as for a stream of them, so that gRPC does not take in all at once."""

    def __init__(self, service: Service) -> None:
        self._service, secret = service, service.config.kv_transfer_secret
        self._peer_keys = Keys([secret] if secret else [], "kv_transfer_secret")  # With none, they are not served.
        self._readers: dict[tuple[str, bool], Readers] = defaultdict(partial(Readers, _PATIENCE))
        self._open_readers = {method: Readers(_OPEN_PATIENCE) for method in _OPEN_RPCS}
        self._open_streams = Quota(_OPEN_STREAMS, 1, f"{_OPEN_STREAMS} streams with no key are open")

    async def intercept_service(self, continuation: Any, details: Any) -> Any:
        handler = await continuation(details)
        # Clients try RPCs to learn which a server has, so one that is not served is UNIMPLEMENTED, key or no key.
        if handler is None:
            return None
        if details.method in _OPEN_RPCS:
            serve = partial(self._serve_open, handler, self._open_readers[details.method])
        else:
            keys = self._peer_keys if details.method.startswith(_PEER_RPCS) else self._service.keys
            try:
                tenant = keys.tenant(dict(details.invocation_metadata).get("authorization"))
            except errors.UnauthenticatedError as error:
                # This kind of handler suits any RPC, and answers without reading the request.
                return grpc.stream_stream_rpc_method_handler(partial(_fail, error))
            serve = partial(self._serve, handler, tenant, details.method.endswith("/Abort"))
        kind = grpc.stream_unary_rpc_method_handler if handler.unary_unary else grpc.stream_stream_rpc_method_handler
        return kind(partial(_with_status, serve), response_serializer=handler.response_serializer)

    async def _serve(self, handler: Any, tenant: str, is_abort: bool, context: Context) -> Any:
        with self._service.ticket(tenant) as ticket:
            caller = Caller(self._service, ticket, context)
            request = await _request(handler, caller, self._readers[tenant, is_abort], is_abort)
            return await (handler.unary_stream or handler.unary_unary)(request, caller)

    async def _serve_open(self, handler: Any, readers: Readers, context: Context) -> Any:
        with self._service.ticket("") as ticket:
            if handler.response_streaming:
                ticket.take(self._open_streams)
            requests = _open_requests(handler, readers, context)
            if handler.stream_stream:
                async for response in handler.stream_stream(requests, context):
                    await Caller(self._service, ticket, context).send(response)
                return None
            if (request := await anext(requests, None)) is None:
                raise InvalidRequestError(None, "the call sent no request")
            return await (handler.unary_stream or handler.unary_unary)(request, context)


async def _with_status(serve: Callable[[Context], Awaitable[Any]], _: object, context: Context) -> Any:
    try:
        return await serve(context)
    except Exception as error:
        if context.done() or isinstance(error, grpc.aio.InternalError):  # The caller left during a read or a write.
            return None
        status = _status(error)
    return await context.abort(*status)
