"""The few static shapes that steps are padded to."""

from bisect import bisect_left
from dataclasses import dataclass

from jax_engine.core.limits import Limits

# Up to this many tokens, reading the weights takes an accelerator longer than the arithmetic, so padding costs little.
_CHEAP_TOKENS = 256
_MAX_PADDING_PERCENT = 15  # of the live tokens, in a larger step
_MULTIPLE = 32  # Every bucket that is not a power of two is a multiple of this.


def _max_padded_size(tokens: int) -> int:
    return tokens * (100 + _MAX_PADDING_PERCENT) // 100


@dataclass(frozen=True)
class Buckets:
    """The token counts that a step may be padded to. Each has its own compiled forward."""

    sizes: tuple[int, ...]  # of a step's tokens, ascending
    largest_tile: int  # the most rows that the head takes at once
    padding_is_free: bool  # whether the kernels skip padding rows

    def holding(self, tokens: int) -> int:
        """The smallest bucket that holds this many tokens."""
        return self.sizes[bisect_left(self.sizes, tokens)]

    def fitting(self, tokens: int) -> int:
        """How many of these tokens a step should take: all, or a full smaller bucket if all would need much padding."""
        if self.padding_is_free or tokens <= _CHEAP_TOKENS or self.holding(tokens) <= _max_padded_size(tokens):
            return tokens
        return self.sizes[bisect_left(self.sizes, tokens) - 1]

    def tile(self, bucket: int) -> int:
        """How many rows the head takes at once in this bucket."""
        return min(bucket, self.largest_tile)


def _next_size(size: int, max_num_seqs: int) -> int:
    """Sizes usually double. A step of decodes cannot be cut to fit, so up to `max_num_seqs` they lie closer."""
    power_of_two = 1 << size.bit_length()
    if _CHEAP_TOKENS <= size < max_num_seqs:
        return min(_max_padded_size(size + 1) // _MULTIPLE * _MULTIPLE, power_of_two)
    return power_of_two


def choose_buckets(limits: Limits, platform: str, padding_is_free: bool) -> Buckets:
    # On an accelerator, one tile has a row for each of up to 512 sequences, so that a decode step has one download.
    power_of_two = 1 << (limits.max_num_seqs - 1).bit_length()
    tile = 32 if platform == "cpu" else min(max(128, power_of_two), 512)
    sizes = [tile if padding_is_free else 8]
    while sizes[-1] < limits.max_num_batched_tokens:
        sizes.append(16 * sizes[-1] if padding_is_free else _next_size(sizes[-1], limits.max_num_seqs))
    largest = min(sizes.pop(), -(-limits.max_num_batched_tokens // _MULTIPLE) * _MULTIPLE)
    # A model that pools has no head, and its rows all go to the host together.
    return Buckets((*sizes, largest), largest if limits.pools else tile, padding_is_free)
