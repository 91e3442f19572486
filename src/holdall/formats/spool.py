"""A temporary file with no name, for data that is written once and then read in any order."""

from __future__ import annotations

import os
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np

from holdall.errors import SpillError
from holdall.formats.atomic import SyncedFile
from holdall.ir.types import Array
from holdall.ir.weights import OpenFile

_BUFFER_BYTES = 64 << 10


class Spool:
    """`what` names the data in errors. The file goes with the last reference to it, however the process ends."""

    def __init__(self, what: str, folder: str | os.PathLike[str] | None) -> None:
        import tempfile

        self._what, self._folder = what, folder
        self._buffer, self.nbytes, self._checksum = bytearray(), 0, 0
        with self._writing():
            descriptor, path = tempfile.mkstemp(prefix="holdall-", dir=folder)
            try:
                self._file = OpenFile(path)
                os.dup2(descriptor, self._file.descriptor, inheritable=False)  # That one may be written, too.
            finally:
                os.unlink(path)
                os.close(descriptor)
        self._writer = SyncedFile(self._file.descriptor, "w", closefd=False)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            place = repr(os.fspath(self._folder)) if self._folder else "the temporary folder"
            raise SpillError(f"cannot unpack {self._what} into {place}: {error.strerror}") from error

    def append(self, data: bytes) -> None:
        self._buffer += data
        self.nbytes += len(data)
        if len(self._buffer) >= _BUFFER_BYTES:
            self._flush()

    def append_array(self, array: Array) -> None:
        raw = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        for start in range(0, len(raw), _BUFFER_BYTES):
            self.append(raw[start : start + _BUFFER_BYTES].tobytes())

    def write_runs(self, runs: Iterable[tuple[int, Array]]) -> OpenFile:
        """Fills the file, instead of `append`, with stretches of bytes at their offsets."""
        with self._writing():
            self._writer.write_runs(runs)
        return self._file

    def _flush(self) -> None:
        if self._buffer:
            with self._writing():
                self._writer.write(self._buffer)
            self._buffer, self._checksum = bytearray(), zlib.crc32(self._buffer, self._checksum)

    @property
    def file(self) -> OpenFile:
        self._flush()
        return self._file

    @property
    def checksum(self) -> int:
        """Of all that was appended."""
        return zlib.crc32(self._buffer, self._checksum)

    def read(self, start: int, nbytes: int) -> bytes:
        """Fewer, at the end of the file."""
        return os.pread(self.file.descriptor, nbytes, start)
