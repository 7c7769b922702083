"""The pages that a prefill worker hands to a decode worker. On both workers they wait in the prefix cache.

They wait under a claim, which makes them the last to be evicted but never leaves a sequence short of a page. So the
scheduler knows nothing of transfers, and whoever comes for the pages must be ready to find that some are gone.
"""

import hashlib
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import accumulate

import numpy as np

from jax_engine.core.cache.pages import PagePool
from jax_engine.core.cache.prefix_cache import page_key
from jax_engine.core.request.types import Request
from jax_engine.core.scheduler import Scheduler


class NoRoomError(Exception):
    """The pool has too few pages to spare."""


class PromptPages:
    """The pages of one prompt that a cache hit can serve, which are the full pages before its last token.

    Its methods must run on the engine's thread.
    """

    def __init__(self, request: Request, page_size: int, pool: PagePool) -> None:
        prompt = np.array(request.prompt, np.int32)
        self.request = request
        self._pool = pool
        self.hash = hashlib.sha256(prompt.tobytes()).digest()
        self.count = (len(prompt) - 1) // page_size
        self._tokens = prompt[: self.count * page_size].reshape(self.count, page_size)
        rows = (row.tobytes() for row in self._tokens)
        _, *self._keys = accumulate(rows, page_key, initial=request.cache_root or b"")

    def find(self, first: int, end: int) -> list[int]:
        """Returns the pages for this range of the prompt's, up to the first that is not cached."""
        pages = []
        for key, tokens in zip(self._keys[first:end], self._tokens[first:end], strict=True):
            if (page := self._pool.cache.find(key, tokens.tobytes())) is None:
                break
            pages.append(page)
        return pages

    def claim(self) -> list[int]:
        """Claims and returns the prompt's first pages, as far as they are cached."""
        return self._claim(0, self.count)

    def fill(self, first: int, end: int, write: Callable[[list[int], np.ndarray], None]) -> None:
        """Allocates, caches and claims this range of pages. `write` gets the pages to fill, and their tokens."""
        if end - first > self._pool.available:
            raise NoRoomError
        pages = [self._pool.take() for _ in range(first, end)]
        try:
            write(pages, self._tokens[first:end])
            for page, key, tokens in zip(pages, self._keys[first:end], self._tokens[first:end], strict=True):
                self._pool.cache.publish(page, key, tokens.tobytes(), self.request.cache_owner)
        finally:
            self._pool.release(pages)
        self._claim(first, end)

    def let_go(self) -> None:
        """Ends the claim, once the request has ended. Pages that no other request may share are freed."""
        self._pool.unclaim(self)
        if self.request.cache_owner != self.request.tenant:
            self._pool.flush(self.request.cache_owner)

    def _claim(self, first: int, end: int) -> list[int]:
        pages = self.find(first, end)
        self._pool.claim(pages, self)
        for page in pages:  # The tenant's flush now drops the page, even if no other request may share it.
            self._pool.cache.add_owner(page, self.request.tenant)
        return pages


class Reservations:
    """The prompts that a decode worker has made room for.

    Without a reservation, the pages of one prompt could evict those of an earlier prompt that has not started yet.
    """

    def __init__(self, scheduler: Scheduler, pages: int) -> None:
        self._scheduler = scheduler
        self._pages = pages
        self._expected: set[PromptPages] = set()

    def expect(self, prompts: Sequence[PromptPages]) -> list[int] | None:
        """Reserves room for one call's prompts.

        Returns how many pages of each are cached already, or None if the prompts must wait for room.
        """
        pool = self._scheduler.pool
        running = self._scheduler.running
        total_pages = sum(prompt.count + 1 for prompt in prompts)
        if total_pages > self._pages:
            raise NoRoomError
        cached = [prompt.claim() for prompt in prompts]
        already_held = sum(len(pages) - pool.count_idle(pages) for pages in cached)
        needed = total_pages - already_held
        started = {sequence.group.request for sequence in running}
        promised = sum(prompt.count + 1 for prompt in self._expected if prompt.request not in started)
        if needed + promised + len(running) <= pool.available:
            self._expected.update(prompts)
            return list(map(len, cached))
        running_counts = Counter(sequence.tenant for sequence in running)
        if running_counts[prompts[0].request.tenant] < max(running_counts.values(), default=0):
            # A tenant must not wait for a busier one. Without a reservation, the scheduler can preempt that one for it.
            raise NoRoomError
        return None

    def forget(self, prompts: Sequence[PromptPages]) -> None:
        self._expected.difference_update(prompts)
