"""Serve a model over gRPC."""

import argparse
import asyncio
import logging
import os
import signal
from functools import partial

from jax_engine.cli.flags import add_engine_settings, add_settings, engine_config, given
from jax_engine.core.config import EngineConfig
from jax_engine.instance import Instance, show_log
from jax_engine.serve.config import ServerConfig

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings(parser, ServerConfig, "server")
    add_engine_settings(parser)


async def _serve(engine: EngineConfig, config: ServerConfig) -> None:
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # gRPC would log, at length, the errors that we report.
    from jax_engine.serve.server import Server  # The other commands need not wait for gRPC to import.

    server = Server(config, engine.model)
    loop = asyncio.get_running_loop()

    def stop(number: int) -> None:
        server.stopping.set()
        signal.signal(number, signal.SIG_DFL)  # A second signal does not wait for the drain.

    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, stop, number)
    await server.run(partial(Instance, engine, "salt" if config.prefix_cache_scope == "salt" else "key", warm_up=True))
    if server.service.state == "starting":
        os._exit(0)  # JAX cannot be shut down under a thread that is still loading.


def run(arguments: argparse.Namespace) -> None:
    if os.environ.get("VLLM_API_KEY"):
        raise ValueError("VLLM_API_KEY is set, but API keys are not supported; unset it to start an open server")
    engine, config = engine_config(arguments), ServerConfig(**given(arguments, ServerConfig))
    show_log()
    if engine.enable_prefix_caching and config.prefix_cache_scope == "salt":
        logger.info(
            "Requests without a cache_salt share no cached prompts, since callers cannot be told apart. "
            "If they may all see each other's, pass --prefix-cache-scope key."
        )
    asyncio.run(_serve(engine, config))
