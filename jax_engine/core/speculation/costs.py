"""How long a step takes for its number of tokens, learnt from the steps that have run."""

import math
from collections import deque
from statistics import median_low

import numpy as np

_SAMPLES = 5  # of each size; their median ignores a hiccup
_LIFETIME = 256  # steps, after which a size that has not recurred is forgotten, and so is tried again


def _size(tokens: int) -> int:
    return round(3 * math.log2(tokens))


class StepCosts:
    def __init__(self) -> None:
        self._samples: dict[int, deque[tuple[float, int]]] = {}
        self._last_seen: dict[int, int] = {}
        self._steps = 0

    def record(self, tokens: int, seconds: float) -> None:
        self._steps += 1
        self._samples.setdefault(_size(tokens), deque(maxlen=_SAMPLES)).append((seconds, tokens))
        self._last_seen[_size(tokens)] = self._steps
        for size in sorted(self._samples)[:-1]:  # The largest stays, since it gives the cost of a further token.
            if self._steps - self._last_seen[size] > _LIFETIME:
                del self._samples[size]

    def knows(self, tokens: int) -> bool:
        return _size(tokens) in self._samples

    def seconds(self, tokens: np.ndarray) -> np.ndarray:
        """Interpolated. Beyond the largest step so far, more tokens are taken to be free, so that they are tried."""
        seconds, sizes = zip(*(median_low(self._samples[size]) for size in sorted(self._samples)), strict=True)
        return np.interp(tokens, sizes, np.minimum.accumulate(seconds[::-1])[::-1])
