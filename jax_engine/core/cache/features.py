"""Keeps the features of recent crops, so that an image that comes again is not encoded again."""

from collections import OrderedDict
from typing import NamedTuple

import numpy as np

from jax_engine.core.images import Crop
from jax_engine.core.request.types import Request

MAX_BYTES = 2**29  # about 25,000 image tokens of a model of 27B parameters


class _Entry(NamedTuple):
    features: np.ndarray
    owner: str


class FeatureCache:
    """Requests share features only if they may share pages. The least recently used are dropped first."""

    def __init__(self) -> None:
        self._bytes = 0
        self._entries: OrderedDict[tuple[bytes | None, bytes], _Entry] = OrderedDict()  # by cache root and digest

    def find(self, request: Request, crop: Crop) -> np.ndarray | None:
        if (key := (request.cache_root, crop.digest)) not in self._entries:
            return None
        self._entries.move_to_end(key)
        return self._entries[key].features

    def add(self, request: Request, crop: Crop, features: np.ndarray) -> None:
        key = request.cache_root, crop.digest
        if request.cache_root is None or key in self._entries or features.nbytes > MAX_BYTES:
            return
        self._entries[key] = _Entry(features, request.cache_owner)
        self._bytes += features.nbytes
        while self._bytes > MAX_BYTES:
            self._bytes -= self._entries.popitem(last=False)[1].features.nbytes

    def flush(self, owner: str) -> None:
        for key in [key for key, entry in self._entries.items() if entry.owner == owner]:
            self._bytes -= self._entries.pop(key).features.nbytes

    def clear(self) -> None:
        self._entries.clear()
        self._bytes = 0
