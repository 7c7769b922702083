"""Decides which sequences hold pages and which tokens each step computes.

There are no phases. A sequence has known tokens and computed tokens, and each step spends its budget closing that gap.
Chunked prefill, decode, cache hits and resuming after preemption are all this one rule.
"""

from bisect import bisect_left, insort
from collections import Counter
from itertools import chain
from operator import attrgetter

from jax_engine.core.config import Limits
from jax_engine.core.pages import PagePool
from jax_engine.core.planning import Chunk
from jax_engine.core.sequence import Sequence

_order = attrgetter("order")


class Scheduler:
    def __init__(self, limits: Limits) -> None:
        self.pool = PagePool(limits.pages)
        self.running: dict[Sequence, None] = {}  # in order of admission, so decoding comes before the newest prefill
        self.waiting: dict[str, list[Sequence]] = {}  # by tenant, sorted; no list is empty
        self.preemptions = 0
        self._limits = limits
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
        size = self._page_size
        for sequence in [each for each in self.running if len(each.pages) * size == each.computed < each.last_position]:
            while not self.pool.available and sequence in self.running:
                if not may_preempt:
                    return []
                self._preempt()
            if sequence in self.running:
                sequence.pages.append(self.pool.take())
        budget, chunks = self._limits.max_num_batched_tokens, []
        for sequence in chain(list(self.running), iter(self._admit, None)):
            start = first_logit = sequence.computed
            end = start + 1  # A decoding sequence's token may be known only to the device.
            if end < len(sequence.tokens):
                end = min(start + budget, len(sequence.tokens))
                first_logit = min(max(start, sequence.first_needing_logits), end)
            elif start == sequence.last_position:
                continue
            chunks.append((sequence, start, first_logit, end))
            sequence.computed = end
            budget -= end - start
            if not budget:
                break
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
            self.pool.cache.publish(sequence.pages[sequence.published], key, tokens, sequence.tenant)
            sequence.published += 1

    def _preempt(self) -> None:
        held: dict[str, set[int]] = {}  # A page that several sequences share counts once.
        for sequence in self.running:
            held.setdefault(sequence.tenant, set()).update(sequence.pages)
        tenant = max(held, key=lambda tenant: len(held[tenant]))
        victim = max((sequence for sequence in self.running if sequence.tenant == tenant), key=_order)
        self.remove(victim)
        self.add(victim)
        self.preemptions += 1

    def _admit(self) -> Sequence | None:
        """Starts the first waiting sequence of the tenant that runs the fewest, if all its known tokens fit."""
        if not self.waiting or len(self.running) == self._limits.max_num_seqs:
            return None
        load = Counter(sequence.tenant for sequence in self.running) if len(self.waiting) > 1 else Counter()
        sequence = min((queue[0] for queue in self.waiting.values()), key=lambda s: (load[s.tenant], s.job.id))
        cached = self._cached_pages(sequence)
        fresh = -(-len(sequence.tokens) // self._page_size) - len(cached)
        # A page to spare for each running sequence keeps a newcomer from being preempted at once.
        if fresh + self.pool.count_idle(cached) + len(self.running) > self.pool.available:
            return None
        self.remove(sequence)
        self.running[sequence] = None
        self.pool.share(cached)
        sequence.pages.extend(cached + [self.pool.take() for _ in range(fresh)])
        sequence.published = len(cached)
        sequence.computed, sequence.draft_computed = len(cached) * self._page_size, 0
        if sequence.job.cached_tokens is None:
            sequence.job.cached_tokens = sequence.computed
        return sequence

    def _cached_pages(self, sequence: Sequence) -> list[int]:
        pages: list[int] = []
        while sequence.job.request.cache_root and len(pages) < sequence.first_needing_logits // self._page_size:
            page = self.pool.cache.find(*sequence.page_identity(len(pages), self._page_size))
            if page is None:
                break
            pages.append(page)
        return pages
