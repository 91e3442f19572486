"""The ways in which one kernel call can be cut.

A cut sees each operand's storage as rows of `span` elements, of which an iteration covers the same part. Two calls that
cut a storage with one span agree on its pieces, whatever views they have of it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from holdall import _native
from holdall.plan.costs import CALL_SECONDS, MEMORY_BYTE_SECONDS, MEMORY_RUN_SECONDS
from holdall.plan.problem import Cut

NO_LABEL = -1


class Operand(NamedTuple):
    item_bytes: int
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    labels: tuple[int, ...]

    @property
    def touched_bytes(self) -> int:
        return self.item_bytes * math.prod(
            size for size, stride in zip(self.shape, self.strides, strict=True) if stride
        )

    def span(self, axis: int) -> int:
        """The row length along an axis, or 0 unless all others stay within one of its steps or move by whole rows."""
        span = self.strides[axis] * self.shape[axis]
        if span <= 0:
            return 0
        moves = zip(self.shape, self.strides, strict=True)
        reaches = [(size - 1) * stride for other, (size, stride) in enumerate(moves) if other != axis and stride % span]
        low = self.offset % span + sum(reach for reach in reaches if reach < 0)
        return span if low >= 0 and low + sum(map(abs, reaches)) < self.strides[axis] else 0

    def in_tile(self, axis: int, units: int, piece: int) -> Operand:
        span = self.span(axis)
        part = span // units * piece
        return self._replace(
            offset=self.offset // span * part + self.offset % span,
            shape=tuple(size // units * piece if each == axis else size for each, size in enumerate(self.shape)),
            strides=tuple(stride if stride % span else stride // span * part for stride in self.strides),
        )


class Axis(NamedTuple):
    """A direction in which a call can be cut. `dims` and `span_bytes` go by operand: -1 and 0 where it is uncut."""

    label: int
    extent: int
    quantum: int  # A piece is a multiple of this, which keeps the blocks of a sum whole.
    dims: tuple[int, ...]
    span_bytes: tuple[int, ...]
    summed: bool  # Some output is a sum along it. Those are the uncut ones.
    iteration_seconds: float


@dataclass(frozen=True)
class Geometry:
    """The operands of one call at known sizes, and the axes along which it can be cut."""

    operands: tuple[Operand, ...]
    input_count: int
    period: int

    @cached_property
    def axes(self) -> list[Axis]:
        if any(0 in operand.shape for operand in self.operands):
            return []
        labels = dict.fromkeys(label for operand in self.operands for label in operand.labels if label != NO_LABEL)
        return [axis for label in labels if (axis := self._axis(label))]

    def _axis(self, label: int) -> Axis | None:
        """The axis of a label, if it can be cut. Of an operand's dimensions with that label, the outermost is cut."""
        dims, spans, extent, terms = [], [], 1, 1
        for operand in self.operands:
            long = [dim for dim, each in enumerate(operand.labels) if each == label and operand.shape[dim] > 1]
            dims.append(long[0] if long else -1)
            spans.append(operand.span(long[0]) * operand.item_bytes if long else 0)
            if long:
                extent, terms = operand.shape[long[0]], math.prod(operand.shape[dim] for dim in long[1:])
        outputs = list(zip(dims, spans, strict=True))[self.input_count :]
        summed = any(dim < 0 for dim, _ in outputs)
        if extent == 1 or not all(dim < 0 or span for dim, span in outputs):
            return None
        even = self.period % _native.SUM_BLOCK == 0 or self.period >= extent * terms
        block = 1 if not summed or self.period == 1 else _native.SUM_BLOCK if even else self.period
        quantum = block // math.gcd(block, terms)
        return Axis(label, extent, quantum, tuple(dims), tuple(spans), summed, self._iteration_seconds(dims, spans))

    def _iteration_seconds(self, dims: Sequence[int], spans: Sequence[int]) -> float:
        """What each further piece costs: a call, a pass over all that is not cut, and shorter runs in the rest."""
        seconds = CALL_SECONDS
        for index, (operand, dim, span) in enumerate(zip(self.operands, dims, spans, strict=True)):
            if dim < 0:
                seconds += operand.touched_bytes * MEMORY_BYTE_SECONDS * (1 if index < self.input_count else 2)
            elif span:
                seconds += operand.touched_bytes // span * MEMORY_RUN_SECONDS
        return seconds

    def cuts(self, axis: Axis, tiled: Sequence[bool]) -> tuple[Cut, ...]:
        parts = zip(self.operands, axis.dims, axis.span_bytes, tiled, strict=True)
        return tuple([Cut(dim, span // operand.item_bytes * in_tile) for operand, dim, span, in_tile in parts])

    def in_piece(self, axis: Axis, tiled: Sequence[bool], units: int, piece: int) -> Geometry:
        """The call on one of some equal pieces. Inner loops may cut that along the same axis again."""
        operands = []
        for operand, dim, in_tile in zip(self.operands, axis.dims, tiled, strict=True):
            shape = tuple(size // units * piece if each == dim else size for each, size in enumerate(operand.shape))
            operands.append(operand.in_tile(dim, units, piece) if in_tile else operand._replace(shape=shape))
        return Geometry(tuple(operands), self.input_count, self.period)

    def inside_loop(self, axis: Axis, tiled: Sequence[bool], units: int, piece: int) -> Geometry:
        """The call as a loop's body sees it. An operand that is not in a tile keeps its whole shape."""
        operands = []
        for operand, dim, in_tile in zip(self.operands, axis.dims, tiled, strict=True):
            labels = tuple(NO_LABEL if label == axis.label else label for label in operand.labels)
            operands.append((operand.in_tile(dim, units, piece) if in_tile else operand)._replace(labels=labels))
        return Geometry(tuple(operands), self.input_count, self.period)
