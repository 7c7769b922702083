"""The cache group of the recurrent layers. A page of its pool is a slot, which holds their state at one position.

A state cannot be wound back, so a sequence keeps one for each position that it may yet continue from. The prefix cache
holds snapshots, each of which is the state at a boundary, under the key of the page that ends there.

A sequence gets all the slots that it needs when it starts. Snapshots and drafts use only spare ones, and have given
them back by the time that no step is in flight. So neither causes a preemption.
"""

from array import array
from collections.abc import Collection
from dataclasses import dataclass, field, replace

import numpy as np

from jax_engine.core.cache.group import CacheGroup, Hit, likely_resume_points, prompt_boundary
from jax_engine.core.limits import Limits, smallest_groups
from jax_engine.core.plan import StepPlan
from jax_engine.core.planning import Chunk
from jax_engine.core.sequence import Sequence

SNAPSHOT_INTERVAL = 2048  # tokens between the snapshots at fixed positions, which are sparse since a slot is large


@dataclass(slots=True)
class _Slots:
    """The slots that one sequence holds. Only `resumed` is in the prefix cache, so it may write any other."""

    needed: int  # It always holds at least this many in `blank` and `states` together.
    blank: list[int]
    resumed: int  # the snapshot that it started from, until it has moved on from there; otherwise 0
    hit: Hit
    resume_points: list[int]
    states: dict[int, int] = field(default_factory=dict)  # by position, counting those that launched steps will write
    rolling: int = 0  # the boundary of its answer's latest snapshot, if the next is to replace it


def _slots_needed(sequence: Sequence) -> int:
    """If a mask is late, the token before it is computed again. So the state before that token must be kept too."""
    return 2 if sequence.deferred else 1


