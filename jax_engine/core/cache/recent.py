"""Keeps recently used values up to a total size."""

import threading
from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, Protocol, TypeVar


class _Sized(Protocol):
    @property
    def nbytes(self) -> int: ...


Value = TypeVar("Value", bound=_Sized)


class RecentValues(Generic[Value]):
    """It drops the least recently used value first. Any thread may call it."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity  # in bytes
        self._entries: OrderedDict[Hashable, tuple[Value, str]] = OrderedDict()  # each value, and its owner
        self._bytes = 0
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> Value | None:
        with self._lock:
            if key not in self._entries:
                return None
            self._entries.move_to_end(key)
            return self._entries[key][0]

    def put(self, key: Hashable, value: Value, owner: str) -> None:
        with self._lock:
            if key in self._entries or value.nbytes > self._capacity:
                return
            self._entries[key] = value, owner
            self._bytes += value.nbytes
            while self._bytes > self._capacity:
                self._drop(next(iter(self._entries)))

    def flush(self, owner: str | None = None) -> None:
        """Drops one owner's values, or by default everyone's."""
        with self._lock:
            for key in [key for key, (_, its_owner) in self._entries.items() if owner in (None, its_owner)]:
                self._drop(key)

    def _drop(self, key: Hashable) -> None:
        self._bytes -= self._entries.pop(key)[0].nbytes
