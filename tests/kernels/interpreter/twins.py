"""A NumPy twin of each function that a kernel inlines, under the same name. Every index that one uses is checked.

A twin takes the `Thread` that runs it, and then the function's own arguments, with a `Reference` for each reference. It
gives a list of results, which the caller casts to their types, or else a generator that waits.
"""

import numpy as np
from jax._src.state import indexing


def synchronize_block(thread):
    return thread.synchronize()


def synchronize_warp(_):
    """A thread's lanes already act as one."""


def relabel_as_left_operand(_, product):
    return [product]


def _registers(words):
    """A register holds the words of two neighbouring columns, with the first in its low half."""
    return np.ascontiguousarray(words).view(np.uint32) if words.ndim else words.view(np.uint32)


def shift_and_mask(_, fields):
    parts = [_registers(words) >> int(right) << int(left) & _registers(masks) for words, right, left, masks in fields]
    return [np.bitwise_or.reduce(parts).view(np.uint16)]


def permute_bytes(_, *operands):
    first, second, selectors = np.broadcast_arrays(*map(_registers, operands))
    picks = selectors[..., None] >> np.uint32([0, 4, 8, 12]) & 15
    assert picks.max() < 8, "a selector's highest bit would spread the byte's sign"
    return [np.take_along_axis(np.stack([first, second], -1).view(np.uint8), picks, -1).view(np.uint16)]


def multiply_add_fields(thread, fields, factors, addends):
    """A CPU may be set to flush subnormal numbers, so their values are worked out from their bits."""
    (bits,) = shift_and_mask(thread, fields)
    sign, exponent, mantissa = bits >> 15, (bits >> 7 & 255).astype(int), bits & 127
    values = (-1.0) ** sign * (mantissa + 128 * (exponent > 0)) * 2.0 ** (np.maximum(exponent, 1) - 134)
    return [values * factors.astype(np.float64) + addends.astype(np.float64)]


def repeat_each(_, values, times):
    return [values.repeat(times, axis=1)]


def take_column(_, values, column):
    return [values[:, column]]


def gather_elements(thread, source, indices, mask):
    values = np.zeros(mask.shape, source.buffer.values.dtype)
    if mask.any():
        values[mask] = source.read(thread.access(), *(index[mask] for index in indices))
    return [values]


def add_elements(thread, target, indices, amounts):
    if (used := amounts != 0).any():
        distinct, places = np.unique(indices[used], return_inverse=True)
        sums = np.bincount(places, amounts[used]).astype(np.int32)
        target.write(thread.access("atomic"), sums, distinct, combine=np.add)


def append_elements(thread, lists, length, values, takes):
    """A GPU appends in no fixed order, so this reverses the values to expose a kernel that relies on one."""
    if len(taken := np.flatnonzero(takes)[::-1]):
        slots = length.write(thread.access("atomic"), len(taken), 0, combine=np.add) + np.arange(len(taken))
        for target, entries in zip(lists, values, strict=True):
            target.write(thread.access(), entries[taken], slots)


def _columns(array, mask, column, width):
    """The columns of a tile that lie within the array. There are none if no row is wanted."""
    _, columns = array.buffer.values.shape
    assert not array.transforms and columns % 8 == 0 and column % 8 == 0, "a vector would be misaligned"
    return indexing.Slice(int(column), max(min(width, columns - int(column)), 0) if mask.any() else 0)


def copy_rows(thread, source, rows, mask, column, target):
    access = thread.access("cp.async")
    values = np.zeros((len(rows), target.buffer.values.shape[-1]), source.buffer.values.dtype)
    columns = _columns(source, mask, column, values.shape[1])
    if columns.size:
        values[mask, : columns.size] = source.read(access, rows[mask], columns)
    target.write(access, values)


def copy_bytes(thread, source, target):
    access = thread.access("cp.async")
    values = source.read(access)
    assert values.nbytes % 16 == 0
    target.write(access, values)


copy_words = copy_bytes


def scatter_rows(thread, target, rows, mask, column, values):
    columns = _columns(target, mask, column, values.shape[1])
    if columns.size:
        target.write(thread.access(), values[mask, : columns.size], rows[mask], columns)
