"""Serve a model over HTTP and gRPC."""

import argparse
import asyncio
import gc
import os
import signal
import sys
from typing import Any

from jax_engine.api.instance import ModelInstance, on_first_host, show_log
from jax_engine.cli.flags import add_engine_settings, add_settings, engine_config, passed_flags
from jax_engine.core.config import EngineConfig
from jax_engine.serve.config import ServerConfig

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_SWITCH_SECONDS = 0.001
_VARIABLES = {"api_key": "VLLM_API_KEY", "kv_transfer_secret": "JAX_ENGINE_KV_SECRET"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings(parser, ServerConfig, "server")
    add_engine_settings(parser)
    parser.add_argument("--grpc", action="store_true", help=argparse.SUPPRESS)  # vLLM needs it; here gRPC is always on.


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


def run(arguments: argparse.Namespace) -> None:
    settings: dict[str, Any] = {name: os.environ.get(variable) or None for name, variable in _VARIABLES.items()}
    settings |= passed_flags(arguments, ServerConfig)
    engine = engine_config(arguments)
    config = ServerConfig(**settings)
    if config.kv_transfer_secret:
        engine.require_one_host("--kv-transfer-secret")
    show_log()
    # After every system call, the engine and the event loop may wait this long for a busy thread to release the GIL.
    # Python's default is 5 ms.
    sys.setswitchinterval(_SWITCH_SECONDS)
    with on_first_host(engine):
        asyncio.run(_serve(engine, config))
