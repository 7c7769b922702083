"""A tensor that is still on the disk, so that a host which holds only some of its shards reads only those."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

Region = tuple[slice, ...]  # a start and a stop for every axis


@dataclass(frozen=True)
class LazyTensor:
    """It can be sliced, transposed, cast and concatenated with no reading. `np.asarray` then reads the result."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    read: Callable[[Region], np.ndarray]

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.read(tuple(slice(0, size) for size in self.shape)), dtype)

    def __getitem__(self, index: tuple[Any, ...]) -> "LazyTensor":
        """Takes slices of the first axes, with no step. The last may be an array of ascending indices instead."""
        if index and isinstance(index[-1], np.ndarray):
            return self[index[:-1]]._take(index[-1], axis=len(index) - 1)
        cuts = (*index, *[slice(None)] * (len(self.shape) - len(index)))
        kept = [range(size)[cut] for size, cut in zip(self.shape, cuts, strict=True)]

        def read(region: Region) -> np.ndarray:
            spans = (span[cut] for span, cut in zip(kept, region, strict=True))
            return self.read(tuple(slice(span.start, span.stop) for span in spans))

        return LazyTensor(tuple(map(len, kept)), self.dtype, read)

    def _take(self, indices: np.ndarray, axis: int) -> "LazyTensor":
        def read(region: Region) -> np.ndarray:
            wanted = indices[region[axis]]
            span = slice(int(wanted[0]), int(wanted[-1]) + 1)
            return self.read((*region[:axis], span, *region[axis + 1 :])).take(wanted - span.start, axis)

        return LazyTensor((*self.shape[:axis], len(indices), *self.shape[axis + 1 :]), self.dtype, read)

    @property
    def mT(self) -> "LazyTensor":
        """The transpose of a matrix, or of each matrix in a stack."""

        def swapped(axes: tuple[Any, ...]) -> tuple[Any, ...]:
            return (*axes[:-2], axes[-1], axes[-2])

        return LazyTensor(swapped(self.shape), self.dtype, lambda region: self.read(swapped(region)).mT)

    def cast(self, convert: Callable[[np.ndarray], Any]) -> "LazyTensor":
        dtype = convert(np.zeros(0, self.dtype)).dtype
        return replace(self, dtype=dtype, read=lambda region: convert(self.read(region)))

    def with_first_axis(self) -> "LazyTensor":
        return LazyTensor((1, *self.shape), self.dtype, lambda region: self.read(region[1:])[None])


def concatenate(pieces: Sequence[Any]) -> LazyTensor:
    """Joins lazy tensors and arrays along the first axis."""
    ends = list(accumulate(map(len, pieces), initial=0))

    def read(region: Region) -> np.ndarray:
        rows, *rest = region
        parts = [
            np.asarray(piece[slice(max(rows.start - start, 0), rows.stop - start), *rest])
            for piece, (start, stop) in zip(pieces, pairwise(ends), strict=True)
            if start < rows.stop and rows.start < stop
        ]
        return np.concatenate(parts) if len(parts) > 1 else parts[0]

    return LazyTensor((ends[-1], *pieces[0].shape[1:]), pieces[0].dtype, read)
