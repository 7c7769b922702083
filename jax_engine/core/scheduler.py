"""Decides which sequences hold pages and which tokens each step computes.

There are no phases. A sequence has known tokens and computed tokens, and each step spends its budget closing that gap.
Chunked prefill, decode, cache hits and resuming after preemption are all this one rule.

A sequence that lacks pages holds up nobody who fits. It takes a ticket, and those who start later give way to it as
soon as that would make it fit.
"""

import heapq
import itertools
import math
import time
from bisect import bisect_left, insort
from collections import Counter
from operator import attrgetter
from typing import NamedTuple

from jax_engine.core.cache.pages import PagePool
from jax_engine.core.config import Limits
from jax_engine.core.plan import Fit
from jax_engine.core.planning import Chunk
from jax_engine.core.sequence import Sequence

_order, _tenant, _pages, _sits_out = map(attrgetter, ("order", "tenant", "pages", "sits_out"))

# Looking for room takes the engine's thread. So finding cached pages counts as work, and a sequence that found no room
# waits one more step to try again for each so many pages that it found, and tenants that are looking too.
_LOOKUPS_A_TOKEN = 16
_LOOKUPS_A_RETRY = 512
_TENANTS_A_RETRY = 32
_FARTHEST_PASSER = 8192  # in its tenant's queue


class _Room(NamedTuple):
    """A sequence that can start with these cached pages, once the victims have been preempted."""

    sequence: Sequence
    cached: list[int]
    victims: list[Sequence]


def _ticket(sequence: Sequence) -> float:
    return math.inf if sequence.ticket is None else sequence.ticket


def _gap(sequence: Sequence) -> int:
    return len(sequence.tokens) - sequence.computed


