"""Keeps recent images' crops, since each turn of a chat sends its images again and resizing a photograph is slow."""

import threading
from collections import OrderedDict
from typing import NamedTuple

from jax_engine.core.images import Image

_CAPACITY_BYTES = 256 * 2**20


class CropKey(NamedTuple):
    """A hit is faster than a miss, so it is scoped as the prefix cache is."""

    tenant: str
    salt: str | None
    content: bytes  # a hash of the file, or of the decoded pixels


class CropCache:
    """It drops the least recently used image first. Any thread may call it."""

    def __init__(self, capacity: int = _CAPACITY_BYTES) -> None:
        self._capacity = capacity
        self._images: OrderedDict[CropKey, Image] = OrderedDict()
        self._bytes = 0
        self._lock = threading.Lock()

    def get(self, key: CropKey) -> Image | None:
        with self._lock:
            if key in self._images:
                self._images.move_to_end(key)
            return self._images.get(key)

    def put(self, key: CropKey, image: Image) -> None:
        with self._lock:
            if self._images.setdefault(key, image) is image:
                self._bytes += image.nbytes
            while self._bytes > self._capacity:
                self._bytes -= self._images.popitem(last=False)[1].nbytes

    def flush(self, tenant: str) -> None:
        with self._lock:
            for key in [key for key in self._images if key.tenant == tenant]:
                self._bytes -= self._images.pop(key).nbytes
