"""Keeps the features of recent crops, so that an image that comes again is not encoded again."""

import numpy as np

from jax_engine.core.cache.recent import RecentValues
from jax_engine.core.images import Crop
from jax_engine.core.request.types import Request

MAX_BYTES = 2**29  # about 25,000 image tokens of a model of 27B parameters


class FeatureCache(RecentValues[np.ndarray]):
    """Requests share features only if they may share pages."""

    def __init__(self) -> None:
        super().__init__(MAX_BYTES)

    def find(self, request: Request, crop: Crop) -> np.ndarray | None:
        return self.get((request.cache_root, crop.digest))

    def add(self, request: Request, crop: Crop, features: np.ndarray) -> None:
        if request.cache_root is not None:
            self.put((request.cache_root, crop.digest), features, request.cache_owner)
