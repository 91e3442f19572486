"""Stacks of matrices, such as a layer's experts, whose parts a format may keep as tensors of their own."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from holdall import _native
from holdall.ir.encodings import EncodedWeight, stored_form
from holdall.ir.sizes import Shape, typical
from holdall.ir.types import Array, ValueType
from holdall.ir.weights import FileWeight, Weight

MOST_EXPERTS = 1 << 12  # Each is a few objects here, so a file must not claim any number of them.


class Pieced(Weight):
    """A weight that is put together from others as it is read."""

    def array(self) -> Array:
        raw = _native.allocate(self.nbytes)
        self.read_into(raw)
        return self.shaped(raw)


class Joined(Pieced):
    """A weight whose rows are those of its parts, one after another. The parts all have one type."""

    def __init__(self, parts: Sequence[Weight], leading: Shape) -> None:
        self.type, self.parts = ValueType(parts[0].type.dtype, (*leading, parts[0].type.shape[-1])), parts

    def read_into(self, target: Array, start: int = 0) -> None:
        part_bytes, done = self.parts[0].nbytes, 0
        while done < len(target):
            number, skipped = divmod(start + done, part_bytes)
            piece = target[done : done + part_bytes - skipped]
            self.parts[number].read_into(piece, skipped)
            done += len(piece)


class _Stretch(Pieced):
    def __init__(self, source: Weight, start: int, value_type: ValueType) -> None:
        self.type, self._source, self._start = value_type, source, start

    def read_into(self, target: Array, start: int = 0) -> None:
        self._source.read_into(target, self._start + start)


def joined(parts: Sequence[Weight], leading: Shape) -> Weight:
    """The rows of the parts, under these leading sizes. If the parts have one encoding, so has the whole."""
    if len(encodings := {*map(_encoding, parts)}) == 1 and (encoding := encodings.pop()):
        return EncodedWeight(Joined([*map(stored_form, parts)], leading), encoding)
    return Joined(parts, leading)


def reshaped(weight: Weight, shape: Shape) -> Weight:
    """The same numbers under another shape. Those in a file stay there."""
    if type(weight) is FileWeight:
        return FileWeight(weight.file, weight.offset, weight.type._replace(shape=shape))
    return _Stretch(weight, 0, weight.type._replace(shape=shape))


def split(weight: Weight, count: int) -> Sequence[Weight]:
    """A weight's rows as so many equal matrices, each in the encoding and the place that it has."""
    if isinstance(weight, EncodedWeight):
        return [EncodedWeight(each, weight.encoding) for each in split(weight.stored, count)]
    if isinstance(weight, Joined) and len(weight.parts) == count:
        return weight.parts
    dtype, columns, step = weight.type.dtype, typical(weight.type.shape[-1]), weight.nbytes // count
    part = ValueType(dtype, (step // dtype.itemsize // columns, columns))
    if type(weight) is FileWeight:
        return [FileWeight(weight.file, weight.offset + index * step, part) for index in range(count)]
    return [_Stretch(weight, index * step, part) for index in range(count)]


def _encoding(weight: Weight) -> str | None:
    return weight.encoding if isinstance(weight, EncodedWeight) else None


class Band(NamedTuple):
    """A matrix of a stack or half of its rows, as a file has them."""

    encoding: str | None
    nbytes: int


class InFiles(NamedTuple):
    """Where a stack lies. All its matrices have the same bands."""

    bands: tuple[Band, ...]
    parts: Sequence[FileWeight]  # The stored form of each band of each matrix.

    def extents(self) -> Array:
        """The descriptor, the offset and the size of each part."""
        return np.array([(each.file.descriptor, each.offset, each.nbytes) for each in self.parts], np.int64)


def stack_size(weight: Weight) -> int:
    """How many matrices a weight has, or 0 unless it is a stack that may be taken apart."""
    count = typical(weight.type.shape[0]) if weight.type.rank == 3 and weight.nbytes else 0
    return count if count <= MOST_EXPERTS else 0


def in_files(stack: Weight) -> InFiles | None:
    """Where a stack's matrices lie, or None unless it is a stack and runs can read them all from files."""
    stored = stored_form(stack)
    if not (count := stack_size(stack)) or type(stored) not in (FileWeight, Joined):
        return None
    parts = stored.parts if isinstance(stored, Joined) else split(stored, count)
    encodings, step = [_encoding(stack) or _encoding(each) for each in parts], len(parts) // count
    files = [each for each in map(stored_form, parts) if type(each) is FileWeight]
    if step not in (1, 2) or encodings != encodings[:step] * count or len(files) < len(parts):
        return None
    return InFiles(tuple(Band(encodings[band], files[band].nbytes) for band in range(step)), files)
