"""Where a prompt's crops lie, and what follows from that for its page keys and its RoPE positions."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import accumulate
from operator import attrgetter

import numpy as np

from jax_engine.core.checks import InvalidRequestError
from jax_engine.core.images import Crop, ImageLimits, PlacedCrop

_start = attrgetter("start")
_end = attrgetter("end")


class PromptCrops:
    """A prompt's crops, in order. It is false if there are none."""

    def __init__(self, placed: Sequence[PlacedCrop] = ()) -> None:
        self.placed = tuple(placed)
        # On a grid, a crop takes as many RoPE positions as its longer side. These are the totals that are so saved.
        savings = (crop.tokens - max(crop.rows, crop.columns) for _, _, crop in placed)
        self._saved_before = list(accumulate(savings, initial=0))

    @classmethod
    def of_prompt(cls, tokens: Sequence[int], crops: Sequence[Crop], limits: ImageLimits, field: str) -> "PromptCrops":
        """Gives each crop the next run of the prompt's image tokens."""
        positions = np.flatnonzero(np.array(tokens) == limits.token_id)
        if len(positions) != (needed := sum(crop.tokens for crop in crops)):
            raise InvalidRequestError(field, f"{field} has {len(positions)} image tokens, and its images need {needed}")
        if positions[-1] == len(tokens) - 1:
            raise InvalidRequestError(field, f"{field} ends with an image token; add the text that follows the image")
        placed = []
        for crop, count in zip(crops, accumulate(crop.tokens for crop in crops), strict=True):
            start = int(positions[count - crop.tokens])
            if positions[count - 1] != start + crop.tokens - 1:
                raise InvalidRequestError(field, f"{field} has other tokens among the image tokens from index {start}")
            placed.append(PlacedCrop(start, start + crop.tokens, crop))
        return cls(placed)

    @classmethod
    def end_to_end(cls, crops: Sequence[Crop]) -> "PromptCrops":
        ends = accumulate(crop.tokens for crop in crops)
        return cls([PlacedCrop(end - crop.tokens, end, crop) for crop, end in zip(crops, ends, strict=True)])

    def __bool__(self) -> bool:
        return bool(self.placed)

    def within(self, start: int, end: int) -> tuple[PlacedCrop, ...]:
        """The crops that have a token at one of these positions."""
        first = bisect_right(self.placed, start, key=_end)
        return self.placed[first : bisect_left(self.placed, end, key=_start)] if start < end else ()

    def digests(self, start: int, end: int) -> bytes:
        """What the tokens at these positions depend on, besides their ids."""
        return b"".join(placed.start.to_bytes(8) + placed.crop.digest for placed in self.within(start, end))

    def last_outside(self, position: int) -> int:
        """The position, or the start of the crop that it would cut."""
        return min((placed.start for placed in self.within(position, position + 1)), default=position)

    def grid_positions(self, start: int, end: int) -> np.ndarray:
        """The RoPE positions of these tokens, as [tokens, 3] for time, row and column."""
        first = bisect_right(self.placed, start, key=_end)
        positions = np.arange(start, end, dtype=np.int32)[:, None].repeat(3, axis=1) - self._saved_before[first]
        for index, placed in enumerate(self.within(start, end), first):
            inside = np.arange(max(placed.start, start), min(placed.end, end))
            rows, columns = np.divmod(inside - placed.start, placed.crop.columns)
            corner = placed.start - self._saved_before[index]
            positions[inside - start] = corner + np.stack([np.zeros_like(rows), rows, columns], axis=1)
            positions[placed.end - start :] -= self._saved_before[index + 1] - self._saved_before[index]
        return positions


NO_CROPS = PromptCrops()
