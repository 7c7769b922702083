"""A range check on every access that an interpreted Pallas kernel makes to memory.

The interpreter clamps or wraps a bad index, where a GPU would read or write another array's memory. It runs a kernel by
replacing each access with that primitive's discharge rule. Importing this module wraps those rules for good, so no
kernel and no cached trace can go around the check.
"""

from contextlib import contextmanager
from functools import reduce

import jax
import jax.numpy as jnp
from jax import lax
from jax._src import source_info_util
from jax._src.pallas import primitives as pallas
from jax._src.pallas.triton import primitives as triton
from jax._src.state import discharge
from jax._src.state import primitives as state
from jax._src.state.indexing import NDIndexer, Slice

_faults = []


@contextmanager
def range_check():
    """Raises IndexError at the end if a kernel went out of range. Read the kernels' results before then."""
    _faults.clear()
    yield
    faults = sorted(set(_faults))
    _faults.clear()
    if faults:
        raise IndexError("\n".join(faults))


def _lanes(indexer):
    """Each axis's indices, shaped to broadcast against the access's mask."""
    slices = sum(isinstance(index, Slice) for index in indexer.indices)
    for index in indexer.indices:
        if isinstance(index, Slice):
            slices -= 1
            index = index.start + index.stride * jnp.arange(index.size)
        yield jnp.reshape(index, jnp.shape(index) + (1,) * slices)


def _check(indexer, mask):
    place = source_info_util.summarize(source_info_util.current(), num_frames=2)
    unsigned = [index.astype(jnp.uint32) for index in _lanes(indexer)]  # A negative index becomes a large one.
    strays = [jnp.where(mask & (index >= size), index, 0) for index, size in zip(unsigned, indexer.shape, strict=True)]
    worst = reduce(jnp.maximum, strays).max().astype(jnp.int32)

    def record(index):
        _faults.append(f"index {index} is outside an array of shape {indexer.shape}, at {place}")

    # Only a fault leaves the compiled code, which keeps the check cheap.
    lax.cond(worst != 0, lambda: jax.debug.callback(record, worst), lambda: None)


def _wrap(primitive, mask_place=None):
    rule = discharge._discharge_rules[primitive]

    def checked(*arguments, **parameters):
        tree = parameters["tree" if mask_place is None else "args_tree"]
        operands = tree.unflatten(arguments[len(arguments) - tree.num_leaves :])
        views, mask = (operands, None) if mask_place is None else (operands[1], operands[mask_place])
        for view in views:
            if isinstance(view, NDIndexer) and view.indices:
                _check(view, mask if view is views[-1] and mask is not None else True)
        return rule(*arguments, **parameters)

    discharge._discharge_rules[primitive] = checked


for _primitive in (state.get_p, state.swap_p, state.addupdate_p):
    _wrap(_primitive)
_wrap(pallas.load_p, mask_place=2)
_wrap(pallas.swap_p, mask_place=3)
_wrap(triton.atomic_rmw_p, mask_place=3)
