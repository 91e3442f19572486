"""Where a parameter's numbers are: in memory, in a file, or nowhere because they are all zero."""

from __future__ import annotations

import errno
import os
import stat
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import TypeAlias

import numpy as np

from holdall import _native
from holdall.base.errors import ModelError
from holdall.ir.sizes import typical
from holdall.ir.types import Array, ValueType

CHUNK_BYTES = 1 << 20
BAND_BYTES = CHUNK_BYTES // 2  # Changing the order takes two copies.


class Weight(ABC):
    """A parameter's numbers, in row-major order. Only `array` may make more than a chunk of them resident."""

    type: ValueType

    @property
    def nbytes(self) -> int:
        return typical(self.type.nbytes)

    @abstractmethod
    def array(self) -> Array:
        """The numbers, read-only."""

    @abstractmethod
    def read_into(self, target: Array, start: int = 0) -> None:
        """Fills a flat uint8 array with the bytes from `start` on."""

    def chunks(self) -> Iterator[memoryview]:
        """All the bytes, in order. Each chunk is valid until the next is asked for."""
        buffer = np.empty(min(self.nbytes, CHUNK_BYTES), np.uint8)
        for start in range(0, self.nbytes, CHUNK_BYTES):
            chunk = buffer[: self.nbytes - start]
            self.read_into(chunk, start)
            yield chunk.data

    def shaped(self, raw: Array) -> Array:
        array = raw.view(self.type.dtype).reshape([typical(size) for size in self.type.shape])
        array.flags.writeable = False
        return array


Weights: TypeAlias = Mapping[str, Weight]


class HeldWeight(Weight):
    """A weight in memory, as an array that nobody will change."""

    def __init__(self, array: Array) -> None:
        self.type = ValueType(array.dtype, array.shape)
        self._raw = np.ascontiguousarray(array).reshape(-1).view(np.uint8)

    def array(self) -> Array:
        return self.shaped(self._raw)

    def read_into(self, target: Array, start: int = 0) -> None:
        target[:] = self._raw[start : start + len(target)]


class ZeroWeight(Weight):
    def __init__(self, value_type: ValueType) -> None:
        self.type = value_type

    def array(self) -> Array:
        return self.shaped(_native.allocate(self.nbytes))

    def read_into(self, target: Array, start: int = 0) -> None:
        target[:] = 0


class OpenFile:
    """A file kept open for reading, so that renaming, deleting or replacing it later changes nothing.

    Once it is watched, a write to the file itself is an error for every later read.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = os.fspath(path)
        self.descriptor = os.open(self.path, os.O_RDONLY | os.O_NONBLOCK)
        self._closer = _native.closer_of(self.descriptor)
        self._watched: os.stat_result | None = None

    def watch(self) -> os.stat_result:
        self._watched = os.fstat(self.descriptor)
        return self._watched

    def require_unchanged(self) -> None:
        if self._watched is None:
            return
        then, now = self._watched, os.fstat(self.descriptor)
        if (now.st_size, now.st_mtime_ns) != (then.st_size, then.st_mtime_ns):
            change = (
                f"cut short, from {then.st_size} to {now.st_size} bytes," if now.st_size < then.st_size else "changed"
            )
            raise ModelError(
                f"{self.path!r} was {change} while in use; load it again, and replace such a file only by renaming"
            )

    @property
    def size(self) -> int:
        return os.fstat(self.descriptor).st_size

    def require(self, end: int) -> None:
        self.require_unchanged()
        if self.size < end:
            raise ModelError(f"{self.path!r} has {self.size} bytes but needs {end}: it was cut short; copy it again")

    def read_into(self, target: Array, offset: int) -> None:
        done = 0
        while done < len(target):
            count = os.preadv(self.descriptor, [target[done:].data], offset + done)
            if count == 0:
                self.require(offset + len(target))
            done += count
        self.require_unchanged()

    def read_runs(self, runs: Array, offset: int, stride: int) -> None:
        """Fills each row of a uint8 matrix, from places that are `stride` apart."""
        for run, place in zip(runs, range(offset, offset + len(runs) * stride, stride), strict=True):
            if os.preadv(self.descriptor, [run.data], place) < len(run):
                self.read_into(run, place)
        self.require_unchanged()


def open_model_file(path: str) -> OpenFile:
    try:
        file = OpenFile(path)
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot open {path!r}: {_why_closed(path, error)}") from None
    mode = file.watch().st_mode
    if not stat.S_ISREG(mode):
        raise ModelError(f"{path!r} is {'a folder' if stat.S_ISDIR(mode) else 'no regular file'}; name the model file")
    return file


def _why_closed(path: str, error: OSError | ValueError) -> str:
    if isinstance(error, FileNotFoundError) and os.path.islink(path):
        return f"it is a link to {os.readlink(path)!r}, which is missing; download it again, or copy it with `cp -L`"
    if isinstance(error, OSError) and error.errno == errno.EMFILE:
        return "too many files are open; raise `ulimit -n`, or save the model with all its weights in one file"
    return str(getattr(error, "strerror", error))


class FileWeight(Weight):
    """A weight in a file. It is mapped when its array is asked for, once for all who hold that at the same time."""

    def __init__(self, file: OpenFile, offset: int, value_type: ValueType) -> None:
        self.file, self.offset, self.type = file, offset, value_type
        self._mapped: weakref.ref[Array] | None = None

    def array(self) -> Array:
        return self.shaped(self.mapped())

    def mapped(self) -> Array:
        """The bytes as they lie in the file."""
        self.file.require(self.offset + self.nbytes)  # Reading a mapping past the end of its file kills the process.
        raw = self._mapped() if self._mapped else None
        if raw is None:
            raw = _native.map_file(self.file.descriptor, self.offset, self.nbytes)
            self._mapped = weakref.ref(raw)
        return raw

    def read_into(self, target: Array, start: int = 0) -> None:
        self.file.read_into(target, self.offset + start)


class TransposedWeight(FileWeight):
    """A matrix whose file holds its transpose. All but a compiled run read it row by row, like any other."""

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
        step, stop = max(BAND_BYTES // row_bytes, 1), -(-(start + len(target)) // row_bytes)
        for top in range(start // row_bytes, stop, step):
            band = np.empty((columns, min(step, stop - top)), dtype)
            self.file.read_runs(band.view(np.uint8), self.offset + top * dtype.itemsize, rows * dtype.itemsize)
            raw = band.T.ravel().view(np.uint8)[max(start - top * row_bytes, 0) :]
            part = target[max(top * row_bytes - start, 0) :][: len(raw)]
            part[:] = raw[: len(part)]
