"""Serve a model over HTTP and gRPC."""

import argparse
import asyncio
import gc
import logging
import os
import signal
import sys
from collections.abc import Mapping
from typing import Any

from jax_engine.api.instance import ModelInstance, on_first_host
from jax_engine.cli.flags import add_server_settings, engine_config, passed_flags
from jax_engine.cli.parser import CommandParser
from jax_engine.core.config import EngineConfig
from jax_engine.serve.background_log import background_log
from jax_engine.serve.config import DEFAULT_GRPC_PORT, ServerConfig

logger = logging.getLogger(__name__)

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_SWITCH_SECONDS = 0.001
_VARIABLES = {
    "api_key": "VLLM_API_KEY",
    "admin_key": "JAX_ENGINE_ADMIN_KEY",
    "kv_transfer_secret": "JAX_ENGINE_KV_SECRET",
}


def add_arguments(parser: CommandParser) -> None:
    add_server_settings(parser, "server")


async def _serve(engine: EngineConfig, config: ServerConfig) -> None:
    from jax_engine.serve.server import Server, load_instance  # The other commands need not wait for gRPC to import.

    server = Server(config, engine.model)
    loop = asyncio.get_running_loop()

    def stop() -> None:
        server.stopping.set()
        for number in _STOP_SIGNALS:
            signal.signal(number, signal.SIG_DFL)  # A second signal does not wait for the drain.

    for number in _STOP_SIGNALS:
        loop.add_signal_handler(number, stop)

    def load() -> ModelInstance:
        instance = load_instance(engine, config)
        gc.freeze()  # Otherwise each full collection would stop every thread to walk all of JAX's objects.
        return instance

    await server.run(load)
    if server.service.state == "starting":
        os._exit(0)  # JAX cannot be shut down under a thread that is still loading.


def _grpc_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Gives --port to gRPC where it cannot be meant for HTTP. In vLLM, --grpc serves gRPC there in place of HTTP."""
    port = settings.get("port")
    if port is None or "grpc_port" in settings or settings.get("http"):
        return {}
    if "http" in settings or (settings.get("grpc") and port == DEFAULT_GRPC_PORT):
        return {"grpc_port": port, "http": False}
    if settings.get("grpc"):
        logger.warning(
            "--port %d is the HTTP port. To serve only gRPC there, as vLLM's --grpc does, add --no-http", port
        )
    return {}


def server_config(arguments: argparse.Namespace) -> ServerConfig:
    settings: dict[str, Any] = {name: os.environ.get(variable) or None for name, variable in _VARIABLES.items()}
    settings |= passed_flags(arguments, ServerConfig)
    return ServerConfig(**settings | _grpc_settings(settings))


def run(arguments: argparse.Namespace) -> None:
    engine = engine_config(arguments)
    config = server_config(arguments)
    if config.kv_transfer_secret:
        engine.require_one_host("--kv-transfer-secret")
    if arguments.ignored_flags:
        logger.info("These flags of vLLM change nothing here: %s", " ".join(arguments.ignored_flags))
    # After every system call, the engine and the event loop may wait this long for a busy thread to release the GIL.
    # Python's default is 5 ms.
    sys.setswitchinterval(_SWITCH_SECONDS)
    with on_first_host(engine), background_log(config):
        asyncio.run(_serve(engine, config))
