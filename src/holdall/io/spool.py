"""A temporary file with no name, for data that is written once and then read in any order."""

from __future__ import annotations

import io
import mmap
import os
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from holdall.base.errors import SpillError
from holdall.base.units import format_size
from holdall.io.atomic import SyncedFile
from holdall.ir.encodings import moved_to, stored_form
from holdall.ir.types import Array
from holdall.ir.weights import FileWeight, OpenFile, Weight, Weights
from holdall.runtime.spill import MEMORY_FILE_SYSTEMS, default_folder, file_system
from holdall.system.limits import auto_budget

_BUFFER_BYTES = 64 << 10
_MEMORY_SHARE = 40  # On tmpfs a spool may take this part of the free memory, which is half of what `auto` leaves.


def _is_memory(folder: str | os.PathLike[str]) -> bool:
    return file_system(Path(folder)) in MEMORY_FILE_SYSTEMS


def _temporary_folder() -> str | Path:
    """The system's temporary folder, unless that is memory and the user's cache folder can be made."""
    import tempfile

    if _is_memory(folder := tempfile.gettempdir()):
        with suppress(OSError):
            default_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
            if os.access(default_folder(), os.W_OK):
                return default_folder()
    return folder


class Spool:
    """A nameless temporary file, which goes however the process ends. `what` names its data in errors."""

    def __init__(self, what: str, folder: str | os.PathLike[str] | None) -> None:
        import tempfile

        self._what, self._folder = what, folder
        self._buffer, self.nbytes, self._checksum = bytearray(), 0, 0
        with self._writing():
            self._folder = folder = folder or _temporary_folder()
            self._most_bytes = auto_budget() // _MEMORY_SHARE if _is_memory(folder) else None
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

    def _require_room(self, nbytes: int) -> None:
        if self._most_bytes is not None and nbytes > self._most_bytes:
            raise SpillError(
                f"{self._what} unpacks to more than {format_size(self._most_bytes)}, and {str(self._folder)!r} is "
                "memory and not a disk; name another folder (--spill-dir)"
            )

    def _checked(self, runs: Iterable[tuple[int, Array]]) -> Iterator[tuple[int, Array]]:
        for offset, run in runs:
            self._require_room(offset + run.nbytes)
            yield offset, run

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
            self._writer.write_runs(self._checked(runs))
        return self._file

    def _flush(self) -> None:
        if self._buffer:
            self._require_room(self.nbytes)
            with self._writing():
                self._writer.write(self._buffer)
            self._buffer, self._checksum = bytearray(), zlib.crc32(self._buffer, self._checksum)

    @property
    def file(self) -> OpenFile:
        self._flush()
        return self._file

    @property
    def checksum(self) -> int:
        """The CRC-32 of all that was appended."""
        return zlib.crc32(self._buffer, self._checksum)

    def read(self, start: int, nbytes: int) -> bytes:
        """Reads so many bytes from an offset, or fewer at the end of the file."""
        return os.pread(self.file.descriptor, nbytes, start)

    def reader(self) -> BinaryIO:
        """The bytes as a file to be read from its start, whose position is its own."""
        return io.BufferedReader(_Reader(self), _BUFFER_BYTES)

    @property
    def folder(self) -> str:
        return str(self._folder)


def spooled(weights: Weights, what: str, folder: str | None) -> dict[str, Weight]:
    """Copies of weights in a temporary file, each in its own encoding, and at a page so that it can be mapped."""
    spool, offsets = Spool(what, folder), {}
    for name, weight in weights.items():
        spool.append(bytes(-spool.nbytes % mmap.PAGESIZE))
        offsets[name] = spool.nbytes
        for chunk in stored_form(weight).chunks():
            spool.append(bytes(chunk))
    file = spool.file
    return {name: moved_to(x, FileWeight(file, offsets[name], stored_form(x).type)) for name, x in weights.items()}


class _Reader(io.RawIOBase):
    def __init__(self, spool: Spool) -> None:
        self._spool, self._position = spool, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._spool.nbytes)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        count = os.preadv(self._spool.file.descriptor, [buffer], self._position)
        self._position += count
        return count
