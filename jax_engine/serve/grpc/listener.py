"""The gRPC port: its services, options, TLS and health."""

import logging
from pathlib import Path

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from jax_engine.serve.admin import Admin
from jax_engine.serve.config import DEFAULT_GRPC_PORT, ServerConfig
from jax_engine.serve.generated.handover_pb2_grpc import add_HandoverServicer_to_server
from jax_engine.serve.generated.vllm_engine_pb2_grpc import add_VllmEngineServicer_to_server
from jax_engine.serve.generated.vllm_inference_pb2_grpc import (
    add_ControlServicer_to_server,
    add_InferenceServicer_to_server,
)
from jax_engine.serve.grpc.control import ControlServicer
from jax_engine.serve.grpc.engine import EngineServicer
from jax_engine.serve.grpc.handover import HandoverServicer
from jax_engine.serve.grpc.inference import InferenceServicer
from jax_engine.serve.grpc.interceptor import AuthInterceptor
from jax_engine.serve.listening import HEADER_SECONDS, SECONDS_FOR_FINAL_MESSAGES, address, cannot_listen
from jax_engine.serve.service import Service

logger = logging.getLogger(__name__)

# It holds a prompt of a million tokens. Parsing stalls every thread, and a message can grow thirtyfold in it.
MAX_MESSAGE_BYTES = 8 * 2**20
_SERVICES = ("vllm.grpc.engine.VllmEngine", "vllm.Inference", "vllm.Control")
_READY_NAMES = ("", *_SERVICES, "readiness")
_OPTIONS = [
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_send_message_length", -1),
    ("grpc.so_reuseport", 0),  # A port that is taken is an error, not a silent split of the traffic.
    # Without these, a client's keepalives during a long call earn a GOAWAY that fails all of its calls.
    ("grpc.http2.max_ping_strikes", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 10_000),
    ("grpc.keepalive_permit_without_calls", 1),
    # gRPC would cancel calls at random once a thousand wait for the event loop. The service's quotas decide instead.
    ("grpc.server.max_pending_requests", 2**16),
    ("grpc.server.max_pending_requests_hard_limit", 2**16),
    ("grpc.http2.bdp_probe", 0),  # It would let each call send megabytes before we ask for them.
    ("grpc.server_handshake_timeout_ms", 1000 * HEADER_SECONDS),
    ("grpc.max_connection_idle_ms", 300_000),  # A client reconnects by itself, and no call is lost.
]


def _bind(server: grpc.aio.Server, config: ServerConfig, port: int) -> int:
    wanted = address(config.host, port)
    try:
        if config.ssl_certfile is None:
            return server.add_insecure_port(wanted)
        key = Path(config.ssl_keyfile or config.ssl_certfile).read_bytes()
        certificate = Path(config.ssl_certfile).read_bytes()
        return server.add_secure_port(wanted, grpc.ssl_server_credentials([(key, certificate)]))
    except RuntimeError as error:
        raise cannot_listen(config.host, port) from error


def _listen(server: grpc.aio.Server, config: ServerConfig) -> int:
    """Returns the port. The default one may be taken by a second server, which was started only for its HTTP port."""
    if config.grpc_port is not None:
        return _bind(server, config, config.grpc_port)
    try:
        return _bind(server, config, DEFAULT_GRPC_PORT)
    except OSError:
        is_prefill_worker = config.kv_transfer_secret and not config.kv_transfer_peers
        if is_prefill_worker or not config.http:  # Its callers would look for it on the default port.
            raise
    port = _bind(server, config, 0)
    advice = "Choose one with --grpc-port, or pass --no-grpc."
    logger.warning("Port %d is in use, so gRPC listens on port %d. %s", DEFAULT_GRPC_PORT, port, advice)
    return port


class GrpcListener:
    def __init__(self, service: Service, admin: Admin, connections: int) -> None:
        config = service.config
        self._service = service
        self._health = health.aio.HealthServicer()
        options = [*_OPTIONS, ("grpc.max_allowed_incoming_connections", connections)]
        self._grpc = grpc.aio.server(interceptors=[AuthInterceptor(service)], options=options)
        add_VllmEngineServicer_to_server(EngineServicer(service), self._grpc)
        add_InferenceServicer_to_server(InferenceServicer(service), self._grpc)
        add_ControlServicer_to_server(ControlServicer(service, admin), self._grpc)
        if config.kv_transfer_secret:
            add_HandoverServicer_to_server(HandoverServicer(service), self._grpc)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._grpc)
        reflection.enable_server_reflection([*_SERVICES, health.SERVICE_NAME, reflection.SERVICE_NAME], self._grpc)
        self.address = address(config.host, _listen(self._grpc, config))

    async def start(self) -> None:
        await self.update_health()
        await self._grpc.start()

    async def update_health(self) -> None:
        """Sets the standard health service's statuses. Call it whenever the service's state changes."""
        state = self._service.status
        statuses = health_pb2.HealthCheckResponse
        is_serving = {"liveness": state != "broken", **dict.fromkeys(_READY_NAMES, state == "ready")}
        for name, serving in is_serving.items():
            await self._health.set(name, statuses.SERVING if serving else statuses.NOT_SERVING)

    async def stop(self) -> None:
        await self._grpc.stop(SECONDS_FOR_FINAL_MESSAGES)
