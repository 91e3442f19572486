"""A matrix stored as a product reads its right factor: one panel of a few columns after another."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from holdall import _native
from holdall.ir.layout import Layout
from holdall.ir.sizes import typical
from holdall.ir.types import Array, ValueType
from holdall.ir.weights import BAND_BYTES, CHUNK_BYTES, FileWeight, OpenFile, Weight

WIDTH = 16  # kStoredColumns of the kernels. Files hold it, so it can never change.
_FLOAT = np.dtype("float32")
_LINE_BYTES = WIDTH * _FLOAT.itemsize  # One term of one panel.


class Panels(NamedTuple):
    """The geometry of a factor [terms, panel_count * WIDTH]: a weight or, if `transposed`, its transpose."""

    panel_count: int
    terms: int
    transposed: bool

    @classmethod
    def of(cls, matrix: ValueType, transposed: bool) -> Panels | None:
        """A matrix's panels, or None unless they come out even and WIDTH rows, which move together, fit a chunk."""
        if matrix.dtype != _FLOAT or matrix.rank != 2:
            return None
        rows, columns = map(typical, matrix.shape)
        terms, across = (columns, rows) if transposed else (rows, columns)
        fits = rows > 0 and across % WIDTH == 0 and 0 < columns * _LINE_BYTES <= CHUNK_BYTES
        return cls(across // WIDTH, terms, transposed) if fits else None

    @classmethod
    def stored_as(cls, stored: ValueType, transposed: bool) -> Panels | None:
        match stored.shape:
            case int(count), int(terms), width if width == WIDTH and stored.dtype == _FLOAT:
                return cls.of(cls(count, terms, transposed).plain_type, transposed)
        return None

    @property
    def stored_type(self) -> ValueType:
        return ValueType(_FLOAT, (self.panel_count, self.terms, WIDTH))

    @property
    def plain_type(self) -> ValueType:
        shape = self.terms, self.panel_count * WIDTH
        return ValueType(_FLOAT, shape[::-1] if self.transposed else shape)

    @property
    def plain_factor(self) -> Layout:
        """The factor as a view of the weight, were that row-major."""
        return Layout.dense(self.plain_type).transpose((1, 0) if self.transposed else (0, 1))

    @property
    def factor(self) -> Layout:
        """The factor as a view of the panels: [terms, panel_count, WIDTH]."""
        return Layout.dense(self.stored_type).transpose((1, 0, 2))

    @property
    def weight_axes(self) -> tuple[int, ...]:
        """The order of the stored axes in which they run through the weight row by row."""
        return (0, 2, 1) if self.transposed else (1, 0, 2)

    def bands(self, start: int, end: int) -> Iterator[Band]:
        """The bands that hold these bytes of the row-major weight."""
        step = _LINE_BYTES * (self.terms if self.transposed else self.panel_count)  # A panel, or a term of each.
        most, stop = max(BAND_BYTES // step, 1), -(-end // step)
        for first in range(start // step, stop, most):
            count = min(most, stop - first)
            if self.transposed:
                yield Band(first * step, first * step, (count, self.terms, WIDTH))
            else:
                yield Band(first * step, first * _LINE_BYTES, (self.panel_count, count, WIDTH))

    @property
    def panel_bytes(self) -> int:
        return self.terms * _LINE_BYTES

    def runs(self, weight: Weight) -> Iterator[tuple[int, Array]]:
        """Every stored byte once, as stretches and their offsets. The weight is read in its own order."""
        for band in self.bands(0, weight.nbytes):
            rows = np.empty([band.shape[axis] for axis in self.weight_axes], _FLOAT)
            weight.read_into(rows.reshape(-1).view(np.uint8), band.plain_offset)
            for index, run in enumerate(rows.transpose(self.weight_axes)):
                yield band.stored_offset + index * self.panel_bytes, run.flatten().view(np.uint8)


class Band(NamedTuple):
    """Neighbouring rows of a weight. In the stored tensor they are a box of this shape."""

    plain_offset: int
    stored_offset: int
    shape: tuple[int, int, int]


def split_in_panels(matrix: Layout) -> Layout:
    """The matrix with its columns as two axes: the panel, and the place in it."""
    (rows, columns), (down, across) = matrix.shape, matrix.strides
    strides = down, 0 if columns == WIDTH else across * WIDTH, across
    return matrix._replace(shape=(rows, columns // WIDTH, WIDTH), strides=strides)


class PanelWeight(FileWeight):
    """A weight whose file holds `panels`. All but a compiled run read it in row-major order, like any other."""

    def __init__(self, file: OpenFile, offset: int, panels: Panels) -> None:
        super().__init__(file, offset, panels.plain_type)
        self.panels = panels
        self._plain: weakref.ref[Array] | None = None

    def array(self) -> Array:
        """A copy, made once for all who hold it at the same time."""
        raw = self._plain() if self._plain else None
        if raw is None:
            raw = _native.allocate(self.nbytes)
            self.read_into(raw)
            self._plain = weakref.ref(raw)
        return self.shaped(raw)

    def read_into(self, target: Array, start: int = 0) -> None:
        for band in self.panels.bands(start, start + len(target)):
            box = np.empty(band.shape, _FLOAT)
            runs = box.reshape(len(box), -1).view(np.uint8)
            self.file.read_runs(runs, self.offset + band.stored_offset, self.panels.panel_bytes)
            rows = box.transpose(self.panels.weight_axes).ravel().view(np.uint8)[max(start - band.plain_offset, 0) :]
            part = target[max(band.plain_offset - start, 0) :][: len(rows)]
            part[:] = rows[: len(part)]
