"""Keeping trained weights in bfloat16. Most steps are under half its spacing, so each is rounded at random."""

from __future__ import annotations

import zlib

from holdall import ops
from holdall.ir.encodings import BFLOAT16
from holdall.ir.sizes import Dim, Shape, product
from holdall.ir.types import INT32
from holdall.ops.functional import KEY_STRIDE, key_of_seed
from holdall.ops.pointwise import UNIFORM
from holdall.ops.tensor import Tensor
from holdall.ops.widening import DROPPED, rounded_at_random

DTYPES = DEFAULT_DTYPE, _ = "float32", BFLOAT16  # How trained weights may be kept.
_COUNTERS_PER_NAME = 1 << 30  # More than any weight has rows and columns. Dropout's counters lie below the first.


class Rounding:
    """One step's rounding, which depends on the seed, the step's number, the weight's name and the index alone."""

    def __init__(self, seed: int, step: Tensor) -> None:
        self._key = step * KEY_STRIDE + key_of_seed(seed)

    def bits(self, name: str, weight: Tensor) -> Tensor:
        """The bfloat16 bits to keep of a weight's new value.

        An element's noise is the sum of its row's and its column's, since a hash for each element would take longer
        than the update. It is still uniform, and that of any two elements is independent.
        """
        first, shape = (zlib.crc32(name.encode()) + 1) * _COUNTERS_PER_NAME, weight.shape
        if weight.ndim < 2:
            return rounded_at_random(weight, self._noise(first, shape))
        rows = self._noise(first, (shape[0], *[1] * (weight.ndim - 1)))
        return rounded_at_random(weight, rows + self._noise(first + shape[0], shape[1:]))

    def _noise(self, first: Dim, shape: Shape) -> Tensor:
        draws = UNIFORM(ops.arange(first, first + product(shape)), self._key)
        return ops.reshape((draws * DROPPED).astype(INT32), shape)
