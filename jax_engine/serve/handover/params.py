"""Validates `kv_transfer_params` and `ec_transfer_params`, the JSON that routers pass between workers."""

import math
from typing import Any, NamedTuple

from jax_engine.core import checks
from jax_engine.core.checks import InvalidRequestError

MAX_DEPTH = 16
MAX_SIZE = 2**20  # values and characters. The page ids of a long prompt take a few tens of thousands.
_SWITCHES = ("do_remote_decode", "do_remote_prefill")
_IDS = ("remote_engine_id", "remote_request_id")
_LONGEST_ID = 1024


class RemoteHold(NamedTuple):
    """Where a prompt's pages or an image's features are held. It has no address: a worker dials only its peers."""

    engine_id: str
    handle: str

    def kv_params(self) -> dict[str, Any]:
        """The reply's `kv_transfer_params`, with the keys of vLLM's NIXL connector. Routers pass them to decode."""
        return {
            "do_remote_prefill": True,
            "do_remote_decode": False,
            "remote_engine_id": self.engine_id,
            "remote_request_id": self.handle,
            **dict.fromkeys(("remote_block_ids", "remote_host", "remote_port")),
        }

    def ec_params(self, item_indices: list[int]) -> dict[str, Any]:
        """An image's entry in the reply's `ec_transfer_params`. `item_indices` are its places among the request's.

        Given empty `metadata`, vLLM's proxy sends the image on with the entry, so a failed pull fails no request.
        """
        ids = {"remote_engine_id": self.engine_id, "remote_request_id": self.handle}
        return {"item_indices": item_indices, "metadata": {}, **ids}


class KVTransferParams(NamedTuple):
    """What a request's `kv_transfer_params` ask for."""

    hold: bool  # whether to hold the prompt's pages for a decode worker
    source: RemoteHold | None  # where to pull them from


def read_transfer_params(kv_params: object, is_enabled: bool) -> KVTransferParams | None:
    """Returns None for an object in which everything is off, which routers also send.

    With a switch on, unknown keys are ignored, since none can change the answer.
    """
    kv = _bounded_object("kv_transfer_params", kv_params)
    if not any(map(kv.get, _SWITCHES)):
        _refuse_if_set("kv_transfer_params", kv, " without do_remote_decode or do_remote_prefill")
        return None
    if not is_enabled:
        _refuse_if_set("kv_transfer_params", kv, " unless it is started with --kv-transfer-secret")
    hold, pull = (checks.flag(f"kv_transfer_params.{key}", kv.get(key) or False) for key in _SWITCHES)
    return KVTransferParams(hold, _remote_hold("kv_transfer_params", kv, "prefill") if pull else None)


def read_image_holds(ec_params: object, images: int, is_enabled: bool) -> dict[str, RemoteHold]:
    """The entries of `ec_transfer_params` that are not off, by their keys. The request has so many `images`."""
    name = "ec_transfer_params"
    ec = _bounded_object(name, ec_params)
    if not is_enabled:
        _refuse_if_set(name, ec, " unless it is started with --kv-transfer-secret")
    holds = {key: _remote_hold(name, entry, "encoder") for key, entry in ec.items() if entry}
    if len(holds) > images:
        raise InvalidRequestError(name, f"{name} has {len(holds)} handles for the request's {images} images")
    return holds


def _remote_hold(field: str, entry: object, role: str) -> RemoteHold:
    """The error does not show the value, since a handle is a secret."""
    ids = []
    for key in _IDS:
        value = entry.get(key) if isinstance(entry, dict) else None
        if not (isinstance(value, str) and 0 < len(value) <= _LONGEST_ID and value.isascii()):
            raise InvalidRequestError(
                f"{field}.{key}", f"{field}.{key} must be the string that the {role} worker returned"
            )
        ids.append(value)
    return RemoteHold(*ids)


def _refuse_if_set(name: str, params: dict[str, object], condition: str) -> None:
    if set_keys := [key for key, value in params.items() if value]:
        message = f"{name} sets {checks.shown(set_keys[0])}, but this server cannot do such a transfer{condition}"
        raise InvalidRequestError(name, message)


def _bounded_object(name: str, params: object) -> dict[str, object]:
    """Bounds the object's size, depth and numbers, one level of nesting at a time."""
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
        level = [inner for value in level for inner in _children(value)]
    if level:
        raise InvalidRequestError(name, f"{name} may be nested at most {MAX_DEPTH} deep")
    return params


def _children(value: object) -> list[object]:
    if isinstance(value, dict):
        return [*value, *value.values()]
    return value if isinstance(value, list) else []
