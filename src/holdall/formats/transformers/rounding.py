"""Rounding weights to 16 bits as they are written, and how much of what a training learned that would lose."""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np

from holdall.io.payloads import elements
from holdall.io.safetensors import BFLOAT16
from holdall.ir.types import FLOAT32, Array, DType
from holdall.ir.weights import CHUNK_BYTES, Weight

MOST_LOST = 0.1  # The norm of the rounding errors, as a share of the norm of what training changed.
_PIECE = CHUNK_BYTES // 16  # Elements at a time, so that all the temporaries together take about a chunk.


def _rounded(numbers: Array, dtype: DType) -> Array:
    """Float32 numbers as the nearest of a narrower type, with ties to even."""
    if dtype != BFLOAT16:
        with np.errstate(over="ignore"):
            return numbers.astype(dtype)
    bits = numbers.view(np.uint32)
    nearest = (bits + (0x7FFF + ((bits >> 16) & 1))) >> 16
    return np.where(np.isnan(numbers), 0x7FC0, nearest).astype(np.uint16).view(BFLOAT16)


def _widened(numbers: Array) -> Array:
    if numbers.dtype != BFLOAT16:
        return numbers.astype(FLOAT32)
    return (numbers.view(np.uint16).astype(np.uint32) << 16).view(FLOAT32)


class Retyped(Weight):
    """The bits of a weight, under the type that a file's header gives them."""

    def __init__(self, bits: Weight, dtype: DType) -> None:
        self.type, self._bits = bits.type._replace(dtype=dtype), bits

    def array(self) -> Array:
        return self._bits.array().view(self.type.dtype)

    def read_into(self, target: Array, start: int = 0) -> None:
        self._bits.read_into(target, start)


class Rounded(Weight):
    """A float32 weight in the type that a file stores it in."""

    def __init__(self, weight: Weight, dtype: DType) -> None:
        self.type, self._weight = weight.type._replace(dtype=dtype), weight

    def array(self) -> Array:
        raw = np.empty(self.nbytes, np.uint8)
        self.read_into(raw)
        return self.shaped(raw)

    def read_into(self, target: Array, start: int = 0) -> None:
        size = self.type.dtype.itemsize
        for done in range(0, len(target), _PIECE * size):
            part, (first, skipped) = target[done : done + _PIECE * size], divmod(start + done, size)
            numbers = elements(self._weight, first, -(-(skipped + len(part)) // size))
            part[:] = _rounded(numbers, self.type.dtype).view(np.uint8)[skipped:][: len(part)]


def lost_share(changes: Iterable[tuple[Weight, Weight, DType]]) -> float:
    """Compares what rounding would change with what training did, over weights given as (before, after, type).

    The result is the ratio of the two norms: 1 if all the weights round back to what they were, and infinite if one
    overflows.
    """
    learned = lost = 0.0
    for before, after, dtype in changes:
        for start in range(0, after.nbytes // FLOAT32.itemsize, _PIECE):
            new = elements(after, start, _PIECE)
            with np.errstate(over="ignore", invalid="ignore"):
                learned += float(np.square(new - elements(before, start, _PIECE)).sum(dtype=np.float64))
                lost += float(np.square(new - _widened(_rounded(new, dtype))).sum(dtype=np.float64))
    if not math.isfinite(lost):
        return math.inf
    return math.sqrt(lost / learned) if learned else 0.0
