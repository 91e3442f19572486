"""Writing a file so that it is whole or absent, and so that few of its pages are dirty at a time."""

from __future__ import annotations

import contextlib
import io
import os
import stat
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from holdall.errors import HoldallError, InputError
from holdall.ir.types import Array
from holdall.ir.weights import OpenFile

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

DIRTY_BYTES = 8 << 20  # A container cannot reclaim cached pages until they are on disk.


class SyncedFile(io.FileIO):
    """Writes all that it is given, and syncs as it goes."""

    _dirty_bytes = 0

    def write(self, data: ReadableBuffer, /) -> int:
        view, done = memoryview(data).cast("B"), 0
        while done < len(view):
            count = super().write(view[done : done + DIRTY_BYTES])
            done += count
            self._dirty_bytes += count
            if self._dirty_bytes >= DIRTY_BYTES:
                self.sync()
        return done

    def write_runs(self, runs: Iterable[tuple[int, Array]]) -> None:
        """Writes stretches of bytes at their offsets from here, and moves to the end of the file."""
        start = self.tell()
        for offset, run in runs:
            self.seek(start + offset)
            self.write(run.data)
        self.seek(0, os.SEEK_END)

    def sync(self) -> None:
        os.fsync(self.fileno())
        self._dirty_bytes = 0


def _temporary_beside(path: str) -> SyncedFile:
    folder, name = os.path.split(path)
    try:
        if not name or (os.path.exists(path) and not os.path.isfile(path)):
            raise InputError(f"cannot write {path!r}: it is a folder or a device; name a file")
        return SyncedFile(os.path.join(folder, f".{name[:40]}.{os.urandom(6).hex()}.partial"), "x")
    except OSError as error:
        raise InputError(f"cannot write {path!r}: {error.strerror}") from None


def refuse_replacing(path: str, inputs: Iterable[OpenFile]) -> None:
    for file in inputs if os.path.exists(path) else ():
        if os.path.samestat(os.stat(path), os.fstat(file.descriptor)):
            raise InputError(f"{path!r} is the file that the model was loaded from; save it under another name")


def require_room(path: str | os.PathLike[str], nbytes: int) -> None:
    """Raises InputError unless a file of this size could be written now. Leaves nothing behind."""
    with _temporary_beside(os.fspath(path)) as file:
        os.unlink(file.name)
        disk = os.fstatvfs(file.fileno())
    if disk.f_blocks and (free := disk.f_bavail * disk.f_frsize) < nbytes:
        raise InputError(f"cannot write {os.fspath(path)!r}: it takes {nbytes:,} bytes, and the disk has {free:,} free")


@contextlib.contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[SyncedFile]:
    """A new file that takes the place of `path` when the block ends, or vanishes if the block raises."""
    path = os.fspath(path)
    file = _temporary_beside(path)
    try:
        with file:
            with contextlib.suppress(OSError):  # There may be no older file, or no permissions on this file system.
                os.fchmod(file.fileno(), stat.S_IMODE(os.stat(path).st_mode))
            yield file
            file.sync()
        os.replace(file.name, path)
        _sync_folder(os.path.dirname(path) or os.curdir)
    except OSError as error:
        raise HoldallError(f"cannot write {path!r}: {error.strerror or error}") from error
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(file.name)


def _sync_folder(folder: str) -> None:
    with contextlib.suppress(OSError):  # Not every file system can.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
