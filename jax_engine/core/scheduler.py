"""Decides which sequences hold pages and which tokens each step computes.

There are no phases. A sequence has known tokens and computed tokens, and each step spends its budget closing that gap.
Chunked prefill, decode, cache hits and resuming after preemption are all this one rule.
"""

import time
from bisect import bisect_left, insort
from collections import Counter
from operator import attrgetter

from jax_engine.core.config import Limits
from jax_engine.core.pages import PagePool
from jax_engine.core.planning import Chunk
from jax_engine.core.sequence import Sequence

_order, _tenant = attrgetter("order"), attrgetter("tenant")


def _gap(sequence: Sequence) -> int:
    return len(sequence.tokens) - sequence.computed


class Scheduler:
    def __init__(self, limits: Limits) -> None:
        self.pool = PagePool(limits.pages)
        self.running: dict[Sequence, None] = {}  # in order of admission
        self.waiting: dict[str, list[Sequence]] = {}  # by tenant, sorted; no list is empty
        self.preemptions = 0
        self._budget = limits.max_num_batched_tokens
        self._seats = min(limits.max_num_seqs, self._budget)  # so that each has a token in every step
        self._page_size = limits.block_size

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
            start = sequence.computed
            if start + 1 < len(sequence.tokens):
                behind.setdefault(sequence.tenant, []).append(sequence)
            elif start < sequence.last_position:  # It is decoding, and its token may be known only to the device.
                chunks.append((sequence, start, start, start + 1))
                sequence.computed = start + 1
        # The tenants share the rest evenly. Those who need least go first, so that what they leave is not lost.
        budget = self._budget - len(chunks)
        for served, sequences in enumerate(sorted(behind.values(), key=lambda each: sum(map(_gap, each)))):
            share = budget // (len(behind) - served)
            for sequence in sequences:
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
                self._preempt(self._short_of_pages())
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

    def _preempt(self, tenant: str) -> None:
        victim = max((sequence for sequence in self.running if sequence.tenant == tenant), key=_order)
        self.remove(victim)
        self.add(victim)
        victim.was_preempted = True
        self.preemptions += 1

    def _admit(self, may_preempt: bool) -> bool:
        """Starts sequences of the tenant that runs the fewest, until each tenant has a step's worth of work."""
        seats, work = Counter(map(_tenant, self.running if self.waiting else ())), None
        while self.waiting:
            is_full = len(self.running) == self._seats
            if is_full and seats.keys() >= self.waiting.keys() and len(seats) == 1:
                break
            work = work or self._work()
            heads = [queue[0] for queue in self.waiting.values() if work[queue[0].tenant] < self._budget]
            if not heads:
                break
            sequence = min(heads, key=lambda head: (seats[head.tenant], head.job.id))
            if not is_full and self._start(sequence):
                seats[sequence.tenant] += 1
                work[sequence.tenant] += _gap(sequence)
            elif (richest := self._who_gives_way(sequence, seats, is_full)) is None:
                break  # Nobody may pass it, or it might never fit.
            elif richest == sequence.tenant:
                work[richest] = self._budget
            elif not may_preempt:
                return False
            else:
                self._preempt(richest)
                seats[richest] -= 1
                work[richest] = self._budget  # It starts nothing more in this step.
        return True

    def _work(self) -> Counter[str]:
        work: Counter[str] = Counter()
        for sequence in self.running:
            work[sequence.tenant] += max(_gap(sequence), 1)
        return work

    def _who_gives_way(self, sequence: Sequence, seats: Counter[str], for_a_seat: bool) -> str | None:
        """The tenant with the most: the sequence's own, or one that can make room and still has more until it has."""
        if seats.keys() | self.waiting.keys() == {sequence.tenant} or not seats:
            return None
        held = seats if for_a_seat else self._pages_held()
        richest, most = held.most_common(1)[0]
        if richest == sequence.tenant:
            return richest
        wanted = 1 if for_a_seat else -(-len(sequence.tokens) // self._page_size)
        lacking = 1 if for_a_seat else wanted + len(self.running) - self.pool.available
        # Its first sequence stays, and so can finish.
        for victim in sorted((each for each in self.running if each.tenant == richest), key=_order)[:0:-1]:
            if lacking > 0 and most > held[sequence.tenant] + wanted:
                freed = 1 if for_a_seat else len(victim.pages)
                most, lacking = most - freed, lacking - freed - (not for_a_seat)
        return richest if lacking <= 0 else None

    def _start(self, sequence: Sequence) -> bool:
        """Gives a waiting sequence pages for all its known tokens, if they fit."""
        cached = self._cached_pages(sequence)
        fresh = -(-len(sequence.tokens) // self._page_size) - len(cached)
        # A page to spare for each running sequence keeps a newcomer from being preempted at once.
        if fresh + self.pool.count_idle(cached) + len(self.running) > self.pool.available:
            return False
        self.remove(sequence)
        self.running[sequence] = None
        self.pool.share(cached)
        sequence.pages.extend(cached + [self.pool.take() for _ in range(fresh)])
        sequence.published = len(cached)
        sequence.computed, sequence.draft_computed = len(cached) * self._page_size, 0
        if sequence.job.scheduled_at is None:
            sequence.job.scheduled_at, sequence.job.cached_tokens = time.monotonic(), sequence.computed
        return True

    def _cached_pages(self, sequence: Sequence) -> list[int]:
        pages: list[int] = []
        while sequence.job.request.cache_root and len(pages) < sequence.first_needing_logits // self._page_size:
            page = self.pool.cache.find(*sequence.page_identity(len(pages), self._page_size))
            if page is None:
                break
            pages.append(page)
        return pages
