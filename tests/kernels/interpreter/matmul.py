"""NumPy's form of each function that kernels/gpu/matmul inlines. They are called as those in indexed.py are."""

import numpy as np
from jax._src.state import indexing


def multiply_add_field(types, words, shift, mask, factors, addends):
    """A CPU may be set to flush subnormal numbers, so their values are worked out from their bits."""
    bits = (words >> shift) & mask
    assert bits.max() < 256, "bfloat16 is linear only in its low byte"
    return [(bits * 2.0**-133 * factors.astype(np.float64) + addends.astype(np.float64)).astype(types[0].dtype)]


def take_column(_, values, column):
    return [values[:, column]]


def gather_elements(_, source, indices, mask):
    values = np.zeros(indices.shape, np.int32)
    if mask.any():
        values[mask] = source.read(indices[mask])
    return [values]


def _tile(array, rows, mask, column, width):
    """The index of the tile's wanted rows, and how many of its columns are within the array."""
    _, columns = array.buffer.values.shape
    assert not array.transforms and columns % 8 == 0 and column % 8 == 0, "a vector would be misaligned"
    count = max(min(width, columns - int(column)), 0) if mask.any() else 0
    return [(rows[mask], indexing.Slice(int(column), count))], count


def copy_rows(_, source, rows, mask, column, target):
    access = target.now("cp.async")
    values = np.zeros((len(rows), target.buffer.values.shape[-1]), source.buffer.values.dtype)
    index, count = _tile(source, rows, mask, column, values.shape[1])
    if count:
        values[mask, :count] = source.buffer.read(index, *access)
    target.buffer.write(target.transforms, values, *access)


def copy_bytes(_, source, target):
    access = target.now("cp.async")
    values = source.buffer.read(source.transforms, *access)
    assert values.nbytes % 16 == 0
    target.buffer.write(target.transforms, values, *access)


def scatter_rows(_, target, rows, mask, column, values):
    index, count = _tile(target, rows, mask, column, values.shape[1])
    if count:
        target.buffer.write(index, values[mask, :count], *target.now())


TWINS = {
    twin.__name__: twin
    for twin in (multiply_add_field, take_column, gather_elements, copy_rows, copy_bytes, scatter_rows)
}
