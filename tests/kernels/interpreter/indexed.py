"""NumPy's form of each function that kernels/gpu/sampler/indexed.py inlines. Every index that it uses is checked."""

from typing import NamedTuple

import numpy as np
from jax._src.state import indexing

from tests.kernels.interpreter.memory import Buffer


class Memory(NamedTuple):
    """A reference as an inlined function gets it. `now` starts an access."""

    buffer: Buffer
    transforms: tuple
    now: object

    def _at(self, indices):
        return *self.transforms, indexing.NDIndexer(indices, (0,) * len(indices), indices[0].shape)

    def read(self, *indices):
        return self.buffer.read(self._at(indices), *self.now())

    def write(self, indices, values):
        self.buffer.write(self._at((indices,)), values, *self.now())

    def fetch_and_add(self, indices, amounts):
        """The indices are distinct."""
        return self.buffer.write(self._at((indices,)), amounts, *self.now("atomic"), np.add)


def load_each(_, source, *indices):
    return [source.read(*indices)]


def add_each(_, target, indices, amounts):
    if (used := amounts != 0).any():
        distinct, places = np.unique(indices[used], return_inverse=True)
        target.fetch_and_add(distinct, np.bincount(places, amounts[used]).astype(np.int32))


def append_each(_, length, takes, lists, values):
    """A GPU appends in no fixed order, so this one's is not that of the ids."""
    if len(taken := np.flatnonzero(takes)[::-1]):
        slots = length.fetch_and_add(np.zeros(1, int), len(taken)) + np.arange(len(taken))
        for target, entries in zip(lists, values, strict=True):
            target.write(slots, entries[taken])


TWINS = {twin.__name__: twin for twin in (load_each, add_each, append_each)}


def run(leaves, now, *, mgpu_fn, flat_ret_ty, pytree_args, pytree_ref_transforms, **_):
    count = pytree_args.num_leaves
    operands = zip(leaves[:count], pytree_ref_transforms.unflatten(leaves[count:]), strict=True)
    arguments = [value if transforms is None else Memory(value, transforms, now) for value, transforms in operands]
    return TWINS[mgpu_fn.__name__](flat_ret_ty, *pytree_args.unflatten(arguments))
