"""Comparing and transposing weights a piece at a time, so that none becomes resident."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from holdall.ir.sizes import typical
from holdall.ir.types import Array
from holdall.ir.weights import CHUNK_BYTES, FileWeight, HeldWeight, TransposedWeight, Weight

_TILE_SIDE = 768
_STRIP_COLUMNS = 16  # So many columns of a tile fit in the cache, where transposing them is quick.


def elements(weight: Weight, start: int, count: int) -> Array:
    """At most `count` elements, from the flat position `start` on."""
    itemsize = weight.type.dtype.itemsize
    raw = np.empty(min(count * itemsize, weight.nbytes - start * itemsize), np.uint8)
    weight.read_into(raw, start * itemsize)
    return raw.view(weight.type.dtype)


def is_filled_with(weight: Weight, number: float) -> bool:
    return bool((elements(weight, 0, 16) == number).all()) and all(
        (np.frombuffer(chunk, weight.type.dtype) == number).all() for chunk in weight.chunks()
    )


def diagonal_sample(matrix: Weight) -> bytes:
    """A few entries that transposing leaves in place."""
    rows, columns = map(typical, matrix.type.shape)
    last = min(rows, columns) - 1
    positions = (0, last // 2 * (columns + 1), last * (columns + 1), rows * columns - 1)
    return b"".join(elements(matrix, position, 1).tobytes() for position in positions)


def _tile(matrix: Weight, top: int, left: int, height: int, width: int) -> Array:
    rows, columns = map(typical, matrix.type.shape)
    tile = np.empty((min(height, rows - top), min(width, columns - left)), matrix.type.dtype)
    for row, target in enumerate([tile.reshape(-1)] if tile.shape[1] == columns else tile, top):
        matrix.read_into(target.view(np.uint8), (row * columns + left) * tile.itemsize)
    return tile


def _columns(tile: Array) -> Iterator[Array]:
    for left in range(0, tile.shape[1], _STRIP_COLUMNS):
        yield from tile[:, left : left + _STRIP_COLUMNS].copy().T.copy()


class Payload(NamedTuple):
    """The numbers of a tensor in a file: a weight, or the transpose of one."""

    weight: Weight
    transposed: bool = False

    @property
    def nbytes(self) -> int:
        return self.weight.nbytes

    def runs(self) -> Iterator[tuple[int, Array]]:
        """Every byte once, as stretches and their offsets. Each is valid until the next is asked for."""
        if self.transposed and isinstance(self.weight, TransposedWeight):
            yield from Payload(self.weight.stored).runs()
            return
        if not self.transposed:
            for index, chunk in enumerate(self.weight.chunks()):
                yield index * CHUNK_BYTES, np.frombuffer(chunk, np.uint8)
            return
        rows, columns = map(typical, self.weight.type.shape)
        # Other weights work out whole rows, or gather them from all over a file, for each piece that is read.
        width = min(columns, _TILE_SIDE) if type(self.weight) in (FileWeight, HeldWeight) else columns
        height = max(_TILE_SIDE**2 // width, 1)
        for left in range(0, columns, width):
            for top in range(0, rows, height):
                for column, run in enumerate(_columns(_tile(self.weight, top, left, height, width)), left):
                    yield (column * rows + top) * run.itemsize, run.view(np.uint8)

    def matches(self, other: Weight) -> bool:
        dtype, shape = self.weight.type
        return other.type == (dtype, shape[::-1] if self.transposed else shape) and all(
            run.tobytes() == elements(other, offset // dtype.itemsize, len(run) // dtype.itemsize).tobytes()
            for offset, run in self.runs()
        )