class Scheduler:
    def __init__(self, limits: Limits, fit: Fit) -> None:
        self.pool = PagePool(limits.pages)
        self.running: dict[Sequence, None] = {}  # in order of admission
        self.waiting: dict[str, list[Sequence]] = {}  # by tenant, sorted; no list is empty
        self.preemptions = 0
        self._budget = limits.max_num_batched_tokens
        self._fit = fit
        self._seats = min(limits.max_num_seqs, self._budget)  # so that each has a token in every step
        self._page_size = limits.block_size
        self._tickets = itertools.count()
        self._attempts = 0  # at admission, of which a step makes one

    def add(self, sequence: Sequence) -> None:
        insort(self.waiting.setdefault(sequence.tenant, []), sequence, key=_order)

    def remove(self, sequence: Sequence) -> None:
        """Takes out a running or waiting sequence, and gives back its pages."""
        if sequence in self.running:
            del self.running[sequence]
            self.pool.release(sequence.pages)
            del sequence.pages[:]
            return
        queue = self.waiting[sequence.tenant]
        del queue[bisect_left(queue, sequence.order, key=_order)]
        if not queue:
            del self.waiting[sequence.tenant]

    def schedule(self, may_preempt: bool) -> list[Chunk]:
        """The next step, whose tokens count as computed from here on. It is empty if it may not preempt and must."""
        if not (self._grow(may_preempt) and self._admit(may_preempt)):
            return []
        chunks: list[Chunk] = []
        behind: dict[str, list[Sequence]] = {}
        for sequence in self.running:
            if sequence.sits_out:
                continue
            start = sequence.computed
            if start + 1 < len(sequence.tokens):
                behind.setdefault(sequence.tenant, []).append(sequence)
            elif start < sequence.last_position:  # It is decoding, and its token may be known only to the device.
                chunks.append((sequence, start, start, start + 1))
                sequence.computed = start + 1
        needs = {tenant: sum(map(_gap, sequences)) for tenant, sequences in behind.items()}
        budget = self._fit(min(len(chunks) + sum(needs.values()), self._budget)) - len(chunks)
        # The tenants share the rest evenly. Those who need least go first, so that what they leave is not lost.
        for served, tenant in enumerate(sorted(needs, key=needs.__getitem__)):
            share = budget // (len(behind) - served)
            for sequence in behind[tenant]:
                if count := min(share, _gap(sequence)):
                    start, end = sequence.computed, sequence.computed + count
                    chunks.append((sequence, start, min(max(start, sequence.first_needing_logits), end), end))
                    sequence.computed, share, budget = end, share - count, budget - count
        return chunks

    def reserve(self, sequence: Sequence, tokens: int) -> bool:
        """Makes room for drafts, if that leaves a page for each running sequence. They never cause a preemption."""
        while len(sequence.pages) * self._page_size < tokens and self.pool.available > len(self.running):
            sequence.pages.append(self.pool.take())
        return len(sequence.pages) * self._page_size >= tokens

    def publish(self, sequence: Sequence, count: int) -> None:
        """Offers the cache the full pages among these tokens. Call it once the flags have shown that they are sound."""
        while sequence.published < count // self._page_size and sequence.job.request.cache_root:
            key, tokens = sequence.page_identity(sequence.published, self._page_size)
            self.pool.cache.publish(sequence.pages[sequence.published], key, tokens, sequence.job.request.cache_owner)
            sequence.published += 1

    def _grow(self, may_preempt: bool) -> bool:
        size = self._page_size
        for sequence in [each for each in self.running if len(each.pages) * size == each.computed < each.last_position]:
            while not self.pool.available and sequence in self.running:
                if not may_preempt:
                    return False
                self._preempt(self._last_of(self._short_of_pages()))
            if sequence in self.running:
                sequence.pages.append(self.pool.take())
        return True

    def _short_of_pages(self) -> str:
        """The tenant with the most pages. A tenant's only sequence gives way once, or a long one might never finish."""
        seats = Counter(map(_tenant, self.running))
        spared = {each.tenant for each in self.running if each.was_preempted and seats[each.tenant] == 1}
        others = (tenant for tenant, _ in self._pages_held().most_common() if tenant not in spared)
        return next(others, max(self.running, key=lambda sequence: sequence.job.id).tenant)

    def _pages_held(self) -> Counter[str]:
        held: dict[str, set[int]] = {}  # A page that several sequences share counts once.
        for sequence in self.running:
            held.setdefault(sequence.tenant, set()).update(sequence.pages)
        return Counter({tenant: len(pages) for tenant, pages in held.items()})

    def _last_of(self, tenant: str) -> Sequence:
        return max((sequence for sequence in self.running if sequence.tenant == tenant), key=_order)

    def _preempt(self, victim: Sequence) -> None:
        self.remove(victim)
        self.add(victim)
        victim.was_preempted = True
        victim.ticket = next(self._tickets)
        self.preemptions += 1

    def _admit(self, may_preempt: bool) -> bool:
        """Starts sequences of the tenant that runs the fewest, until each has a step's worth of work or lacks room."""
        if not self.waiting:
            return True
        self._attempts += 1
        seats = Counter(map(_tenant, self.running))
        work: Counter[str] = Counter()
        is_alone = len(seats.keys() | self.waiting.keys()) == 1
        if is_alone and len(self.running) == self._seats and not any(map(_sits_out, self.running)):
            return True
        for sequence in self.running:
            work[sequence.tenant] += 0 if sequence.sits_out else max(_gap(sequence), 1)
        turns = sorted(self._turn(tenant, seats) for tenant in self.waiting)  # a heap
        while turns:
            tenant = heapq.heappop(turns)[-1]
            if work[tenant] >= self._budget:
                continue
            head = self.waiting[tenant][0]
            if (room := self._room(head, seats) or self._room_to_pass(head, seats)) is None:
                continue
            if room.victims and not may_preempt:
                return False
            self.pool.share(room.cached)
            for victim in room.victims:
                self._preempt(victim)
                seats[victim.tenant] -= 1
                work[victim.tenant] = self._budget  # It starts nothing more in this step.
            self._start(room.sequence, room.cached)
            seats[tenant] += 1
            work[tenant] += _gap(room.sequence) + len(room.cached) // _LOOKUPS_A_TOKEN
            if tenant in self.waiting:
                heapq.heappush(turns, self._turn(tenant, seats))
        return True

    def _turn(self, tenant: str, seats: Counter[str]) -> tuple[int, float, int, str]:
        head = self.waiting[tenant][0]
        return seats[tenant], _ticket(head), head.job.id, tenant

    def _room(self, sequence: Sequence, seats: Counter[str]) -> _Room | None:
        """How a waiting sequence can start now, with pages for all its known tokens."""
        unseated = self._unseated(sequence, seats) if len(self.running) == self._seats else []
        if unseated is None or (self._attempts < sequence.next_try and self.running):
            return None
        sequence.load(self._page_size)
        cached = self._cached_pages(sequence)
        # A page to spare for each running sequence keeps a newcomer from being preempted at once.
        needed = self._pages_for(sequence) - len(cached) + self.pool.count_idle(cached) + len(self.running)
        if (lacking := needed - self.pool.available) <= 0:
            return _Room(sequence, cached, unseated)
        for givers in self._richer, self._passers:
            if victims := self._enough(givers(sequence, seats), lacking, cached):
                return _Room(sequence, cached, victims)
        if sequence.ticket is None and sequence is self.waiting[sequence.tenant][0]:
            sequence.ticket = next(self._tickets)
        sequence.next_try = self._attempts + len(cached) // _LOOKUPS_A_RETRY + len(self.waiting) // _TENANTS_A_RETRY
        return None

    def _room_to_pass(self, head: Sequence, seats: Counter[str]) -> _Room | None:
        """For a sequence behind its tenant's first, which must wait: a far smaller one, or one that needs no mask."""
        behind = itertools.islice(self.waiting[head.tenant], 1, _FARTHEST_PASSER)
        if len(self.running) == self._seats and self._is_stalled(head.tenant, seats):
            passer = next((each for each in behind if not each.deferred), None)
        elif head.ticket is not None and len(self.waiting[head.tenant]) > 1:
            passed = sum(len(each.pages) for each in self._passed(head) if each.tenant == head.tenant)
            spare = max(self.pool.available - len(self.running), 1)
            longest = min(self._pages_for(head) // 2 - passed, spare) * self._page_size
            passer = next((each for each in behind if each.prompt_length <= longest and each.length <= longest), None)
        else:
            return None
        return self._room(passer, seats) if passer else None

    def _is_stalled(self, tenant: str, seats: Counter[str]) -> bool:
        """Whether most of its seats are taken by sequences that wait for their masks."""
        if seats[tenant] < 2:
            return False
        return 2 * sum(each.sits_out and each.tenant == tenant for each in self.running) > seats[tenant]

    def _unseated(self, sequence: Sequence, seats: Counter[str]) -> list[Sequence] | None:
        """Who gives up a seat: a tenant that then still has as many, or the sequence's own if that is stalled."""
        richest, most = seats.most_common(1)[0]
        if most > seats[sequence.tenant] + 1:
            return [self._last_of(richest)]
        if not sequence.deferred and self._is_stalled(sequence.tenant, seats):
            return [
                max((each for each in self.running if each.sits_out and each.tenant == sequence.tenant), key=_order)
            ]
        return None

    def _richer(self, sequence: Sequence, seats: Counter[str]) -> list[Sequence]:
        """The sequences that the tenant with the most pages can give up while it has more than this one's would."""
        if all(count < 2 for tenant, count in seats.items() if tenant != sequence.tenant):
            return []
        held = self._pages_held()
        richest, most = held.most_common(1)[0]
        # Its first sequence stays, and so can finish.
        givers = sorted((each for each in self.running if each.tenant == richest), key=_order)[:0:-1]
        fair = held[sequence.tenant] + self._pages_for(sequence)
        for count, freed in enumerate(self.pool.freed_by(map(_pages, givers), kept=())):
            if most <= fair:
                return givers[:count]
            most -= freed
        return givers

    def _passed(self, sequence: Sequence) -> list[Sequence]:
        """Those that started while it waited for pages. Its own tenant's more urgent ones had the right to."""
        later = (each for each in self.running if _ticket(each) > _ticket(sequence))
        return [each for each in later if each.tenant != sequence.tenant or each.order > sequence.order]

    def _passers(self, sequence: Sequence, seats: Counter[str]) -> list[Sequence]:
        """Those that passed it give way, largest first, once its tenant has no others. So it is never starved."""
        passers = self._passed(sequence)
        if seats[sequence.tenant] > sum(each.tenant == sequence.tenant for each in passers):
            return []
        return sorted(passers, key=lambda each: -len(each.pages))

    def _enough(self, givers: list[Sequence], lacking: int, cached: list[int]) -> list[Sequence]:
        """As many of them as make up for the pages that are lacking. If all of them would not, nobody is preempted."""
        for count, freed in enumerate(self.pool.freed_by(map(_pages, givers), kept=cached), 1):
            lacking -= freed + 1  # Its page to spare comes too.
            if lacking <= 0:
                return givers[:count]
        return []

    def _pages_for(self, sequence: Sequence) -> int:
        return -(-sequence.length // self._page_size)

    def _start(self, sequence: Sequence, cached: list[int]) -> None:
        """It already holds the cached pages."""
        self.remove(sequence)
        self.running[sequence] = None
        sequence.pages.extend(cached + [self.pool.take() for _ in range(self._pages_for(sequence) - len(cached))])
        sequence.published = len(cached)
        sequence.computed, sequence.draft_computed = len(cached) * self._page_size, 0
        if sequence.ticket is None:
            sequence.ticket = next(self._tickets)
        if sequence.job.scheduled_at is None:
            sequence.job.scheduled_at, sequence.job.cached_tokens = time.monotonic(), sequence.computed

    def _cached_pages(self, sequence: Sequence) -> list[int]:
        pages: list[int] = []
        while sequence.job.request.cache_root and len(pages) < sequence.first_needing_logits // self._page_size:
            page = self.pool.cache.find(*sequence.page_identity(len(pages), self._page_size))
            if page is None:
                break
            pages.append(page)
        return pages
