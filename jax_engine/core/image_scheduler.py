"""Gets the features of a prompt's crops just before its chunks reach them, and pays for that from the step's budget.

The encoder works in short slices, each of which costs a number of tokens. A tenant has one crop in the encoder at a
time. Crops of about one size take turns, which bounds the encoder's memory and keeps a large crop from blocking others.
"""

from collections.abc import Generator
from itertools import islice
from typing import NamedTuple

import numpy as np

from jax_engine.core.cache.features import FeatureCache
from jax_engine.core.images import Crop, EncodeCrop, PlacedCrop
from jax_engine.core.limits import Limits
from jax_engine.core.sequence import Sequence

_JOBS_PER_SIZE = 2  # The runner keeps memory for this many.


class _Job(NamedTuple):
    """A crop that is being encoded, or that waits for its turn."""

    sequence: Sequence
    size_class: int
    start: int  # the crop's position
    slices: Generator[float, None, np.ndarray]


class Allowance(NamedTuple):
    """What a sequence does with its part of a step's budget."""

    tokens: int  # in its chunk
    encoding: float  # what the encoder's slices cost, in tokens


def _size_class(crop: Crop) -> int:
    """There is a class for each power of 4."""
    return ((crop.tokens - 1).bit_length() + 1) // 2


class ImageScheduler:
    """Runs the encoder for the running sequences, and says how far each can be computed."""

    def __init__(self, limits: Limits, cache: FeatureCache, encode: EncodeCrop | None) -> None:
        self.slices = 0  # the total that have been launched
        # The loop must end these sequences: a crop has failed, or one that only encodes has all its features.
        self.ended: dict[Sequence, Exception | None] = {}
        self._cache = cache
        self._encode = encode
        self._keeps_crops_whole = limits.keeps_crops_whole
        self._jobs: dict[str, _Job] = {}  # by tenant, oldest first
        self._blocked: dict[Sequence, int] = {}  # the tokens of a crop that had to be whole and did not fit

    def allow(self, sequence: Sequence, computable: int, budget: int) -> Allowance:
        """Encodes what the sequence's next chunk needs. The last slice may pass the budget."""
        if sequence.encodes_only:
            return Allowance(0, self._encode_all(sequence, budget))
        start = sequence.computed
        end = start + min(computable, budget)
        spent = 0.0
        for placed in sequence.crops.within(start, end):
            before = max(placed.start - start, 0)
            spent += self._get_features(sequence, placed, budget - before - spent)
            end = min(end, max(start + int(budget - spent), start + before))
            if placed.start not in sequence.features:
                return Allowance(before, spent)
            if placed.end > end and self._keeps_crops_whole:
                if not before and placed.crop.tokens <= computable:
                    self._blocked.setdefault(sequence, placed.crop.tokens)
                return Allowance(before, spent)
            self._blocked.pop(sequence, None)
            if placed.end >= end:
                break
        return Allowance(end - start, spent)

    def take_blocked(self) -> tuple[Sequence, int] | None:
        """The sequence that has waited longest for room for a whole crop, and that crop's tokens. It must go first."""
        sequence = next((sequence for sequence in self._blocked if not sequence.is_paused), None)
        return None if sequence is None else (sequence, self._blocked.pop(sequence))

    def release(self, sequence: Sequence) -> None:
        """Forgets a sequence that has stopped running."""
        sequence.features.clear()
        self._blocked.pop(sequence, None)
        self.ended.pop(sequence, None)
        if (job := self._jobs.get(sequence.tenant)) and job.sequence is sequence:
            del self._jobs[sequence.tenant]

    def _encode_all(self, sequence: Sequence, budget: int) -> float:
        spent = 0.0
        for placed in sequence.crops.placed[len(sequence.features) :]:
            spent += self._get_features(sequence, placed, budget - spent)
            if placed.start not in sequence.features:
                return spent
        self.ended[sequence] = None
        return spent

    def _get_features(self, sequence: Sequence, placed: PlacedCrop, budget: float) -> float:
        """Works towards the crop's entry in `sequence.features`, and returns the cost."""
        if placed.start in sequence.features:
            return 0
        crop = placed.crop
        request = sequence.group.request
        job = self._jobs.get(sequence.tenant)
        if not (job and job.sequence is sequence and job.start == placed.start):
            known = self._cache.find(request, crop) if crop.features is None else crop.features
            if known is not None:
                sequence.features[placed.start] = known
            if known is not None or job:
                return 0
            assert self._encode
            job = self._jobs[sequence.tenant] = _Job(sequence, _size_class(crop), placed.start, self._encode(crop))
        alike = (other for other in self._jobs.values() if other.size_class == job.size_class)
        if not any(other is job for other in islice(alike, _JOBS_PER_SIZE)):
            return 0
        spent = 0.0
        try:
            while spent < budget:
                self.slices += 1
                spent += next(job.slices)
            return spent
        except StopIteration as done:
            sequence.features[placed.start] = done.value
            sequence.group.encoded_tokens += crop.tokens
            self._cache.add(request, crop, done.value)
        except Exception as error:  # The encoder is given no pool, so its failure harms no other request.
            self.ended[sequence] = error
        del self._jobs[sequence.tenant]
        return spent
