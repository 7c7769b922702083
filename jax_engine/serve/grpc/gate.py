"""What every RPC passes through: its key on the way in, and its error's status on the way out."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, NamedTuple, NoReturn, TypeVar

import grpc
from google.protobuf.message import DecodeError, Message

from jax_engine.core.updates import Update
from jax_engine.serve import errors
from jax_engine.serve.grpc.fields import refuse_unknown
from jax_engine.serve.keys import Keys
from jax_engine.serve.service import Service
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
    ValueError: grpc.StatusCode.INVALID_ARGUMENT,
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
_SCORES_BUILT_ON_THE_LOOP = 64
_UNKNOWN_BYTES_LISTED = 2**16  # Naming one unknown field lists them all, which takes seconds for millions.


class Caller(NamedTuple):
    """What an RPC that needs a key gets in place of its context."""

    service: Service
    tenant: str
    send: Callable[[Message], Awaitable[None]]

    async def built(self, update: Update, build: Callable[..., M], *arguments: Any) -> M:
        """`build(update, *arguments)`, off the loop if it has many logprobs: a long prompt's would stall others."""
        if len(update.scores) + len(update.prompt_scores or ()) > _SCORES_BUILT_ON_THE_LOOP:
            return await self.service.off_loop(self.tenant, partial(build, update, *arguments), refusable=False)
        return build(update, *arguments)


async def _fail(error: Exception, _: object, context: Context) -> NoReturn:
    code = next(code for kind, code in _STATUSES.items() if isinstance(error, kind))
    await context.abort(code, str(error).encode("ascii", "backslashreplace")[:_LONGEST_DETAILS].decode())


def _parse(handler: Any, data: bytes) -> Message:
    try:
        message = handler.request_deserializer(data)
    except DecodeError as error:  # The parser has its own bound on depth, and only these two fields can reach it.
        deep = f"its kv_transfer_params or ec_transfer_params is nested more than {MAX_DEPTH} deep"
        raise ValueError(f"the request is malformed, or {deep}: {error}") from error
    size = message.ByteSize()
    message.DiscardUnknownFields()
    if (unknown := size - message.ByteSize()) > _UNKNOWN_BYTES_LISTED:
        raise ValueError(f"the request has {unknown} bytes in fields that are not supported")
    if unknown:  # Those further in are found off the event loop.
        refuse_unknown(message := handler.request_deserializer(data))
    return message


async def _serve(handler: Any, service: Service, tenant: str, data: bytes, context: Context) -> Message | None:
    try:
        if dict(context.invocation_metadata() or ()).get("x-data-parallel-rank", "0") != "0":
            raise ValueError("x-data-parallel-rank must be 0, since this server has one rank")
        rpc = handler.unary_stream or handler.unary_unary
        return await rpc(_parse(handler, data), Caller(service, tenant, context.write))
    except tuple(_STATUSES) as error:
        await _fail(error, data, context)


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
        kind = grpc.unary_stream_rpc_method_handler if handler.unary_stream else grpc.unary_unary_rpc_method_handler
        return kind(partial(_serve, handler, self._service, tenant), response_serializer=handler.response_serializer)
