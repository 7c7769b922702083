"""The few static shapes that steps are padded to."""

from bisect import bisect_left
from dataclasses import dataclass


@dataclass(frozen=True)
class Buckets:
    sizes: tuple[int, ...]  # of a step's tokens, ascending
    largest_tile: int  # the most rows that the head takes at once

    @classmethod
    def up_to(cls, tokens: int, padding_is_free: bool, largest_tile: int) -> "Buckets":
        """Sizes double where padding is paid for. Elsewhere few are enough, and each one saved is a compilation."""
        size, growth = (largest_tile, 16) if padding_is_free else (8, 2)
        sizes = []
        while size < tokens:
            sizes.append(size)
            size *= growth
        return cls((*sizes, min(size, -(-tokens // largest_tile) * largest_tile)), largest_tile)

    def holding(self, tokens: int) -> int:
        return self.sizes[bisect_left(self.sizes, tokens)]

    def tile(self, bucket: int) -> int:
        """The rows of one call to the head. It divides the bucket."""
        return min(bucket, self.largest_tile)
