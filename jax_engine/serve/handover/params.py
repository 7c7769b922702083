"""The one reader of `kv_transfer_params` and `ec_transfer_params`, the JSON that routers pass between workers."""

import math
from typing import Any, NamedTuple

from jax_engine.core import checks
from jax_engine.core.checks import InvalidRequestError

MAX_DEPTH = 16
MAX_SIZE = 2**20  # values and characters. The page ids of a long prompt take a few tens of thousands.
_SWITCHES, _IDS = ("do_remote_decode", "do_remote_prefill"), ("remote_engine_id", "remote_request_id")
_LONGEST_ID = 1024


class Source(NamedTuple):
    """Where a prompt's pages are held. It has no address: a worker knows its peers' from its operator."""

    engine_id: str
    handle: str

    def params(self) -> dict[str, Any]:
        """With the keys of vLLM's NIXL connector, which routers copy into the decode worker's request."""
        return {
            "do_remote_prefill": True,
            "do_remote_decode": False,
            "remote_engine_id": self.engine_id,
            "remote_request_id": self.handle,
            **dict.fromkeys(("remote_block_ids", "remote_host", "remote_port")),
        }


class Transfer(NamedTuple):
    hold: bool  # the prompt's pages, for a decode worker
    source: Source | None  # to pull them from


def read_transfer(kv_params: object, ec_params: object, is_enabled: bool) -> Transfer | None:
    """Routers also send objects in which everything is off. Beside a switch that is on, no key changes an answer."""
    kv, ec = _checked("kv_transfer_params", kv_params), _checked("ec_transfer_params", ec_params)
    _refuse("ec_transfer_params", ec, "")
    if not any(map(kv.get, _SWITCHES)):
        _refuse("kv_transfer_params", kv, " without do_remote_decode or do_remote_prefill")
        return None
    if not is_enabled:
        _refuse("kv_transfer_params", kv, " unless it is started with --kv-transfer-secret")
    hold, pull = (checks.flag(f"kv_transfer_params.{key}", kv.get(key) or False) for key in _SWITCHES)
    return Transfer(hold, Source(*(_id(key, kv.get(key)) for key in _IDS)) if pull else None)


def _id(key: str, value: object) -> str:
    """The error does not show it, since a handle is a secret."""
    if not (isinstance(value, str) and 0 < len(value) <= _LONGEST_ID and value.isascii()):
        name = f"kv_transfer_params.{key}"
        raise InvalidRequestError(name, f"{name} must be the string that the prefill worker returned")
    return value


def _refuse(name: str, params: dict[str, object], condition: str) -> None:
    if asked := [key for key, value in params.items() if value]:
        message = f"{name} sets {checks.shown(asked[0])}, but this server cannot do such a transfer{condition}"
        raise InvalidRequestError(name, message)


def _checked(name: str, params: object) -> dict[str, object]:
    if params is None:
        return {}
    if not isinstance(params, dict):
        raise InvalidRequestError(name, f"{name} must be a JSON object, not {checks.shown(params)}")
    level: list[object] = [params]
    size = 0
    for _ in range(MAX_DEPTH + 1):
        size += sum(len(value) for value in level if isinstance(value, str | list | dict))
        if size > MAX_SIZE:
            raise InvalidRequestError(name, f"{name} may hold at most {MAX_SIZE} values and characters")
        for value in level:
            if isinstance(value, int) and not checks.INT64_MIN <= value < 2**64:
                raise InvalidRequestError(name, f"{name} holds an integer beyond 64 bits")
            if isinstance(value, float) and not math.isfinite(value):
                raise InvalidRequestError(name, f"{name} holds a number that is not finite")
            if isinstance(value, float) and not checks.INT64_MIN <= value <= 2**64:  # how protobuf carries integers
                raise InvalidRequestError(name, f"{name} holds a number beyond 64 bits")
        level = [inner for value in level for inner in _inside(value)]
    if level:
        raise InvalidRequestError(name, f"{name} may be nested at most {MAX_DEPTH} deep")
    return params


def _inside(value: object) -> list[object]:
    return [*value, *value.values()] if isinstance(value, dict) else value if isinstance(value, list) else []
