"""The server's life: listen, load and compile, serve, drain."""

import asyncio
import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from jax_engine.core.config import EngineConfig
from jax_engine.instance import Instance
from jax_engine.serve.config import ServerConfig
from jax_engine.serve.generated import vllm_engine_pb2, vllm_engine_pb2_grpc
from jax_engine.serve.grpc_engine import EngineServicer
from jax_engine.serve.service import Service

logger = logging.getLogger(__name__)

MAX_REQUEST_BYTES = 32 * 2**20
_ENGINE_SERVICE = vllm_engine_pb2.DESCRIPTOR.services_by_name["VllmEngine"].full_name
_READY_NAMES = ("", _ENGINE_SERVICE, "readiness")
_SECONDS_FOR_FINAL_MESSAGES = 5
_OPTIONS = [
    ("grpc.max_receive_message_length", MAX_REQUEST_BYTES),
    ("grpc.max_send_message_length", -1),
    ("grpc.so_reuseport", 0),  # A port that is taken is an error, not a silent split of the traffic.
    # Without these, a client's keepalives during a long call earn a GOAWAY that fails all of its calls.
    ("grpc.http2.max_ping_strikes", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 10_000),
    ("grpc.keepalive_permit_without_calls", 1),
]


def load_instance(engine: EngineConfig, config: ServerConfig) -> Instance:
    """Loads the model and compiles every step, so that no request waits for a compilation."""
    instance = Instance(engine, "salt" if config.prefix_cache_scope == "salt" else "key", warm_up=True)
    if instance.door.cache_scope == "salt":
        logger.info(
            "Requests without a cache_salt share no cached prompts, since callers cannot be told apart. "
            "If they may all see each other's, pass --prefix-cache-scope key."
        )
    return instance


def _in_background(load: Callable[[], Instance]) -> asyncio.Future[Instance]:
    """Unlike an executor's, this thread does not hold up a process that is told to stop while it loads."""
    loaded: Future[Instance] = Future()
    loaded.set_running_or_notify_cancel()

    def work() -> None:
        try:
            loaded.set_result(load())
        except BaseException as error:
            loaded.set_exception(error)

    threading.Thread(target=work, name="jax-engine-load", daemon=True).start()
    return asyncio.wrap_future(loaded)


async def _first_of(*futures: asyncio.Future[Any]) -> None:
    await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)


class Server:
    """It listens from the start, so that a taken port fails at once and probes can tell loading from dead."""

    def __init__(self, config: ServerConfig, model_name: str) -> None:
        self.service = Service()
        self.stopping = asyncio.Event()
        self._config = config
        self._health = health.aio.HealthServicer()
        self._grpc = grpc.aio.server(options=_OPTIONS)
        servicer = EngineServicer(self.service, config.served_model_name or model_name)
        vllm_engine_pb2_grpc.add_VllmEngineServicer_to_server(servicer, self._grpc)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._grpc)
        reflection.enable_server_reflection([_ENGINE_SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME], self._grpc)
        host = f"[{config.host.strip('[]')}]" if ":" in config.host else config.host
        try:
            self.address = f"{host}:{self._grpc.add_insecure_port(f'{host}:{config.grpc_port}')}"
        except RuntimeError as error:
            reason = "the port is in use or reserved, or the host is not an address of this machine"
            raise OSError(f"cannot listen on {host}:{config.grpc_port}: {reason}") from error

    async def run(self, load: Callable[[], Instance]) -> None:
        """Serves until `stopping` is set. Raises if the model cannot load or the engine dies."""
        await self._report(("liveness",), True)
        await self._report(_READY_NAMES, False)
        await self._grpc.start()
        stopped = asyncio.create_task(self.stopping.wait())
        try:
            loading = _in_background(load)
            await _first_of(loading, stopped)
            if loading.done():
                await self._serve(loading.result(), stopped)
        finally:
            stopped.cancel()
            await self._grpc.stop(_SECONDS_FOR_FINAL_MESSAGES)

    async def _serve(self, instance: Instance, stopped: asyncio.Task[bool]) -> None:
        self.service.start(instance)
        await self._report(_READY_NAMES, True)
        logger.info("Ready: gRPC on %s", self.address)
        broken = asyncio.create_task(self.service.broken.wait())
        await _first_of(broken, stopped)
        await self._report(_READY_NAMES, False)
        if broken.done():
            await self._report(("liveness",), False)
        else:
            broken.cancel()
            logger.info("Stopping: running requests have %g s to finish", self._config.shutdown_timeout)
        await self.service.drain(self._config.shutdown_timeout)
        await asyncio.to_thread(instance.engine.close)
        if instance.engine.failure:
            instance.engine.check_running()

    async def _report(self, names: tuple[str, ...], serving: bool) -> None:
        statuses = health_pb2.HealthCheckResponse
        for name in names:
            await self._health.set(name, statuses.SERVING if serving else statuses.NOT_SERVING)
