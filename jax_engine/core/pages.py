"""Who holds each page of the KV pool. A page is held, idle in the prefix cache, or free."""

from collections import OrderedDict
from collections.abc import Sequence

from jax_engine.core.prefix_cache import PrefixCache


class PagePool:
    def __init__(self, pages: int) -> None:
        self.cache = PrefixCache()
        self.drafted = [False] * (pages + 1)  # whether a draft model has filled its own page of this id
        self._holders = [0] * (pages + 1)
        self._free = list(range(pages, 0, -1))  # A stack, so that a light load touches little memory.
        self._idle: OrderedDict[int, None] = OrderedDict()  # The least recently used is first.

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    def count_idle(self, pages: Sequence[int]) -> int:
        return sum(page in self._idle for page in pages)

    def take(self) -> int:
        if self._free:
            page = self._free.pop()
        else:
            page, _ = self._idle.popitem(last=False)
            self.cache.forget(page)
        self._holders[page], self.drafted[page] = 1, False
        return page

    def share(self, pages: Sequence[int]) -> None:
        for page in pages:
            self._holders[page] += 1
            self._idle.pop(page, None)

    def release(self, pages: Sequence[int]) -> None:
        for page in reversed(pages):  # A prefix's end is evicted first, since it is no use without the beginning.
            self._holders[page] -= 1
            if self._holders[page] > 0:
                continue
            if page in self.cache:
                self._idle[page] = None
            else:
                self._free.append(page)

    def flush(self, tenant: str) -> None:
        """Drops a tenant's pages from the cache. Those in use stay with their holders."""
        for page in self.cache.pages_of(tenant):
            self.cache.forget(page)
            if page in self._idle:
                del self._idle[page]
                self._free.append(page)
