"""The cache group of the layers that attend to a sliding window. A sequence gives back the pages that it has passed."""

from array import array
from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np

from jax_engine.core.cache.group import CacheGroup, Hit, likely_resume_points
from jax_engine.core.limits import Limits, pages_behind, smallest_groups
from jax_engine.core.plan import StepPlan
from jax_engine.core.planning import Chunk
from jax_engine.core.sequence import Sequence


@dataclass(slots=True)
class _Table:
    """A sequence's window pages, by their index in the sequence."""

    pages: "array[int]"
    first: int  # The pages before this index are the null page, and the sequence holds the others.
    resume_points: list[int]


class WindowGroup(CacheGroup):
    """A sequence holds its window and its next chunk, and as it computes it trades passed pages for new ones.

    The window is that of its latest boundary, so it can resume from there after a preemption, as can the next turn.
    A passed page stays cached, but is the first to be evicted unless a later request is likely to resume from it.
    """

    name = "window"

    def __init__(self, limits: Limits, overlap: bool) -> None:
        super().__init__(limits.window_pages, limits.block_size)
        budget = limits.max_num_batched_tokens
        smallest = smallest_groups(limits.max_model_len, limits.window, limits.block_size, budget, overlap)
        if limits.window_pages < smallest.window_pages:
            raise ValueError(f"a sequence needs {smallest.window_pages} window pages, not {limits.window_pages}")
        self._span = smallest.window_pages  # the most that a sequence holds, unless it has drafts
        self._behind = pages_behind(limits.window, limits.block_size)
        self._tables: dict[Sequence, _Table] = {}

    def needed_at(self, boundary: int) -> range:
        return range(max(boundary - self._behind, 0), boundary)

    def pages_to_start(self, sequence: Sequence, hit: Hit) -> int:
        first = self.needed_at(hit.boundary).start
        return min(sequence.page_count(self._page_size), first + self._span) - hit.boundary

    def start(self, sequence: Sequence, hit: Hit) -> None:
        first = self.needed_at(hit.boundary).start
        pages = array("i", [0]) * first
        pages.extend(hit.cached[self])
        pages.extend(self.pool.take() for _ in range(self.pages_to_start(sequence, hit)))
        self._tables[sequence] = _Table(pages, first, likely_resume_points(sequence, hit, self._page_size))

    def held(self, sequence: Sequence) -> Collection[int]:
        table = self._tables[sequence]
        return table.pages[table.first :]

    def advance(self, running: Collection[Sequence]) -> list[Sequence]:
        lacking = []
        for sequence, table in self._tables.items():
            index = sequence.computed // self._page_size
            if index - self._behind > table.first or len(table.pages) < len(sequence.pages):
                self._slide(sequence, table, len(running))
                if len(table.pages) == index and sequence.computed < sequence.last_position:
                    lacking.append(sequence)
        return lacking

    def grow(self, sequence: Sequence) -> None:
        self._tables[sequence].pages.append(self.pool.take())

    def reach(self, sequence: Sequence) -> int:
        return min(len(self._tables[sequence].pages) * self._page_size, len(sequence.tokens))

    def reserve(self, sequence: Sequence, tokens: int, running: int) -> bool:
        pages = self._tables[sequence].pages
        while len(pages) * self._page_size < tokens and self.pool.available > running:
            self.grow(sequence)
        return len(pages) * self._page_size >= tokens

    def add_to_plan(self, plan: StepPlan, chunks: list[Chunk]) -> StepPlan:
        tables = array("i")
        for sequence, _, _, _ in chunks:
            pages = self._tables[sequence].pages
            tables += pages
            if len(pages) < len(sequence.pages):
                tables += array("i", [0]) * (len(sequence.pages) - len(pages))
        return replace(plan, window_pages=np.frombuffer(tables, np.int32))

    def publish(self, sequence: Sequence, indices: range) -> None:
        for index in indices:
            self._publish_page(sequence, index, self._tables[sequence].pages[index])

    def release(self, sequence: Sequence) -> None:
        table = self._tables.pop(sequence)
        self.pool.release(table.pages[table.first :])

    def _slide(self, sequence: Sequence, table: _Table, running: int) -> None:
        """Gives back the passed pages, and takes pages for the next chunk.

        It takes more than it gave only while a page is left for each running sequence, so it causes no preemption.
        """
        to_leave = min(self.pool.available, running)
        # A page of the step in flight is kept until that step's flags are read, so that it can be cached.
        first = min(sequence.computed // self._page_size - self._behind, sequence.published)
        for index in range(table.first, first):
            is_wanted = any(index < point <= index + self._behind for point in table.resume_points)
            self.pool.release([table.pages[index]], evict_first=not is_wanted)
            table.pages[index] = 0
            table.first = index + 1
        end = min(len(sequence.pages), table.first + self._span)
        while len(table.pages) < end and self.pool.available > to_leave:
            self.grow(sequence)
