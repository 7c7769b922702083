"""The one validator of `kv_transfer_params` and `ec_transfer_params`, the JSON that routers pass between workers."""

import math

from jax_engine.core import checks

MAX_DEPTH = 16
MAX_SIZE = 2**20  # values and characters. The page ids of a long prompt take a few tens of thousands.


def check_transfer(name: str, params: object) -> None:
    """Routers send objects in which everything is off. Any other asks for a transfer, which this server cannot do."""
    if params is None:
        return
    if not isinstance(params, dict):
        raise ValueError(f"{name} must be a JSON object, not {checks.shown(params)}")
    level: list[object] = [params]
    size = 0
    for _ in range(MAX_DEPTH + 1):
        size += sum(len(value) for value in level if isinstance(value, str | list | dict))
        if size > MAX_SIZE:
            raise ValueError(f"{name} may hold at most {MAX_SIZE} values and characters")
        for value in level:
            if isinstance(value, int) and not checks.INT64_MIN <= value < 2**64:
                raise ValueError(f"{name} holds an integer beyond 64 bits")
            if isinstance(value, float) and not math.isfinite(value):
                raise ValueError(f"{name} holds a number that is not finite")
            if isinstance(value, float) and not checks.INT64_MIN <= value <= 2**64:  # how protobuf carries integers
                raise ValueError(f"{name} holds a number beyond 64 bits")
        level = [inner for value in level for inner in _inside(value)]
    if level:
        raise ValueError(f"{name} may be nested at most {MAX_DEPTH} deep")
    if asked := [key for key, value in params.items() if value]:
        raise ValueError(f"{name} sets {checks.shown(asked[0])}, but this server cannot do such a transfer")


def _inside(value: object) -> list[object]:
    return [*value, *value.values()] if isinstance(value, dict) else value if isinstance(value, list) else []
