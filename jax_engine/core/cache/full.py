"""The cache group that keeps every page. Any model has it, since it also holds the tokens that the penalties read."""

from collections.abc import Collection

from jax_engine.core.cache.group import CacheGroup, Hit
from jax_engine.core.sequence import Sequence


class FullGroup(CacheGroup):
    """A sequence starts with pages for all its known tokens. They are in `Sequence.pages`, which every plan lists."""

    name = "full"

    def needed_at(self, boundary: int) -> range:
        return range(boundary)

    def pages_to_start(self, sequence: Sequence, hit: Hit) -> int:
        return sequence.page_count(self._page_size) - hit.boundary

    def start(self, sequence: Sequence, hit: Hit) -> None:
        sequence.pages.extend(hit.cached[self])
        sequence.pages.extend(self.pool.take() for _ in range(self.pages_to_start(sequence, hit)))

    def held(self, sequence: Sequence) -> Collection[int]:
        return sequence.pages

    def advance(self, running: Collection[Sequence]) -> list[Sequence]:
        page_size = self._page_size
        return [
            sequence
            for sequence in running
            if len(sequence.pages) * page_size == sequence.computed < sequence.last_position
        ]

    def grow(self, sequence: Sequence) -> None:
        sequence.pages.append(self.pool.take())

    def reserve(self, sequence: Sequence, tokens: int, running: int) -> bool:
        while len(sequence.pages) * self._page_size < tokens and self.pool.available > running:
            self.grow(sequence)
        return len(sequence.pages) * self._page_size >= tokens

    def publish(self, sequence: Sequence, indices: range) -> None:
        for index in indices:
            self._publish_page(sequence, index, sequence.pages[index])

    def release(self, sequence: Sequence) -> None:
        self.pool.release(sequence.pages)
        del sequence.pages[:]
