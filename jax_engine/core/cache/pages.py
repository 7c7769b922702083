"""Who holds each page of the KV pool. A page is held, idle in the prefix cache, or free."""

from collections import Counter, OrderedDict
from collections.abc import Hashable, Iterable, Iterator, Sequence

from jax_engine.core.cache.prefix_cache import PrefixCache


class PagePool:
    def __init__(self, pages: int) -> None:
        self.cache = PrefixCache()
        self.drafted = [False] * (pages + 1)  # whether a draft model has filled its own page of this id
        self._holders = [0] * (pages + 1)
        self._free = list(range(pages, 0, -1))  # A stack, so that a light load touches little memory.
        self._idle: OrderedDict[int, None] = OrderedDict()  # The least recently used is first.
        self._awaited: OrderedDict[int, None] = OrderedDict()  # the same, for the idle pages that have a claim
        self._claimants: dict[int, set[Hashable]] = {}  # by page; no set is empty
        self._claims: dict[Hashable, dict[int, None]] = {}  # by claimant, in order

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle) + len(self._awaited)

    def count_idle(self, pages: Sequence[int]) -> int:
        return sum(not self._holders[page] for page in pages)

    def freed_by(self, holders: Iterable[Sequence[int]], kept: Sequence[int]) -> Iterator[int]:
        """How many more pages would be available as each of these let go in turn, if `kept` were held anyway."""
        let_go = Counter(dict.fromkeys(kept, -1))
        for pages in holders:
            let_go.update(pages)
            yield sum(let_go[page] == self._holders[page] for page in pages)

    def take(self) -> int:
        if not self._free:
            self._evict(next(iter(self._idle or self._awaited)))
        page = self._free.pop()
        self._holders[page], self.drafted[page] = 1, False
        return page

    def share(self, pages: Sequence[int]) -> None:
        for page in pages:
            if not self._holders[page]:
                del self._queue(page)[page]
            self._holders[page] += 1

    def release(self, pages: Sequence[int]) -> None:
        for page in reversed(pages):  # A prefix's end is evicted first, since it is no use without the beginning.
            self._holders[page] -= 1
            if self._holders[page] > 0:
                continue
            if page in self.cache:
                self._queue(page)[page] = None
            else:
                self._free.append(page)

    def claim(self, pages: Sequence[int], claimant: Hashable) -> None:
        """These cached pages will be wanted soon. They stay available, but every other page is reused before them."""
        self.share(pages)
        self._claims.setdefault(claimant, {}).update(dict.fromkeys(pages))
        for page in pages:
            self._claimants.setdefault(page, set()).add(claimant)
        self.release(pages)

    def unclaim(self, claimant: Hashable) -> None:
        self.share(pages := list(self._claims.pop(claimant, ())))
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
        if not self._holders[page]:
            del self._queue(page)[page]
            self._free.append(page)
        for claimant in self._claimants.pop(page, ()):
            del self._claims[claimant][page]

    def _queue(self, page: int) -> OrderedDict[int, None]:
        return self._awaited if page in self._claimants else self._idle
