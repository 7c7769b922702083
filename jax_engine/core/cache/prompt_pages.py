"""A prompt's full pages in the prefix cache, which is where they wait before and after a trip between two workers.

They wait under a claim, which makes them the last to be reused but never leaves a sequence short of a page. So the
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
    """Those that a cache hit can serve: the full pages before the last token. Its methods need the engine's thread."""

    def __init__(self, request: Request, page_size: int, pool: PagePool) -> None:
        prompt = np.array(request.prompt, np.int32)
        self.request, self._pool = request, pool
        self.hash = hashlib.sha256(prompt.tobytes()).digest()
        self.count = (len(prompt) - 1) // page_size
        self._tokens = prompt[: self.count * page_size].reshape(self.count, page_size)
        rows = (row.tobytes() for row in self._tokens)
        _, *self._keys = accumulate(rows, page_key, initial=request.cache_root or b"")

    def find(self, first: int, end: int) -> list[int]:
        """This range of them, as far as the first that is not cached."""
        pages = []
        for key, tokens in zip(self._keys[first:end], self._tokens[first:end], strict=True):
            if (page := self._pool.cache.find(key, tokens.tobytes())) is None:
                break
            pages.append(page)
        return pages

    def claim(self) -> list[int]:
        """Claims and returns those that are cached."""
        return self._claim(0, self.count)

    def fill(self, first: int, end: int, write: Callable[[list[int], np.ndarray], None]) -> None:
        """Caches and claims this range of them. `write` is given the pages to fill, and their tokens."""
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
        """Call it after its request has ended. Pages that no other request may share are freed."""
        self._pool.unclaim(self)
        if self.request.cache_owner != self.request.tenant:
            self._pool.flush(self.request.cache_owner)

    def _claim(self, first: int, end: int) -> list[int]:
        self._pool.claim(pages := self.find(first, end), self)
        for page in pages:  # Even those that no other request may share are now in reach of its tenant's flush.
            self._pool.cache.add_owner(page, self.request.tenant)
        return pages


class Reservations:
    """The prompts that a decode worker has made room for. Pages that came sooner would push out those before them."""

    def __init__(self, scheduler: Scheduler, pages: int) -> None:
        self._scheduler, self._pages = scheduler, pages
        self._expected: set[PromptPages] = set()

    def expect(self, prompts: Sequence[PromptPages]) -> list[int] | None:
        """How many pages of each of one call's prompts are here already, or None if they must wait for room."""
        pool, running = self._scheduler.pool, self._scheduler.running
        if (whole := sum(prompt.count + 1 for prompt in prompts)) > self._pages:
            raise NoRoomError
        cached, started = [prompt.claim() for prompt in prompts], {sequence.job.request for sequence in running}
        needed = whole - sum(len(pages) - pool.count_idle(pages) for pages in cached)
        ahead = sum(prompt.count + 1 for prompt in self._expected if prompt.request not in started)
        if needed + ahead + len(running) <= pool.available:
            self._expected.update(prompts)
            return list(map(len, cached))
        seats = Counter(sequence.tenant for sequence in running)
        if seats[prompts[0].request.tenant] < max(seats.values(), default=0):
            raise NoRoomError  # It must not wait on another tenant. The scheduler can preempt that one for it.
        return None

    def forget(self, prompts: Sequence[PromptPages]) -> None:
        self._expected.difference_update(prompts)
