"""The server's settings. The engine's are in `EngineConfig`."""

import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from jax_engine.core import checks
from jax_engine.core.config import log_level
from jax_engine.core.settings import Settings, between, one_of, setting
from jax_engine.text.chat import ChatSettings
from jax_engine.text.chat_template import load_template
from jax_engine.text.tools.formats import REASONING_PARSERS, TOOL_PARSERS


def _texts(name: str, value: Any) -> tuple[str, ...]:
    """The error never shows the value, which may be a key."""
    texts = (value,) if isinstance(value, str) else tuple(value)
    if not texts or not all(isinstance(text, str) and text.strip() == text != "" for text in texts):
        raise ValueError(f"{name} must be strings that are not empty and have no spaces around them")
    return texts


def _keys(name: str, value: Any) -> tuple[str, ...]:
    if not all(key.isascii() and key.isprintable() for key in _texts(name, value)):
        raise ValueError(f"{name} must be printable ASCII, or no header could carry it")
    return _texts(name, value)


def _origins(name: str, value: Any) -> tuple[str, ...]:
    """It also accepts one JSON list, which is how vLLM takes them."""
    texts = _texts(name, value)
    first = texts[0]
    if len(texts) > 1 or not first.startswith("["):
        return texts
    try:
        return _texts(name, json.loads(first))
    except json.JSONDecodeError as error:
        raise ValueError(f"{name} {checks.shown(first)} is not a JSON list: {error}") from None


def _file(name: str, value: Any) -> str:
    if not os.path.isfile(path := os.path.expanduser(value)):
        raise ValueError(f"{name} {checks.shown(value)} is not a file")
    return path


def _folder(name: str, value: Any) -> str:
    if not os.path.isdir(path := os.path.expanduser(value)):
        raise ValueError(f"{name} {checks.shown(value)} is not a folder")
    return os.path.abspath(path)


def _secret(name: str, value: Any) -> str:
    (secret,) = _keys(name, [value])
    if len(secret) < _SHORTEST_SECRET:
        raise ValueError(f"{name} must have at least {_SHORTEST_SECRET} characters")
    return secret


def _addresses(name: str, value: Any) -> tuple[str, ...]:
    for address in _texts(name, value):
        parts = re.fullmatch(r"([\w.-]+|\[[0-9a-fA-F:.]+\]):(\d{1,5})", address, re.ASCII)
        if not (parts and 0 < int(parts[2]) < 2**16):
            raise ValueError(f"{name} must each be a worker's HOST:GRPC_PORT, not {checks.shown(address)}")
    return _texts(name, value)


def _encoder_role(name: str, value: Any) -> dict[str, Any]:
    """The connector's name changes nothing, since there is one kind of hand-over."""
    if not isinstance(value, Mapping) or value.get("ec_role") not in ("ec_producer", "ec_consumer"):
        raise ValueError(f'{name} must be {{"ec_role": "ec_producer"}} or "ec_consumer", not {checks.shown(value)}')
    if others := value.keys() - {"ec_role", "ec_connector"}:
        raise ValueError(f"{name} cannot have {min(others)}; workers find each other by kv_transfer_peers")
    return dict(value)


def _root_path(name: str, value: Any) -> str | None:
    if not isinstance(value, str) or not re.fullmatch(r"[^\s?#]*", value) or "//" in value:
        raise ValueError(f"{name} must be the beginning of a URL's path, such as /llm, not {checks.shown(value)}")
    return f"/{value.strip('/')}" if value.strip("/") else None


def _reasoning_parser(name: str, value: Any) -> str | None:
    """vLLM has two more ways to leave it unset."""
    return None if value in ("", "none") else one_of(*REASONING_PARSERS)(name, value)


DEFAULT_GRPC_PORT = 50051
_SHORTEST_SECRET = 16
_PORT = between(0, 65535)


