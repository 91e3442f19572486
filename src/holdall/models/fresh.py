"""The first values of a new head or adapter."""

from __future__ import annotations

import math

import numpy as np

from holdall import _native
from holdall.ir.types import Array, DType, ValueType
from holdall.ir.weights import Weight
from holdall.ops.creation import arange
from holdall.ops.functional import KEY_STRIDE
from holdall.ops.interpreter import at_once
from holdall.ops.pointwise import UNIFORM
from holdall.ops.tensor import constant

_BAND_ELEMENTS = 1 << 15


class _DrawnWeight(Weight):
    """Random numbers that are drawn again whenever they are read. Kept, they would lie beside the trained ones."""

    def __init__(self, shape: tuple[int, int], dtype: DType, inputs: int, key: int) -> None:
        self.type, self._width, self._inputs, self._key = ValueType(dtype, shape), shape[1], inputs, key

    def array(self) -> Array:
        raw = _native.allocate(self.nbytes)
        self.read_into(raw)
        return self.shaped(raw)

    def read_into(self, target: Array, start: int = 0) -> None:
        row_bytes = max(self._width * self.type.dtype.itemsize, 1)
        step, stop = max(_BAND_ELEMENTS // max(self._width, 1), 1), -(-(start + len(target)) // row_bytes)
        for top in range(start // row_bytes, stop, step):
            raw = self._rows(top, min(top + step, stop)).ravel().view(np.uint8)[max(start - top * row_bytes, 0) :]
            part = target[max(top * row_bytes - start, 0) :][: len(raw)]
            part[:] = raw[: len(part)]

    def _rows(self, start: int, stop: int) -> Array:
        with at_once():
            keys = constant(self._key, "int64") * KEY_STRIDE + arange(start, stop)[:, None]
            draws = UNIFORM(arange(self._width), keys)
            return ((draws * 2 - 1) / math.sqrt(self._inputs)).astype(self.type.dtype).numpy()


def fresh_weight(shape: tuple[int, int], dtype: DType, inputs: int, key: int) -> Weight:
    """A random weight, drawn as PyTorch starts a linear layer with so many inputs."""
    return _DrawnWeight(shape, dtype, inputs, key)
