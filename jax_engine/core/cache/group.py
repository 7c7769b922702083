"""The interface of a cache group, which is the layers whose state has one lifetime, with the pool that holds it.

Every group caches under the keys of the sequence's pages. Boundary n is the position at which its first n pages end.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection
from typing import ClassVar, Literal, NamedTuple

from jax_engine.core.cache.pages import PagePool
from jax_engine.core.plan import StepPlan
from jax_engine.core.planning import Chunk
from jax_engine.core.sequence import Sequence


class Hit(NamedTuple):
    """What the prefix cache has for a waiting sequence."""

    boundary: int  # the last one from which every group can resume
    matched: int  # the last boundary up to which an earlier sequence had the same tokens, which may be later
    cached: dict["CacheGroup", list[int]]  # the pages that each group resumes from


def prompt_boundary(prompt_length: int, page_size: int) -> int:
    """The last boundary from which a request with this prompt can resume, since it must compute the last token."""
    return (prompt_length - 1) // page_size


def likely_resume_points(sequence: Sequence, hit: Hit, page_size: int) -> list[int]:
    """The boundaries, besides the sequence's end, from which a later request is likely to resume, likeliest first."""
    length = sequence.prompt_length
    return [
        hit.matched,  # where it parts from earlier sequences, as after a system prompt
        prompt_boundary(length, page_size),
        length // page_size,
        # A chat template may leave the prompt's last few tokens out of the next turn.
        prompt_boundary(length - page_size // 2, page_size),
        hit.boundary,
    ]


class CacheGroup(ABC):
    """Keeps track of the pages that each running sequence holds in one pool. `running` is their number."""

    name: ClassVar[Literal["full", "window", "recurrent"]]  # by which the runner knows the group's arrays

    def __init__(self, pages: int, page_size: int) -> None:
        self.pool = PagePool(pages)
        self._page_size = page_size

    @abstractmethod
    def needed_at(self, boundary: int) -> range:
        """The indices of the pages that must be cached for a sequence to resume from this boundary."""

    @abstractmethod
    def pages_to_start(self, sequence: Sequence, hit: Hit) -> int:
        """How many pages `start` takes from the pool, besides the cached ones."""

    def headroom(self, running: int) -> int:
        """The pages that must stay available when a sequence starts. One for each keeps it from being preempted."""
        return running

    @abstractmethod
    def start(self, sequence: Sequence, hit: Hit) -> None:
        """Gives a sequence its pages. The caller has already taken a hold on the cached ones."""

    @abstractmethod
    def held(self, sequence: Sequence) -> Collection[int]:
        """The pages that `release` would let go of."""

    @abstractmethod
    def advance(self, running: Collection[Sequence]) -> list[Sequence]:
        """Takes back what the sequences no longer need, and returns those that lack a page for their next token."""

    @abstractmethod
    def grow(self, sequence: Sequence) -> None:
        """Gives a sequence one more page, which must be available."""

    def reach(self, sequence: Sequence) -> int:
        """The position up to which the sequence has the pages to compute its known tokens."""
        return len(sequence.tokens)

    @abstractmethod
    def reserve(self, sequence: Sequence, tokens: int, running: int) -> bool:
        """Tries to find spare pages for drafts that bring the sequence to this many tokens. Returns whether it has."""

    def add_to_plan(self, plan: StepPlan, chunks: list[Chunk]) -> StepPlan:
        """Fills in this group's arrays. Each plan must pass through here once, and then be launched."""
        return plan

    @abstractmethod
    def publish(self, sequence: Sequence, indices: range) -> None:
        """Caches what the sequence has for these pages, whose tokens are now known to be finite."""

    @abstractmethod
    def release(self, sequence: Sequence) -> None:
        """Takes back all that a sequence holds."""

    def find(self, sequence: Sequence, indices: range) -> list[int]:
        """The cached pages that have these indices in the sequence, up to the first that is missing."""
        pages = []
        for index in indices:
            page = self.pool.cache.find(*sequence.page_key_and_tokens(index, self._page_size))
            if page is None:
                break
            pages.append(page)
        return pages

    def _publish_page(self, sequence: Sequence, index: int, page: int) -> None:
        key, tokens = sequence.page_key_and_tokens(index, self._page_size)
        self.pool.publish(page, key, tokens, sequence.group.request.cache_owner)
