"""A matrix whose file holds its transpose."""

from __future__ import annotations

import numpy as np

from holdall import _native
from holdall.ir.sizes import typical
from holdall.ir.types import Array
from holdall.ir.weights import CHUNK_BYTES, FileWeight

_BAND_BYTES = CHUNK_BYTES // 2  # Changing the order takes two copies.


class TransposedWeight(FileWeight):
    """A matrix that is read in row-major order like any weight. A compiled run reads the `stored` one in place."""

    def __init__(self, stored: FileWeight) -> None:
        super().__init__(stored.file, stored.offset, stored.type._replace(shape=stored.type.shape[::-1]))
        self.stored = stored

    def array(self) -> Array:
        """A copy, since those who take an array's bytes expect them row by row."""
        raw = _native.allocate(self.nbytes)
        self.read_into(raw)
        return self.shaped(raw)

    def read_into(self, target: Array, start: int = 0) -> None:
        (rows, columns), dtype = map(typical, self.type.shape), self.type.dtype
        row_bytes = columns * dtype.itemsize
        step, stop = max(_BAND_BYTES // row_bytes, 1), -(-(start + len(target)) // row_bytes)
        for top in range(start // row_bytes, stop, step):
            band = np.empty((columns, min(step, stop - top)), dtype)
            self.file.read_runs(band.view(np.uint8), self.offset + top * dtype.itemsize, rows * dtype.itemsize)
            raw = band.T.ravel().view(np.uint8)[max(start - top * row_bytes, 0) :]
            part = target[max(top * row_bytes - start, 0) :][: len(raw)]
            part[:] = raw[: len(part)]
