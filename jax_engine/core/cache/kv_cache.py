"""A model's cache groups as one cache, which is all that the scheduler sees of them."""

from collections.abc import Collection, Iterator
from itertools import accumulate
from typing import NamedTuple

from jax_engine.core.cache.features import FeatureCache
from jax_engine.core.cache.full import FullGroup
from jax_engine.core.cache.group import CacheGroup, Hit
from jax_engine.core.cache.recurrent import RecurrentGroup
from jax_engine.core.cache.window import WindowGroup
from jax_engine.core.limits import Limits
from jax_engine.core.plan import StepPlan
from jax_engine.core.planning import Chunk, make_plan
from jax_engine.core.request.types import Request
from jax_engine.core.sequence import Sequence


class Shortage(NamedTuple):
    """A group that has too few pages available for a sequence to start."""

    group: CacheGroup
    cached: list[int]  # the pages that the sequence would resume from
    fresh: int  # how many others it would take

    def lacking(self, running: int) -> int:
        pool = self.group.pool
        return self.fresh + pool.count_idle(self.cached) + self.group.headroom(running) - pool.available


def victims_needed(candidates: list[Sequence], shortages: list[Shortage], running: int) -> list[Sequence]:
    """The first few candidates whose pages together end all the shortages, or none if all of theirs would not."""
    most = 0
    for shortage in shortages:
        group = shortage.group
        lacking = shortage.lacking(running) - group.headroom(running)
        freed = accumulate(group.pool.freed_by(map(group.held, candidates), kept=shortage.cached))
        enough = (count for count, total in enumerate(freed, 1) if total >= lacking + group.headroom(running - count))
        if not (count := next(enough, 0)):
            return []
        most = max(most, count)
    return candidates[:most]


class KVCache:
    """Says where a sequence can resume and what it needs to advance, and takes back what it can give up.

    `running` is the number of running sequences.
    """

    def __init__(self, limits: Limits, overlap: bool) -> None:
        self.full = FullGroup(limits.pages, limits.block_size)
        self.groups: list[CacheGroup] = [self.full]  # The full group is first, since the others follow its pages.
        if limits.window:
            self.groups.append(WindowGroup(limits, overlap))
        if limits.state_slots:
            self.groups.append(RecurrentGroup(limits))
        self.features = FeatureCache()
        self.page_size = limits.block_size
        self._keeps_crops_whole = limits.keeps_crops_whole

    @property
    def usage(self) -> float:
        """The share of the fullest group's pool that sequences hold. Any thread may ask."""
        return max(1 - group.pool.available / group.pool.size for group in self.groups)

    @property
    def available_pages(self) -> int:
        return self.full.pool.available

    def flush(self, owner: str) -> None:
        """Drops an owner's cached pages, snapshots and features."""
        self.features.flush(owner)
        for group in self.groups:
            group.pool.flush(owner)

    def clear(self) -> None:
        """Drops every owner's cached pages, snapshots and features."""
        self.features.flush()
        for group in self.groups:
            for owner in group.pool.cache.owners:
                group.pool.flush(owner)

    def resumable(self, request: Request, boundary: int) -> int:
        """The last boundary up to this one that cuts no crop whose tokens see each other."""
        while self._keeps_crops_whole:
            position = boundary * self.page_size
            if (outside := request.crops.last_outside(position)) == position:
                break
            boundary = outside // self.page_size
        return boundary

    def find(self, sequence: Sequence) -> Hit:
        """The longest prefix of a waiting sequence from which every group can resume."""
        request = sequence.group.request
        limit = sequence.first_needing_logits // self.page_size if request.cache_root else 0
        pages = self.full.find(sequence, range(limit))
        boundary = self.resumable(request, len(pages))
        cached: dict[CacheGroup, list[int]] = {}
        while len(cached) < len(self.groups) - 1:
            group = self.groups[-1 - len(cached)]  # The later groups need fewer pages, so they are quicker to ask.
            needed = group.needed_at(boundary)
            cached[group] = group.find(sequence, needed)
            if len(cached[group]) < len(needed):  # Every boundary between the missing page and this one needs it too.
                boundary = self.resumable(request, needed[len(cached[group])])
                cached.clear()
        cached[self.full] = pages[:boundary]
        return Hit(boundary, len(pages), cached)

    def shortages(self, sequence: Sequence, hit: Hit, running: int) -> list[Shortage]:
        """What keeps a waiting sequence from starting. It is empty if the sequence can start now."""
        needs = (Shortage(group, hit.cached[group], group.pages_to_start(sequence, hit)) for group in self.groups)
        return [need for need in needs if need.lacking(running) > 0]

    def hold(self, hit: Hit) -> None:
        """Keeps a hit's pages from being evicted. `start` must follow."""
        for group in self.groups:
            group.pool.share(hit.cached[group])

    def start(self, sequence: Sequence, hit: Hit) -> None:
        for group in self.groups:
            group.start(sequence, hit)
        sequence.published = hit.boundary
        sequence.computed = hit.boundary * self.page_size
        sequence.draft_computed = 0

    def advance(self, running: Collection[Sequence]) -> Iterator[tuple[Sequence, CacheGroup]]:
        """Takes back what the sequences have passed, and yields each that must grow in a group before its next token.

        The caller must have the group grow the sequence, or release it, before it asks for the next.
        """
        for group in self.groups:
            for sequence in group.advance(running):
                yield sequence, group

    def computable(self, sequence: Sequence) -> int:
        """How many of a running sequence's known tokens the next step could compute."""
        return min(group.reach(sequence) for group in self.groups) - sequence.computed

    def reserve(self, sequence: Sequence, tokens: int, running: int) -> bool:
        """Tries to make room for drafts that bring a sequence to this many tokens, and returns whether there is room.

        It uses only what the running sequences can spare, so drafts never cause a preemption.
        """
        return all(group.reserve(sequence, tokens, running) for group in self.groups)

    def plan(self, chunks: list[Chunk]) -> StepPlan:
        """The plan of the next step, which must then be launched."""
        plan = make_plan(chunks)
        for group in self.groups:
            plan = group.add_to_plan(plan, chunks)
        return plan

    def publish(self, sequence: Sequence, count: int) -> None:
        """Caches the full pages of the first `count` tokens. Call it only once they are known to be finite."""
        indices = range(sequence.published, count // self.page_size)
        sequence.published = indices.stop
        if sequence.group.request.cache_root:
            for group in self.groups:
                group.publish(sequence, indices)

    def release(self, sequence: Sequence) -> None:
        for group in self.groups:
            group.release(sequence)
