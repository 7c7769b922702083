"""The few static shapes that steps are padded to."""

from bisect import bisect_left
from dataclasses import dataclass

from jax_engine.core.config import Limits


@dataclass(frozen=True)
class Buckets:
    sizes: tuple[int, ...]  # of a step's tokens, ascending
    largest_tile: int  # the most rows that the head takes at once

    @classmethod
    def up_to(cls, tokens: int, size: int, growth: int, largest_tile: int) -> "Buckets":
        """From `size`, by factors of `growth`. Those and the tile are powers of two."""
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


def choose_buckets(limits: Limits, platform: str, padding_is_free: bool) -> Buckets:
    # On an accelerator, one tile takes a row of every sequence, so a step has one download.
    tile = 32 if platform == "cpu" else min(max(128, 1 << (limits.max_num_seqs - 1).bit_length()), 512)
    size, growth = (tile, 16) if padding_is_free else (8, 2)
    return Buckets.up_to(limits.max_num_batched_tokens, size, growth, tile)
