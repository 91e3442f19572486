"""Where a value's elements lie in the storage that holds it. Strides and offsets count elements."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from holdall.ir.sizes import Dim, Shape, product, typical
from holdall.ir.types import DType, ValueType


class Layout(NamedTuple):
    """A strided view of a storage. Every axis of size 1 has stride 0, so that equal placements compare equal."""

    dtype: DType
    shape: Shape
    strides: Shape
    offset: Dim = 0

    @classmethod
    def dense(cls, value_type: ValueType, order: Sequence[int] | None = None) -> Layout:
        """A contiguous layout. `order` lists the axes from outermost to innermost, and is row-major by default."""
        strides: list[Dim] = [0] * value_type.rank
        step: Dim = 1
        for axis in reversed(range(value_type.rank) if order is None else order):
            if value_type.shape[axis] != 1:
                strides[axis] = step
                step = step * value_type.shape[axis]
        return cls(value_type.dtype, value_type.shape, tuple(strides))

    @property
    def has_dense_rows(self) -> bool:
        """Whether neighbours along the last axis are neighbours in memory."""
        return self.shape[-1] == 1 or self.strides[-1] == 1

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def type(self) -> ValueType:
        return ValueType(self.dtype, self.shape)

    def order(self) -> list[int]:
        """The axes from outermost to innermost. Those without a stride keep their places."""
        moving = [axis for axis, stride in enumerate(self.strides) if stride != 0]
        ranked = iter(sorted(moving, key=lambda axis: -abs(typical(self.strides[axis]))))
        return [next(ranked) if stride != 0 else axis for axis, stride in enumerate(self.strides)]

    def transpose(self, axes: Sequence[int]) -> Layout:
        shape, strides = tuple(self.shape[axis] for axis in axes), tuple(self.strides[axis] for axis in axes)
        return Layout(self.dtype, shape, strides, self.offset)

    def broadcast_to(self, shape: Shape) -> Layout:
        return Layout(self.dtype, shape, (0,) * (len(shape) - self.rank) + self.strides, self.offset)

    def slice(self, axis: int, start: Dim, count: Dim, step: int = 1) -> Layout:
        stride = self.strides[axis]
        return Layout(
            self.dtype,
            replaced(self.shape, axis, count),
            replaced(self.strides, axis, 0 if count == 1 else stride * step),
            self.offset + start * stride,
        )

    def reshape(self, shape: Shape) -> Layout | None:
        """The same elements in row-major order under another shape, or None if that needs a copy."""
        if shape == self.shape:
            return self
        if 0 in shape:
            return Layout.dense(ValueType(self.dtype, shape))
        runs: list[tuple[Dim, Dim]] = []  # The count and stride of each stretch of evenly spaced elements.
        for size, stride in zip(self.shape, self.strides, strict=True):
            if runs and size != 1 and runs[-1][1] == size * stride:
                runs[-1] = (runs[-1][0] * size, stride)
            elif size != 1:
                runs.append((size, stride))
        strides: list[Dim] = []
        used: Dim = 1
        for size in reversed(shape):
            if size == 1:
                strides.append(0)
                continue
            if not runs:
                return None
            strides.append(runs[-1][1] * used)
            used = used * size
            if used == runs[-1][0]:
                runs.pop()
                used = 1
        if runs and self != Layout.dense(self.type):  # A dense layout takes any shape, however its sizes are spelt.
            return None
        return Layout(self.dtype, shape, tuple(reversed(strides)), self.offset)

    def merge(self, *groups: int) -> Layout | None:
        """One axis for each group of so many neighbouring axes, or None if that needs a copy."""
        if groups.count(1) == len(groups) == self.rank:
            return self
        shape, start = [], 0
        for count in groups:
            shape.append(product(self.shape[start : start + count]))
            start += count
        return self.reshape(tuple(shape))


def replaced(shape: Shape, axis: int, size: Dim) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])
