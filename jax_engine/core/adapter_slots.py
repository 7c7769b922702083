"""Decides which adapter each of the devices' slots holds, when requests want more adapters than there are slots.

Only the first sequence in a tenant's queue asks for a slot, and those that ask are served in order. If every slot is in
use, the one with the fewest sequences drains. It still takes new ones until one of its own has ended, since they cost
little while the first are running, and without them a slot would serve one request in each turn.
"""

import itertools
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from jax_engine.core.request.types import Adapter
from jax_engine.core.sequence import Sequence

# Copies an adapter into the slot of this number. It copies one module each time that it is advanced.
WriteAdapter = Callable[[Adapter, int], Iterator[object]]


@dataclass(eq=False)
class _Slot:
    number: int  # from 1, since 0 stands for no adapter
    digest: bytes = b""
    users: dict[Sequence, None] = field(default_factory=dict)
    last_used: int = -1
    has_had_turn: bool = False  # whether a sequence has left it since it got its adapter
    is_draining: bool = False

    @property
    def tenants(self) -> set[str]:
        return {sequence.tenant for sequence in self.users}


class AdapterSlots:
    """The slots, the sequences that run on each, and the sequences that wait for one."""

    def __init__(self, count: int, write: WriteAdapter | None) -> None:
        self.slots = [_Slot(number) for number in range(1, count + 1)]
        self._write = write
        self._by_digest: dict[bytes, _Slot] = {}
        self._asking: dict[str, tuple[Sequence, Adapter]] = {}  # by tenant, oldest first
        self._writes: dict[_Slot, Iterator[object]] = {}  # those that have not finished
        self._clock = itertools.count()

    def is_ready(self, sequence: Sequence) -> bool:
        """Whether a waiting sequence could start, as far as its adapter is concerned."""
        if sequence.adapter is None:
            return True
        slot = self._by_digest.get(sequence.adapter.digest)
        return slot is not None and slot not in self._writes and not (slot.is_draining and slot.has_had_turn)

    def ask(self, first: Sequence) -> None:
        """Notes the first sequence in a tenant's queue. Its adapter gets a slot, which is kept until it starts."""
        if first.adapter is None:
            self._asking.pop(first.tenant, None)
        else:
            self._asking[first.tenant] = first, first.adapter

    def start(self, sequence: Sequence) -> None:
        if sequence.adapter is not None:
            slot = self._by_digest[sequence.adapter.digest]
            slot.users[sequence] = None
            sequence.adapter_slot = slot.number

    def release(self, sequence: Sequence) -> None:
        """Forgets a sequence that is no longer running, or no longer waiting."""
        if sequence.adapter_slot:
            slot = self.slots[sequence.adapter_slot - 1]
            del slot.users[sequence]
            slot.has_had_turn = True
            slot.last_used = next(self._clock)
            sequence.adapter_slot = 0
        elif sequence.tenant in self._asking and self._asking[sequence.tenant][0] is sequence:
            del self._asking[sequence.tenant]

    def allot(self) -> list[Sequence]:
        """Finds a slot for each adapter that is asked for. Returns the sequences that must be preempted for them."""
        victims: list[Sequence] = []
        unreserved = dict.fromkeys(self.slots)
        for slot in self.slots:
            slot.is_draining = False
        provided: set[bytes] = set()
        for tenant, (_, adapter) in self._asking.items():
            if not unreserved:
                break
            if adapter.digest in self._by_digest:
                unreserved.pop(self._by_digest[adapter.digest], None)
            elif adapter.digest not in provided:
                provided.add(adapter.digest)
                slot, is_excess = self._choose(tenant, list(unreserved))
                del unreserved[slot]
                slot.is_draining = bool(slot.users)
                if not slot.users:
                    self._assign(slot, adapter)
                elif is_excess and not victims:
                    victims += slot.users
        return victims

    def write(self, seconds: float) -> None:
        """Goes on copying adapters into their slots for about this long."""
        deadline = time.perf_counter() + seconds
        for slot, steps in list(self._writes.items()):
            for _ in steps:
                if time.perf_counter() > deadline:
                    return
            del self._writes[slot]

    def _choose(self, tenant: str, slots: list[_Slot]) -> tuple[_Slot, bool]:
        """The slot for a tenant to take, and whether its users hold so many more slots that they must give it up."""
        held = Counter(user for slot in self.slots for user in slot.tenants)

        def is_excess(slot: _Slot) -> bool:
            return all(held[user] > held[tenant] + 1 for user in slot.tenants)

        slot = min(slots, key=lambda slot: (not is_excess(slot), len(slot.users), slot.last_used))
        return slot, is_excess(slot)

    def _assign(self, slot: _Slot, adapter: Adapter) -> None:
        assert self._write
        self._by_digest.pop(slot.digest, None)
        self._by_digest[adapter.digest] = slot
        slot.digest = adapter.digest
        slot.has_had_turn = False
        self._writes[slot] = self._write(adapter, slot.number)
