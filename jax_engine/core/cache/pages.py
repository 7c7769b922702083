"""Allocates the pages of one pool."""

from collections import Counter, OrderedDict
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence

from jax_engine.core.cache.prefix_cache import PrefixCache


class PagePool:
    """Counts the references to each page. A page is held by sequences, idle in the prefix cache, or free.

    When no page is free, the least recently used idle page is evicted. A claim on a page does not hold it, but makes
    it the last to be evicted.
    """

    def __init__(self, pages: int) -> None:
        self.size = pages
        self.cache = PrefixCache()
        self.has_draft_kv = [False] * (pages + 1)  # whether the draft model has filled its page of the same id
        self._reference_counts = [0] * (pages + 1)
        self._free = list(range(pages, 0, -1))  # A stack, so that a light load touches little memory.
        self._idle: OrderedDict[int, None] = OrderedDict()  # The least recently used is first.
        self._idle_claimed: OrderedDict[int, None] = OrderedDict()  # the same, for the idle pages that have a claim
        self._claimants: dict[int, set[Hashable]] = {}  # by page; no set is empty
        self._claims: dict[Hashable, dict[int, None]] = {}  # each claimant's pages, in order

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle) + len(self._idle_claimed)

    @property
    def unclaimed(self) -> int:
        """How many pages can be taken before one that has a claim."""
        return len(self._free) + len(self._idle)

    def count_idle(self, pages: Sequence[int]) -> int:
        return sum(not self._reference_counts[page] for page in pages)

    def freed_by(self, holders: Iterable[Collection[int]], kept: Sequence[int]) -> Iterator[int]:
        """Yields the pages that each holder would free if they released theirs in turn, not counting `kept`."""
        released = Counter(dict.fromkeys(kept, -1))
        for pages in holders:
            released.update(pages)
            yield sum(released[page] == self._reference_counts[page] for page in pages)

    def take(self) -> int:
        if not self._free:
            self._evict(next(iter(self._idle or self._idle_claimed)))
        page = self._free.pop()
        self._reference_counts[page] = 1
        self.has_draft_kv[page] = False
        return page

    def share(self, pages: Sequence[int]) -> None:
        """Adds a reference to each of these cached pages."""
        for page in pages:
            if not self._reference_counts[page]:
                del self._idle_queue(page)[page]
            self._reference_counts[page] += 1

    def release(self, pages: Sequence[int], evict_first: bool = False) -> None:
        """Drops a reference to each page. With `evict_first`, those that become idle count as the least recent."""
        for page in reversed(pages):  # A prefix's end is evicted first, since it is no use without the beginning.
            self._reference_counts[page] -= 1
            if self._reference_counts[page] > 0:
                continue
            if page in self.cache:
                queue = self._idle_queue(page)
                queue[page] = None
                queue.move_to_end(page, last=not evict_first)
            else:
                self._free.append(page)

    def publish(self, page: int, key: bytes, tokens: bytes, owner: str) -> None:
        """Caches a page that is held. It replaces an idle copy, which would be evicted before the pages after it."""
        if self.cache.has_key(key) and (copy := self.cache.find(key, tokens)):
            self.discard(copy)
        self.cache.publish(page, key, tokens, owner)

    def discard(self, page: int) -> None:
        """Frees a cached page, unless it is held or claimed."""
        if page in self._idle:
            self._evict(page)

    def claim(self, pages: Sequence[int], claimant: Hashable) -> None:
        """Marks cached pages as needed soon. They stay available, but every other page is reused before them."""
        self.share(pages)  # Sharing and then releasing an idle page moves it to the queue in which it now belongs.
        self._claims.setdefault(claimant, {}).update(dict.fromkeys(pages))
        for page in pages:
            self._claimants.setdefault(page, set()).add(claimant)
        self.release(pages)

    def unclaim(self, claimant: Hashable) -> None:
        pages = list(self._claims.pop(claimant, ()))
        self.share(pages)
        for page in pages:
            self._claimants[page].remove(claimant)
            if not self._claimants[page]:
                del self._claimants[page]
        self.release(pages)

    def flush(self, owner: str) -> None:
        """Drops an owner's pages from the cache. Those in use stay with their holders."""
        for page in self.cache.pages_of(owner):
            self._evict(page)

    def _evict(self, page: int) -> None:
        self.cache.forget(page)
        if not self._reference_counts[page]:
            del self._idle_queue(page)[page]
            self._free.append(page)
        for claimant in self._claimants.pop(page, ()):
            del self._claims[claimant][page]

    def _idle_queue(self, page: int) -> OrderedDict[int, None]:
        return self._idle_claimed if page in self._claimants else self._idle
