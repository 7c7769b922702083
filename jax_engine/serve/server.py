"""The server's life cycle: listen, load and compile, serve, and drain."""

import asyncio
import ctypes
import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from jax_engine.api import lifecycle
from jax_engine.api.instance import ModelInstance
from jax_engine.core.config import EngineConfig
from jax_engine.serve.admin import Admin
from jax_engine.serve.config import ServerConfig
from jax_engine.serve.grpc.listener import GrpcListener
from jax_engine.serve.handover.page_store import PageStore
from jax_engine.serve.handover.transfer import Handover
from jax_engine.serve.http.app import make_app, make_metrics_app, with_outer_layers
from jax_engine.serve.http.listener import HttpListener
from jax_engine.serve.listening import check_certificate, connection_limits
from jax_engine.serve.service import Service

logger = logging.getLogger(__name__)

T = TypeVar("T")

_SECONDS_BETWEEN_LOGS = 10
_SECONDS_BETWEEN_TRIMS = 5


def load_instance(engine: EngineConfig, config: ServerConfig) -> ModelInstance:
    """Loads the model and compiles every step, so that no request waits for a compilation."""
    by_key = config.prefix_cache_scope == "key" if config.prefix_cache_scope else bool(config.api_key)
    instance = ModelInstance(engine, "key" if by_key else "salt", warm_up=True)
    if config.kv_transfer_secret and instance.pooler:
        raise ValueError("kv_transfer_secret is for a model that generates, and this one gives embeddings or scores")
    if config.ec_transfer_config and not instance.limits.images:
        raise ValueError("ec_transfer_config is for a model that takes images, and this one takes only text")
    if config.admin_key and not engine.spans_hosts:
        lifecycle.compile_updates(instance)
    if instance.validator.cache_scope == "salt" and not instance.limits.is_bidirectional:
        logger.info(
            "Requests without a cache_salt share no cached prompts, since callers cannot be told apart. "
            "If they may all see each other's, pass --prefix-cache-scope key."
        )
    return instance


def _in_background(load: Callable[[], T]) -> asyncio.Future[T]:
    """Unlike an executor's, this thread does not hold up a process that is told to stop while it loads."""
    loaded: Future[T] = Future()
    loaded.set_running_or_notify_cancel()

    def work() -> None:
        try:
            loaded.set_result(load())
        except BaseException as error:
            loaded.set_exception(error)

    threading.Thread(target=work, name="jax-engine-load", daemon=True).start()
    return asyncio.wrap_future(loaded)


async def _return_freed_memory() -> None:
    """glibc keeps what large requests have freed, so resident memory would only ever rise. Other C libraries do not."""
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
    while trim:
        await asyncio.sleep(_SECONDS_BETWEEN_TRIMS)
        await asyncio.to_thread(trim, 0)


async def _first_of(*futures: asyncio.Future[Any]) -> None:
    await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)


class Server:
    """The service and its listeners.

    It listens before the model loads, so a port in use fails at once, and a probe can see that it is loading.
    """

    def __init__(self, config: ServerConfig, model: str) -> None:
        self.service = Service(config, model)
        admin = Admin(self.service)
        self.stopping = asyncio.Event()
        check_certificate(config)
        limits = connection_limits()
        self.http: HttpListener | None = None
        self.grpc: GrpcListener | None = None
        if config.http:
            connections = limits.http if config.grpc else limits.http + limits.grpc
            app = with_outer_layers(make_app(self.service, admin, connections), config)
            self.http = HttpListener(app, config, config.port, secure=True, connections=connections)
        self.metrics = None
        if config.metrics_port is not None:
            self.metrics = HttpListener(
                make_metrics_app(self.service), config, config.metrics_port, secure=False, connections=limits.metrics
            )
        if config.grpc:  # It comes last, since its default port gives way to the others.
            self.grpc = GrpcListener(self.service, admin, limits.grpc if config.http else limits.http + limits.grpc)
            self.service.on_pause.append(self.grpc.update_health)

    async def run(self, load: Callable[[], ModelInstance]) -> None:
        """Serves until `stopping` is set. Raises if the model cannot load or the engine dies."""
        listeners = [listener for listener in (self.grpc, self.http, self.metrics) if listener]
        await asyncio.gather(*(listener.start() for listener in listeners))
        stopped = asyncio.create_task(self.stopping.wait())
        try:
            loading = _in_background(lambda: self._with_page_store(load()))
            await _first_of(loading, stopped)
            if loading.done():
                await self._serve(*loading.result(), stopped)
        finally:
            stopped.cancel()
            await asyncio.gather(*(listener.stop() for listener in listeners))
            if self.service.handover:
                await self.service.handover.peers.close()

    def _with_page_store(self, instance: ModelInstance) -> tuple[ModelInstance, PageStore | None]:
        return instance, PageStore(instance) if self.service.config.kv_transfer_secret else None

    async def _serve(self, instance: ModelInstance, store: PageStore | None, stopped: asyncio.Task[bool]) -> None:
        service = self.service
        seconds = self.service.config.shutdown_timeout
        service.handover = Handover(store, service.config, service.metrics) if store else None
        service.start(instance)
        await self._update_health()
        logger.info("Ready: %s", self._addresses())
        broken = asyncio.create_task(service.broken.wait())
        background = [asyncio.create_task(_return_freed_memory())]
        if not service.config.disable_log_stats:
            background.append(asyncio.create_task(self._log_stats()))
        await _first_of(broken, stopped)
        for task in (broken, *background):
            task.cancel()
        if service.state != "broken":
            service.state = "stopping"
            logger.info("Stopping: running requests have %g s to finish", seconds)
        await self._update_health()
        await service.drain(seconds)
        await asyncio.to_thread(instance.engine.close)
        if instance.engine.failure:
            instance.engine.check_running()

    async def _update_health(self) -> None:
        if self.grpc:
            await self.grpc.update_health()

    def _addresses(self) -> str:
        grpc = f"gRPC on {self.grpc.address}" if self.grpc else ""
        http = f"HTTP on {self.http.url}" if self.http else ""
        metrics = f", metrics on {self.metrics.url}/metrics" if self.metrics else ""
        return " and ".join(filter(None, (grpc, http))) + metrics

    async def _log_stats(self) -> None:
        """Logs the throughput and the load at intervals, unless the server is idle."""
        metrics = self.service.metrics
        while True:
            prompt_before = metrics.prompt_tokens
            generated_before = metrics.generated_tokens
            await asyncio.sleep(_SECONDS_BETWEEN_LOGS)
            prompt_tokens = metrics.prompt_tokens - prompt_before
            generated_tokens = metrics.generated_tokens - generated_before
            stats = metrics.scheduler_stats()
            if prompt_tokens or generated_tokens or stats.running:
                logger.info(
                    "%.1f prompt and %.1f generated tokens/s; %d running, %d waiting; KV pool %.1f%% full",
                    prompt_tokens / _SECONDS_BETWEEN_LOGS,
                    generated_tokens / _SECONDS_BETWEEN_LOGS,
                    stats.running,
                    stats.waiting,
                    100 * stats.kv_cache_usage,
                )
