"""The gRPC port: its services, options and health."""

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from jax_engine.serve.generated import vllm_engine_pb2, vllm_engine_pb2_grpc
from jax_engine.serve.grpc_engine import EngineServicer
from jax_engine.serve.listening import MAX_REQUEST_BYTES, SECONDS_FOR_FINAL_MESSAGES, address, cannot_listen
from jax_engine.serve.service import Service

_ENGINE_SERVICE = vllm_engine_pb2.DESCRIPTOR.services_by_name["VllmEngine"].full_name
_READY_NAMES = ("", _ENGINE_SERVICE, "readiness")
_OPTIONS = [
    ("grpc.max_receive_message_length", MAX_REQUEST_BYTES),
    ("grpc.max_send_message_length", -1),
    ("grpc.so_reuseport", 0),  # A port that is taken is an error, not a silent split of the traffic.
    # Without these, a client's keepalives during a long call earn a GOAWAY that fails all of its calls.
    ("grpc.http2.max_ping_strikes", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 10_000),
    ("grpc.keepalive_permit_without_calls", 1),
]


class GrpcListener:
    def __init__(self, service: Service) -> None:
        config, self._service = service.config, service
        self._health = health.aio.HealthServicer()
        self._grpc = grpc.aio.server(options=_OPTIONS)
        vllm_engine_pb2_grpc.add_VllmEngineServicer_to_server(EngineServicer(service), self._grpc)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._grpc)
        reflection.enable_server_reflection([_ENGINE_SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME], self._grpc)
        try:
            self.address = address(config.host, self._grpc.add_insecure_port(address(config.host, config.grpc_port)))
        except RuntimeError as error:
            raise cannot_listen(config.host, config.grpc_port) from error

    async def start(self) -> None:
        await self.report()
        await self._grpc.start()

    async def report(self) -> None:
        """Call it when the service's state has changed."""
        state, statuses = self._service.state, health_pb2.HealthCheckResponse
        for name, serving in {"liveness": state != "broken", **dict.fromkeys(_READY_NAMES, state == "ready")}.items():
            await self._health.set(name, statuses.SERVING if serving else statuses.NOT_SERVING)

    async def stop(self) -> None:
        await self._grpc.stop(SECONDS_FOR_FINAL_MESSAGES)