@dataclass(frozen=True, repr=False)
class ServerConfig(Settings):
    host: str = setting("127.0.0.1", "the address to listen on", str)
    port: int = setting(8000, "the HTTP port, or gRPC's with --no-http; 0 takes a free one", int, _PORT)
    grpc_port: int | None = setting(
        None,
        f"the gRPC port; 0 takes a free one; unset, {DEFAULT_GRPC_PORT}, or a free one if that is in use",
        int,
        _PORT,
    )
    http: bool = setting(True, "serve HTTP", bool)
    grpc: bool = setting(True, "serve gRPC", bool)
    root_path: str | None = setting(None, "the prefix of every path behind a proxy, stripped or not", str, _root_path)
    metrics_port: int | None = setting(None, "a port that serves only /metrics, with no key", int, _PORT)
    api_key: tuple[str, ...] | None = setting(None, "keys, each a tenant; unset, VLLM_API_KEY", list, _keys)
    admin_key: str | None = setting(
        None, "turns on sleep, weight updates and the loading of adapters; unset, JAX_ENGINE_ADMIN_KEY", str, _secret
    )
    admin_dir: str | None = setting(None, "the only folder from which admin calls may load files", str, _folder)
    ssl_certfile: str | None = setting(None, "a PEM certificate chain, which turns on TLS", str, _file)
    ssl_keyfile: str | None = setting(None, "its private key, if that is not in the same file", str, _file)
    allowed_origins: tuple[str, ...] | None = setting(None, "origins that browsers may call from", list, _origins)
    served_model_name: tuple[str, ...] | None = setting(
        None, "the names to answer to, if not the model's", list, _texts
    )
    chat_template: str | None = setting(None, "a Jinja template or its file, if not the model's", str, load_template)
    default_chat_template_kwargs: Mapping[str, Any] | None = setting(
        None, "the chat template's variables, as JSON; a request's own overrule them", json.loads
    )
    enable_auto_tool_choice: bool = setting(False, "accepted for vLLM's sake; automatic tool choice is always on", bool)
    tool_call_parser: str | None = setting(
        None, "the format of tool calls; unset, it is told from the chat template", str, one_of(*TOOL_PARSERS)
    )
    reasoning_parser: str | None = setting(
        None, "the format of reasoning; unset, it is told from the chat template", str, _reasoning_parser
    )
    max_num_queued_reqs: int = setting(4096, "the most sequences running or waiting, before a 429", int)
    max_queued_mib: int = setting(1024, "the memory that requests and their unsent answers may hold, before a 429", int)
    keep_alive_timeout: int = setting(75, "the seconds that an idle HTTP connection stays open between requests", int)
    prefix_cache_scope: str | None = setting(
        None,
        "who shares cached prompts: key, the callers of one key; salt, only those that also have the same cache_salt; "
        "unset, key if there are keys",
        str,
        one_of("salt", "key"),
    )
    shutdown_timeout: float = setting(
        30.0,
        "the seconds that running requests get to finish after SIGTERM",
        float,
        partial(checks.number, lowest=0, highest=86400),
    )
    kv_transfer_secret: str | None = setting(
        None, "turns on hand-overs between workers, which all share it; unset, JAX_ENGINE_KV_SECRET", str, _secret
    )
    kv_transfer_peers: tuple[str, ...] | None = setting(
        None, "the prefill and encoder workers to pull from, each as HOST:GRPC_PORT", list, _addresses
    )
    kv_transfer_ca_certs: str | None = setting(None, "PEM certificates to trust; turns on TLS to the peers", str, _file)
    kv_transfer_timeout: float = setting(
        60.0,
        "the seconds that a prompt's pages or an image's features are held, and that a request waits to pull them",
        float,
        partial(checks.number, lowest=0, highest=86400, above=True),
    )
    ec_transfer_config: Mapping[str, Any] | None = setting(
        None,
        'with {"ec_role": "ec_producer"}, only encode images, and hand them to other workers',
        json.loads,
        _encoder_role,
    )
    uvicorn_log_level: str | None = setting(None, "the access log's own level; warning hides it", str, log_level)
    disable_uvicorn_access_log: bool = setting(False, "log no line for each HTTP request and RPC", bool)
    disable_access_log_for_endpoints: tuple[str, ...] | None = setting(
        None, "paths, which commas may separate, to log only at the level debug, as health probes are", list, _texts
    )
    enable_log_requests: bool = setting(False, "log each request's size and sampling options, never its text", bool)
    disable_log_stats: bool = setting(False, "log no line of throughput and load", bool)

    @property
    def chat_settings(self) -> ChatSettings:
        return ChatSettings(
            template=self.chat_template,
            tool_call_parser=self.tool_call_parser,
            reasoning_parser=self.reasoning_parser,
            variables=self.default_chat_template_kwargs or {},
        )

    @property
    def is_encoder_worker(self) -> bool:
        return (self.ec_transfer_config or {}).get("ec_role") == "ec_producer"

    @cached_property
    def unlogged_paths(self) -> frozenset[str]:
        return frozenset(path.strip() for path in ",".join(self.disable_access_log_for_endpoints or ()).split(","))

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (self.http or self.grpc):
            raise ValueError("--no-http and --no-grpc together leave nothing to serve")
        if self.kv_transfer_secret and not (self.grpc or self.kv_transfer_peers):
            raise ValueError("a prefill worker hands its pages over by gRPC, so it cannot have --no-grpc")
        if self.ssl_keyfile and not self.ssl_certfile:
            raise ValueError("ssl_keyfile needs ssl_certfile")
        if self.kv_transfer_peers and not self.kv_transfer_secret:
            raise ValueError("kv_transfer_peers needs kv_transfer_secret")
        if self.is_encoder_worker and not (self.kv_transfer_secret and self.grpc):
            raise ValueError("an encoder worker needs kv_transfer_secret, and cannot have --no-grpc")
        if self.ec_transfer_config and not (self.is_encoder_worker or self.kv_transfer_peers):
            raise ValueError("ec_transfer_config's ec_consumer needs kv_transfer_peers, to name its encoder workers")
        if self.kv_transfer_secret in (self.api_key or ()):
            raise ValueError("kv_transfer_secret must not be an api_key, since it speaks for every tenant")
        if self.admin_key and self.admin_key in (*(self.api_key or ()), self.kv_transfer_secret):
            raise ValueError("admin_key must not be an api_key or the kv_transfer_secret")
        if self.admin_dir and not self.admin_key:
            raise ValueError("admin_dir needs admin_key")