class RecurrentGroup(CacheGroup):
    """Takes snapshots where a later request is likely to resume, at an answer's latest boundary, and at fixed ones.

    While a sequence runs it claims the snapshots that others are likeliest to share, and no snapshot evicts those.
    """

    name = "recurrent"

    def __init__(self, limits: Limits) -> None:
        super().__init__(limits.state_slots, limits.block_size)
        smallest = smallest_groups(limits.max_model_len, 0, limits.block_size, limits.max_num_batched_tokens, False)
        if limits.state_slots < smallest.state_slots:
            raise ValueError(f"a sequence needs {smallest.state_slots} state slots, not {limits.state_slots}")
        self._interval = -(-SNAPSHOT_INTERVAL // limits.block_size)  # in pages
        self._slots: dict[Sequence, _Slots] = {}
        self._taken_for_drafts = 0  # in this step

    def needed_at(self, boundary: int) -> range:
        return range(max(boundary - 1, 0), boundary)

    def pages_to_start(self, sequence: Sequence, hit: Hit) -> int:
        return _slots_needed(sequence)

    def headroom(self, running: int) -> int:
        """A running sequence never needs another slot. One is left so that a busy engine can keep a shared snapshot."""
        return min(running, 1)

    def start(self, sequence: Sequence, hit: Hit) -> None:
        snapshots = hit.cached[self]
        self.pool.claim(snapshots, sequence)
        needed = _slots_needed(sequence)
        self._slots[sequence] = _Slots(
            needed,
            blank=[self.pool.take() for _ in range(needed)],
            resumed=snapshots[0] if snapshots else 0,
            hit=hit._replace(cached={}),
            resume_points=likely_resume_points(sequence, hit, self._page_size),
        )

    def held(self, sequence: Sequence) -> Collection[int]:
        slots = self._slots[sequence]
        return [*slots.blank, *slots.states.values(), *([slots.resumed] if slots.resumed else [])]

    def advance(self, running: Collection[Sequence]) -> list[Sequence]:
        self._taken_for_drafts = 0
        for sequence, slots in self._slots.items():
            if slots.resumed or slots.blank or len(slots.states) > 1:
                self._settle(sequence, slots)
        return []

    def grow(self, sequence: Sequence) -> None:
        self._slots[sequence].blank.append(self.pool.take())

    def reserve(self, sequence: Sequence, tokens: int, running: int) -> bool:
        """Each position in the chunk needs a slot. Drafts get at most half the spare ones, as they evict snapshots."""
        blank = self._slots[sequence].blank
        wanted = tokens - sequence.computed + 1  # The chunk's first token already counts as computed.
        while len(blank) < wanted and self.pool.unclaimed > self._taken_for_drafts:
            self.grow(sequence)
            self._taken_for_drafts += 1
        return len(blank) >= wanted

    def add_to_plan(self, plan: StepPlan, chunks: list[Chunk]) -> StepPlan:
        reads = array("i")
        writes = array("i")
        for sequence, start, logits_start, end in chunks:
            slots = self._slots[sequence]
            states = slots.states
            if start + 1 == end and start % self._page_size and slots.needed == 1:  # Most decode steps work in place.
                slot = states[end] = states.pop(start)
                reads.append(slot)
                writes.append(slot)
                continue
            reads.append(states.get(start, slots.resumed))
            self._assign(sequence, slots, start, logits_start, end)
            writes.extend(states.get(position, 0) for position in range(start + 1, end + 1))
        return replace(plan, state_reads=np.frombuffer(reads, np.int32), state_writes=np.frombuffer(writes, np.int32))

    def publish(self, sequence: Sequence, indices: range) -> None:
        """The sequence may still need these snapshots itself, so they wait for `advance` or `release`."""

    def release(self, sequence: Sequence) -> None:
        slots = self._slots.pop(sequence)
        self._leave_resumed(slots)
        self.pool.release(slots.blank)
        for position, slot in sorted(slots.states.items()):
            if self._is_snapshot(sequence, slots, position) and position <= sequence.published * self._page_size:
                self._publish_snapshot(sequence, slots, position // self._page_size, slot)
            else:
                self.pool.release([slot])
        self.pool.unclaim(sequence)

    def _assign(self, sequence: Sequence, slots: _Slots, start: int, logits_start: int, end: int) -> None:
        """Finds slots for the states of a chunk that are to be kept."""
        if sequence.drafts:  # Any draft may be rejected, and a step that is not finite is repeated from its start.
            first_kept = start
        elif sequence.deferred and logits_start < end:
            first_kept = end - 1
        else:
            first_kept = end
        for position in range(max(first_kept, start + 1), end + 1):
            slots.states[position] = self._slot_to_write(sequence, slots, first_kept)
        for position in self._snapshots_within(sequence, slots, start, end):
            if position not in slots.states and self.pool.unclaimed:
                slots.states[position] = self.pool.take()

    def _slot_to_write(self, sequence: Sequence, slots: _Slots, first_kept: int) -> int:
        """A slot that is blank or holds a state before `first_kept`. It gives up a snapshot only if none is spare."""
        if slots.blank:
            return slots.blank.pop()
        latest = max(position for position in slots.states if position < first_kept)
        if self._is_snapshot(sequence, slots, latest) and self.pool.unclaimed:
            return self.pool.take()
        return slots.states.pop(latest)

    def _snapshots_within(self, sequence: Sequence, slots: _Slots, start: int, end: int) -> list[int]:
        """The positions in a chunk at which to take a snapshot, with the most useful first."""
        first = start // self._page_size + 1
        last = end // self._page_size
        if first > last:
            return []
        fixed = range(last - last % self._interval, first - 1, -self._interval)
        boundaries = [*(point for point in slots.resume_points if first <= point <= last), last, *fixed]
        positions = (boundary * self._page_size for boundary in boundaries)
        return [position for position in positions if self._is_snapshot(sequence, slots, position)]

    def _is_snapshot(self, sequence: Sequence, slots: _Slots, position: int) -> bool:
        """Whether the state at this position is worth caching."""
        boundary, offset = divmod(position, self._page_size)
        if offset or not sequence.group.request.cache_root:
            return False
        return boundary in slots.resume_points or position > sequence.prompt_length or boundary % self._interval == 0

    def _settle(self, sequence: Sequence, slots: _Slots) -> None:
        """Caches or drops every state but the one that the sequence continues from, and gives back spare slots."""
        computed = sequence.computed
        if computed > slots.hit.boundary * self._page_size:
            self._leave_resumed(slots)
        for position in sorted(slots.states):
            is_snapshot = position < computed and self._is_snapshot(sequence, slots, position)
            if position == computed or (is_snapshot and position > sequence.published * self._page_size):
                continue  # The snapshot's step is still in flight.
            slot = slots.states.pop(position)
            has_enough = len(slots.blank) + len(slots.states) >= slots.needed
            if is_snapshot and (has_enough or self.pool.unclaimed):
                if not has_enough:
                    self.grow(sequence)
                self._publish_snapshot(sequence, slots, position // self._page_size, slot)
            else:
                slots.blank.append(slot)
        while len(slots.blank) + (computed in slots.states) > slots.needed:
            self.pool.release([slots.blank.pop()])

    def _leave_resumed(self, slots: _Slots) -> None:
        if slots.resumed:
            self.pool.release([slots.resumed])
            slots.resumed = 0

    def _publish_snapshot(self, sequence: Sequence, slots: _Slots, boundary: int, slot: int) -> None:
        """Passes a slot from the sequence to the prefix cache."""
        index = self.needed_at(boundary)
        is_new = not self.find(sequence, index)
        is_in_answer = boundary * self._page_size > sequence.prompt_length
        is_resume_point = boundary in slots.resume_points
        self._publish_page(sequence, index.start, slot)
        self.pool.release([slot], evict_first=is_new and not is_in_answer and not is_resume_point)
        if is_in_answer:
            for replaced in self.find(sequence, self.needed_at(slots.rolling)):
                self.pool.discard(replaced)
            slots.rolling = boundary if is_new and boundary % self._interval else 0
        elif boundary in (slots.hit.matched, prompt_boundary(sequence.prompt_length, self._page_size)):
            self.pool.claim(self.find(sequence, index), sequence)
