"""The pages that a prefill worker hands to a decode worker. On both workers they wait in the prefix cache.

They wait under a claim, which makes them the last to be evicted but never leaves a sequence short of a page. So the
scheduler knows nothing of transfers, and whoever comes for the pages must be ready to find that some are gone.
"""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from jax_engine.core.cache.group import CacheGroup, prompt_boundary
from jax_engine.core.cache.kv_cache import KVCache
from jax_engine.core.cache.pages import PagePool
from jax_engine.core.cache.prefix_cache import page_key
from jax_engine.core.request.types import Request
from jax_engine.core.scheduler import Scheduler


class NoRoomError(Exception):
    """The pool has too few pages to spare."""


class PromptPages:
    """What each cache group needs for a request to resume from its prompt's last boundary.

    That is every full page before the last token, the window that ends with them, and the snapshot there. A page is
    named by its group and its index in the prompt. The methods must run on the engine's thread.
    """

    def __init__(self, request: Request, cache: KVCache) -> None:
        prompt = np.array(request.prompt, np.int32)
        self.request = request
        self._cache = cache
        self._pools: dict[str, PagePool] = {group.name: group.pool for group in cache.groups}
        # It names all of the request that decides the pages' bytes.
        self.hash = hashlib.sha256(prompt.tobytes()).digest() + (request.adapter.digest if request.adapter else b"")
        if request.crops:
            self.hash += hashlib.sha256(request.crops.digests(0, len(prompt))).digest()
        self.count = cache.resumable(request, prompt_boundary(len(prompt), cache.page_size))  # of its full pages
        self.needed: dict[str, range] = {group.name: group.needed_at(self.count) for group in cache.groups}
        self._tokens = prompt[: self.count * cache.page_size].reshape(self.count, cache.page_size)
        self._keys = []
        key = request.cache_root or b""
        for index, row in enumerate(self._tokens):
            key = page_key(key, row.tobytes(), request.crops.digests(index * len(row), (index + 1) * len(row)))
            self._keys.append(key)

    def find(self, group: str, indices: range) -> list[int]:
        """Returns the group's pages that have these indices, up to the first that is not cached."""
        pages = []
        for index in indices:
            if (page := self._pools[group].cache.find(self._keys[index], self._tokens[index].tobytes())) is None:
                break
            pages.append(page)
        return pages

    def claim(self) -> dict[str, range]:
        """Claims each group's pages up to the first that is not cached. Returns the rest, for groups that lack any."""
        rest = {group: needed[len(self._claim(group, needed)) :] for group, needed in self.needed.items()}
        return {group: indices for group, indices in rest.items() if indices}

    def fill(self, group: str, indices: range, write: Callable[[list[int], np.ndarray], None]) -> None:
        """Allocates, caches and claims these pages. `write` gets the pages to fill, and their tokens."""
        pool = self._pools[group]
        if len(indices) > pool.available:
            raise NoRoomError
        pages = [pool.take() for _ in indices]
        try:
            write(pages, self._tokens[indices.start : indices.stop])
            for page, index in zip(pages, indices, strict=True):
                pool.publish(page, self._keys[index], self._tokens[index].tobytes(), self.request.cache_owner)
        finally:
            pool.release(pages)
        self._claim(group, indices)

    def release(self) -> None:
        """Ends the claim, once the request has ended. Pages that no other request may share are freed."""
        for pool in self._pools.values():
            pool.unclaim(self)
        if self.request.cache_owner != self.request.tenant:
            self._cache.flush(self.request.cache_owner)

    def _claim(self, group: str, indices: range) -> list[int]:
        pool = self._pools[group]
        pages = self.find(group, indices)
        pool.claim(pages, self)
        for page in pages:  # The tenant's flush now drops the page, even if no other request may share it.
            pool.cache.add_owner(page, self.request.tenant)
        return pages


def _pages_to_resume(prompts: Iterable[PromptPages], group: CacheGroup) -> int:
    """The pages that these prompts resume from in a group, and one for each to go on with."""
    return sum(len(prompt.needed[group.name]) + 1 for prompt in prompts)


class Reservations:
    """The prompts that a decode worker has made room for.

    Without a reservation, the pages of one prompt could evict those of an earlier prompt that has not started yet.
    """

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._expected: set[PromptPages] = set()

    def expect(self, prompts: Sequence[PromptPages]) -> list[dict[str, range]] | None:
        """Reserves room for one call's prompts.

        Returns the pages that each lacks, as `PromptPages.claim` does, or None if the prompts must wait for room.
        """
        groups = self._scheduler.cache.groups
        running = self._scheduler.running
        if any(_pages_to_resume(prompts, group) > group.pool.size for group in groups):
            raise NoRoomError
        missing = [prompt.claim() for prompt in prompts]
        started = {sequence.group.request for sequence in running}
        promised = [prompt for prompt in self._expected if prompt.request not in started]
        if all(self._has_room(group, prompts, promised) for group in groups):
            self._expected.update(prompts)
            return missing
        running_counts = Counter(sequence.tenant for sequence in running)
        if running_counts[prompts[0].request.tenant] < max(running_counts.values(), default=0):
            # A tenant must not wait for a busier one. Without a reservation, the scheduler can preempt that one for it.
            raise NoRoomError
        return None

    def forget(self, prompts: Sequence[PromptPages]) -> None:
        self._expected.difference_update(prompts)

    def _has_room(self, group: CacheGroup, prompts: Sequence[PromptPages], promised: Sequence[PromptPages]) -> bool:
        cached = [page for prompt in prompts for page in prompt.find(group.name, prompt.needed[group.name])]
        already_held = len(cached) - group.pool.count_idle(cached)
        needed = _pages_to_resume([*prompts, *promised], group) - already_held
        return needed + group.headroom(len(self._scheduler.running)) <= group.pool.available
