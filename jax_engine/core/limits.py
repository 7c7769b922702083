"""The bounds that are fixed at start-up, and the smallest pools with which a sequence can finish."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jax_engine.core.images import ImageLimits


@dataclass(frozen=True, eq=False)
class Limits:
    """The bounds that are fixed at start-up, which requests, the scheduler and the runner all keep to."""

    vocab_size: int
    token_bits: np.ndarray  # the mask of the ids that the tokenizer has; a model's vocabulary may be padded with others
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    max_logprobs: int
    block_size: int
    pages: int  # They are numbered from 1. Page 0 is the null page, which padding points at.
    window: int = 0  # the most tokens that a window layer's query sees, itself included; 0 if there is no such layer
    window_pages: int = 0  # of the window layers' pool, numbered as `pages` are
    state_slots: int = 0  # of the recurrent layers' pool, numbered likewise; 0 if there is no such layer
    adapter_slots: int = 0  # They are numbered from 1, and 0 stands for no adapter.
    pools: bool = False  # Steps give final hidden states, and not tokens.
    is_bidirectional: bool = False  # A token sees later ones, so a step must hold the whole of a prompt.
    token_types: int = 0  # how many the model has embeddings for
    images: ImageLimits | None = None  # None if the model takes no images

    @property
    def pages_per_sequence(self) -> int:
        return -(-self.max_model_len // self.block_size)

    @property
    def keeps_crops_whole(self) -> bool:
        return self.images is not None and self.images.is_bidirectional

    @property
    def top_count(self) -> int:
        """How many top logprobs the sampler has room for in each row."""
        return min(self.max_logprobs, self.vocab_size)


def pages_behind(window: int, page_size: int) -> int:
    """How many pages before its own a token's window can reach."""
    return -(-(window - 1) // page_size)


class GroupSizes(NamedTuple):
    """Values for the fields of `Limits` that have these names."""

    window_pages: int
    state_slots: int


def smallest_groups(length: int, window: int, page_size: int, budget: int, overlap: bool) -> GroupSizes:
    """The fewest window pages and state slots with which a sequence of `length` tokens finishes, in whole chunks.

    `budget` is the most tokens in a step. A model with no recurrent layer ignores the slots.

    Pools of this size have no room for other sequences or for the prefix cache. Each further sequence that decodes
    holds `pages_behind` + 1 window pages and one slot, or two slots with structured outputs. Keeping a conversation
    cached takes up to two more windows and four more slots, and d drafts take d + 1 slots out of half the spare ones.
    """

    def pages_touched(tokens: int) -> int:  # by a run of tokens that starts anywhere in a page
        return -(-(page_size - 1 + tokens) // page_size)

    pages = pages_behind(window, page_size) + pages_touched(budget)
    if overlap:  # The chunk in flight keeps its pages until its flags are read, even those that the window has passed.
        pages = max(pages, pages_touched(2 * budget))
    return GroupSizes(
        window_pages=min(pages, -(-length // page_size)) if window else 0,
        state_slots=3,  # the snapshot that it resumes from, and its state before and after a token whose mask is late
    )
