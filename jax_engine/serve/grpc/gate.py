"""What every RPC passes through: its key on the way in, and its error's status on the way out."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, NoReturn, TypeVar

import grpc
from google.protobuf.message import DecodeError, Message

from jax_engine.core.checks import InvalidRequestError
from jax_engine.core.updates import Update
from jax_engine.serve import errors
from jax_engine.serve.grpc.fields import refuse_unknown
from jax_engine.serve.keys import Keys
from jax_engine.serve.listening import BODY_SECONDS, UNREAD_SECONDS
from jax_engine.serve.quota import Ticket
from jax_engine.serve.service import SMALL_BODY_BYTES, Service
from jax_engine.serve.transfer import MAX_DEPTH

M = TypeVar("M", bound=Message)
Context = grpc.aio.ServicerContext[Any, Any]

# Probes send no key, and reflection shows only the schemas, which are public.
_OPEN_RPCS = (
    *(f"/grpc.health.v1.Health/{name}" for name in ("Check", "List", "Watch")),
    "/vllm.grpc.engine.VllmEngine/HealthCheck",
    "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo",
)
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
        if len(update.scores) + len(update.prompt_scores or ()) > _SCORES_BUILT_ON_THE_LOOP:
            return await self.service.off_loop(self.ticket, partial(build, update, *arguments), "large")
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


async def _request(handler: Any, caller: Caller, is_abort: bool) -> Message:
    """gRPC takes in a large message only once it is asked for, so until then the call holds little."""
    service, ticket, context = caller
    if dict(context.invocation_metadata() or ()).get(_RANK, "0") != "0":
        raise InvalidRequestError(_RANK, f"{_RANK} must be 0, since this server has one rank")
    try:
        async with asyncio.timeout(BODY_SECONDS):
            data = await context.read()
    except TimeoutError:
        data = None
    if not isinstance(data, bytes):
        raise InvalidRequestError(None, f"the call sent no request within {BODY_SECONDS} s")
    ticket.body_bytes = len(data)
    if len(data) > SMALL_BODY_BYTES:
        ticket.reserve(_PARSED_BYTES_A_BYTE * len(data))
        return await service.off_loop(ticket, partial(_parse, handler, data), "abort" if is_abort else "large")
    return _parse(handler, data)


async def _serve(handler: Any, is_abort: bool, service: Service, tenant: str, _: object, context: Context) -> Any:
    with service.ticket(tenant) as ticket:
        caller = Caller(service, ticket, context)
        try:
            rpc = handler.unary_stream or handler.unary_unary
            return await rpc(await _request(handler, caller, is_abort), caller)
        except Exception as error:
            if context.done():  # It was cancelled, which fails a read or a write.
                return None
            status = _status(error)
    return await context.abort(*status)


class Gate(grpc.aio.ServerInterceptor):
    def __init__(self, service: Service) -> None:
        self._service, secret = service, service.config.kv_transfer_secret
        self._peer_keys = Keys([secret] if secret else [], "kv_transfer_secret")  # With none, they are not served.

    async def intercept_service(self, continuation: Any, details: Any) -> Any:
        handler = await continuation(details)
        # Clients try RPCs to learn which a server has, so one that is not served is UNIMPLEMENTED, key or no key.
        if handler is None or details.method in _OPEN_RPCS:
            return handler
        keys = self._peer_keys if details.method.startswith(_PEER_RPCS) else self._service.keys
        try:
            tenant = keys.tenant(dict(details.invocation_metadata).get("authorization"))
        except errors.UnauthenticatedError as error:
            # This kind of handler suits any RPC, and answers without reading the request.
            return grpc.stream_stream_rpc_method_handler(partial(_fail, error))
        # As for a stream of requests, the handler reads the request itself.
        kind = grpc.stream_stream_rpc_method_handler if handler.unary_stream else grpc.stream_unary_rpc_method_handler
        serve = partial(_serve, handler, details.method.endswith("/Abort"), self._service, tenant)
        return kind(serve, response_serializer=handler.response_serializer)
