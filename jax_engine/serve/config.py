"""The server's settings, beside the engine's."""

from dataclasses import dataclass
from functools import partial

from jax_engine.core import checks
from jax_engine.core.config import Settings, between, one_of, setting


@dataclass(frozen=True)
class ServerConfig(Settings):
    host: str = setting("127.0.0.1", "the address to listen on", str)
    grpc_port: int = setting(50051, "the gRPC port; 0 takes a free one", int, between(0, 65535))
    served_model_name: str | None = setting(None, "the name that clients are told, if not the model's", str)
    prefix_cache_scope: str = setting(
        "salt",
        "who shares cached prompts: salt, only requests with the same cache_salt; key, all callers",
        str,
        one_of("salt", "key"),
    )
    shutdown_timeout: float = setting(
        30.0,
        "the seconds that running requests get to finish after SIGTERM",
        float,
        partial(checks.number, lowest=0, highest=86400),
    )
