"""The few static shapes that steps are padded to."""

from bisect import bisect_left
from dataclasses import dataclass

from jax_engine.core.config import Limits

# Up to this many tokens, an accelerator waits for the weights and not for the arithmetic, so padding costs little.
_CHEAP_TOKENS = 256
_MOST_PADDING_PERCENT = 15  # of the live tokens, in a larger step
_MULTIPLE = 32  # of every bucket that is not a power of two


def _most_padded(tokens: int) -> int:
    return tokens * (100 + _MOST_PADDING_PERCENT) // 100


@dataclass(frozen=True)
class Buckets:
    sizes: tuple[int, ...]  # of a step's tokens, ascending
    largest_tile: int  # the most rows that the head takes at once
    padding_is_free: bool

    def holding(self, tokens: int) -> int:
        return self.sizes[bisect_left(self.sizes, tokens)]

    def fitting(self, tokens: int) -> int:
        """How many of these tokens a step should take: all, or a full smaller bucket if all would need much padding."""
        if self.padding_is_free or tokens <= _CHEAP_TOKENS or self.holding(tokens) <= _most_padded(tokens):
            return tokens
        return self.sizes[bisect_left(self.sizes, tokens) - 1]

    def tile(self, bucket: int) -> int:
        """The rows of one call to the head."""
        return min(bucket, self.largest_tile)


def _next_size(size: int, sequences: int) -> int:
    """Sizes double, but a step of decoding sequences cannot be cut, so they lie close together up to their number."""
    power_of_two = 1 << size.bit_length()
    if _CHEAP_TOKENS <= size < sequences:
        return min(_most_padded(size + 1) // _MULTIPLE * _MULTIPLE, power_of_two)
    return power_of_two


def choose_buckets(limits: Limits, platform: str, padding_is_free: bool) -> Buckets:
    # On an accelerator, one tile takes a row of every sequence, so a step has one download.
    tile = 32 if platform == "cpu" else min(max(128, 1 << (limits.max_num_seqs - 1).bit_length()), 512)
    sizes = [tile if padding_is_free else 8]
    while sizes[-1] < limits.max_num_batched_tokens:
        sizes.append(16 * sizes[-1] if padding_is_free else _next_size(sizes[-1], limits.max_num_seqs))
    largest = min(sizes.pop(), -(-limits.max_num_batched_tokens // _MULTIPLE) * _MULTIPLE)
    return Buckets((*sizes, largest), tile, padding_is_free)
