"""A kernel's memory. Every access is checked against the array's bounds, and against earlier accesses for a race."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jax._src.state import indexing, types

# Accesses of these kinds go through the asynchronous proxy. They see a thread's own accesses to shared memory as
# finished only once it has called `commit_smem`.
_ASYNCHRONOUS_PROXY = {"TMA load", "TMA store", "wgmma"}
_PLAIN = {"access", "atomic", "cp.async"}
_LAYOUT_TRANSFORMS = {"UnswizzleRef", "UntilingTransform"}  # Buffers are kept in their logical shape.


class KernelFaultError(Exception):
    """A bad index, a race or a hang in a kernel."""


@dataclass(eq=False)
class Event:
    """An operation on memory. A time is (thread, tick), and `ends` holds each time at which a thread saw it end."""

    kind: str
    block: tuple
    thread: int
    place: object  # gives the kernel's line when it is called
    number: int
    ends: list = field(default_factory=list)
    commits: list = field(default_factory=list)  # the time of its thread's next `commit_smem`

    def __str__(self):
        return f"the {self.kind} of block {self.block}, thread {self.thread}, at {self.place()}"


class History:
    """All the events of one launch. A buffer remembers their numbers, with 0 for none."""

    def __init__(self):
        self.events = [None]

    def add(self, kind, block, thread, place):
        self.events.append(Event(kind, block, thread, place, len(self.events)))
        return self.events[-1]

    def among(self, numbers):
        low, high = numbers.min(), numbers.max()
        return [self.events[number] for number in ([low] if low == high else np.unique(numbers)) if number]


def _checked(index, size):
    """Checks the index against the axis's size, and converts it for NumPy."""
    if isinstance(index, indexing.Slice):
        start = int(index.start)
        low, high = start, start + (int(index.size) - 1) * index.stride
        index = slice(start, high + 1, index.stride)
    else:
        low, high = np.min(index), np.max(index)
    if low < 0 or high >= size:
        raise KernelFaultError(f"index {low if low < 0 else max(low, size)} is outside an axis of {size}")
    return index if isinstance(index, slice) or np.ndim(index) else int(index)


def view(array, transforms):
    for transform in transforms:
        if isinstance(transform, indexing.NDIndexer):
            array = array[(*map(_checked, transform.indices, array.shape), ...)]
        elif isinstance(transform, tuple):  # an index that a rule has worked out
            array = array[(*map(_checked, transform, array.shape), ...)]
        elif isinstance(transform, types.TransposeTransform):
            array = array.transpose(transform.permutation)
        elif isinstance(transform, types.ReshapeTransform):
            array = array.reshape(transform.shape)
        elif type(transform).__name__ not in _LAYOUT_TRANSFORMS:
            raise NotImplementedError(f"the interpreter has no rule for {transform}")
    return array


class Buffer:
    """An array in global memory, shared memory or a `wgmma` accumulator."""

    def __init__(self, values, space, writable=True):
        self.values = np.asarray(values, order="C")
        self.space = space
        self.writable = writable
        self._readers = {}  # For each thread and kind, the last reader of each element. Earlier ones end before it.

    @classmethod
    def empty(cls, array, space):
        """All bits are set, which is NaN in a float and -1 in an integer."""
        values = np.empty(array.shape, array.dtype)
        values.reshape(-1).view(np.uint8).fill(255)
        return cls(values, space)

    @cached_property
    def _offsets(self):
        return np.arange(self.values.size, dtype=np.int32).reshape(self.values.shape)

    @cached_property
    def _writer(self):
        return np.zeros(self.values.size, np.int32)

    @cached_property
    def _first_reader(self):
        """Blocks run one after another here, so a read by any other block shows in the first."""
        return np.zeros(self.values.size, np.int32)

    def _check_order(self, numbers, event, clock, history):
        for earlier in history.among(numbers):
            if earlier is event or earlier.kind == event.kind == "atomic":
                continue
            if self.space == "accumulator" and earlier.kind == event.kind == "wgmma":
                continue
            if earlier.block != event.block or not any(clock[thread] >= tick for thread, tick in earlier.ends):
                raise KernelFaultError(f"race in {self.space} memory: {event} may overlap {earlier}")
            crosses = self.space == "shared" and event.kind in _ASYNCHRONOUS_PROXY and earlier.kind in _PLAIN
            if crosses and not any(clock[thread] >= tick for thread, tick in earlier.commits):
                raise KernelFaultError(f"race in shared memory: no commit_smem lies between {earlier} and {event}")

    def read(self, transforms, event, clock, history):
        if self.writable:
            offsets = view(self._offsets, transforms).ravel()
            self._check_order(self._writer[offsets], event, clock, history)
            reader = event.thread, event.kind
            if reader not in self._readers:
                self._readers[reader] = np.zeros_like(self._writer)
            self._readers[reader][offsets] = event.number
            if self.space == "global":
                self._first_reader[offsets[self._first_reader[offsets] == 0]] = event.number
        return view(self.values, transforms).copy()

    def write(self, transforms, values, event, clock, history, combine=None):
        """Returns the old values. `combine`, if set, computes what to store from the old values and the new."""
        if not self.writable:
            raise KernelFaultError("the kernel writes to one of its inputs")
        offsets = view(self._offsets, transforms)
        first_reader = [self._first_reader] if self.space == "global" and self._readers else []
        for numbers in (self._writer, *self._readers.values(), *first_reader):
            self._check_order(numbers[offsets.ravel()], event, clock, history)
        for numbers in self._readers.values():
            numbers[offsets] = 0
        self._writer[offsets] = event.number
        before = self.values.reshape(-1)[offsets]
        self.values.reshape(-1)[offsets] = values if combine is None else combine(before, values)
        return before


class Reference(NamedTuple):
    """A part of a buffer, as a twin gets it. An `access` holds the last three arguments of `Buffer.read`."""

    buffer: Buffer
    transforms: tuple

    def read(self, access, *index):
        return self.buffer.read((*self.transforms, index), *access)

    def write(self, access, values, *index, combine=None):
        return self.buffer.write((*self.transforms, index), values, *access, combine)


@dataclass(eq=False)
class Barrier:
    """A memory barrier. Each finished phase records the clocks of the threads that arrived, and the copies that did."""

    arrivals: int
    phases: list = field(default_factory=list)
    arrived: list = field(default_factory=list)
    waits: dict = field(default_factory=dict)  # how many times each thread has waited

    def arrive(self, clock, copies):
        self.arrived.append((list(clock), copies))
        if len(self.arrived) == self.arrivals:
            self.phases.append(self.arrived)
            self.arrived = []
