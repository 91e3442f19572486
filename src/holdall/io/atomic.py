"""Writing a file so that it is whole or absent, and so that few of its pages are dirty at a time."""

from __future__ import annotations

import contextlib
import fcntl
import io
import os
import re
import resource
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from holdall.base.errors import HoldallError, InputError
from holdall.io.locks import SHORT_NAME_CHARACTERS, is_still_at, try_lock
from holdall.ir.types import Array
from holdall.ir.weights import OpenFile
from holdall.runtime.spill import MEMORY_FILE_SYSTEMS, file_system
from holdall.system.limits import free_memory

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


def require_file_name(path: str) -> None:
    if not os.path.basename(path) or (os.path.exists(path) and not os.path.isfile(path)):
        raise InputError(f"cannot write {path!r}: it is a folder or a device; name a file")


def _temporary_beside(path: str, is_folder: bool = False) -> SyncedFile:
    """Creates a hidden file beside `path`, whose lock tells it from one that a killed process left."""
    folder, name = os.path.split(os.path.realpath(path) if is_folder else path)
    try:
        if not is_folder:
            require_file_name(path)
        remove_abandoned(path)
        while True:
            temporary = f".{name[:SHORT_NAME_CHARACTERS]}.{os.urandom(6).hex()}.partial"
            file = SyncedFile(os.path.join(folder, temporary), "x")
            if try_lock(file.fileno()) and is_still_at(file.name, file.fileno()):
                return file
            file.close()  # Another process took it for abandoned, in the moment before it was locked.
    except OSError as error:
        raise InputError(f"cannot write {path!r}: {error.strerror}") from None


def remove_abandoned(path: str | os.PathLike[str]) -> None:
    """Removes the unfinished copies of `path` that killed processes left beside it."""
    folder, name = os.path.split(path)
    pattern = re.compile(rf"\.{re.escape(name[:SHORT_NAME_CHARACTERS])}\.[0-9a-f]{{12}}\.partial")
    with contextlib.suppress(OSError), os.scandir(folder or os.curdir) as entries:
        for entry in entries:
            if pattern.fullmatch(entry.name):
                with contextlib.suppress(OSError), open(entry.path, "r+b", buffering=0) as file:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    os.unlink(entry.path)


def refuse_replacing(path: str, inputs: Iterable[OpenFile]) -> None:
    for file in inputs if os.path.exists(path) else ():
        if os.path.samestat(os.stat(path), os.fstat(file.descriptor)):
            raise InputError(f"{path!r} is the file that the model was loaded from; save it under another name")


def require_room(path: str | os.PathLike[str], nbytes: int, *, is_folder: bool = False) -> None:
    """Raises InputError unless a file, or a folder, of this size could be written now. Leaves nothing behind."""
    with _temporary_beside(os.fspath(path), is_folder) as file:
        os.unlink(file.name)
        disk = os.fstatvfs(file.fileno())
    problem = f"cannot write {os.fspath(path)!r}: it takes {nbytes:,} bytes"
    if disk.f_blocks and (free := disk.f_bavail * disk.f_frsize) < nbytes:
        raise InputError(f"{problem}, and the disk has {free:,} free")
    require_file_size(os.fspath(path), 0 if is_folder else nbytes)
    if nbytes and is_in_memory(path) and (free := free_memory()) < nbytes:
        raise InputError(f"{problem}, and its folder is in memory (tmpfs), of which {free:,} are free; use a disk")


def require_file_size(path: str, nbytes: int) -> None:
    if (most := resource.getrlimit(resource.RLIMIT_FSIZE)[0]) != resource.RLIM_INFINITY and most < nbytes:
        raise InputError(f"cannot write {path!r}: it takes {nbytes:,} bytes, and `ulimit -f` allows a file {most:,}")


def folder_of(path: str | os.PathLike[str]) -> str:
    return os.path.dirname(path) or os.curdir


def is_in_memory(path: str | os.PathLike[str]) -> bool:
    """Whether a file written here would take memory and not disk."""
    return file_system(Path(folder_of(path))) in MEMORY_FILE_SYSTEMS


class Reservation:
    """Disk space that is held for a later write beside `path`, in a file without a name."""

    def __init__(self, path: str | os.PathLike[str], nbytes: int, *, is_folder: bool = False) -> None:
        self._path, self._nbytes, self._is_folder = os.fspath(path), nbytes, is_folder
        self._file: SyncedFile | None = None

    def take(self) -> None:
        """Reserves the space if it can be had. If not, the write itself will say why."""
        self.release()
        try:
            self._file = _temporary_beside(self._path, self._is_folder)
            os.unlink(self._file.name)
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(self._file.fileno(), 0, self._nbytes)
        except (OSError, InputError):
            self.release()

    def release(self) -> None:
        if self._file:
            self._file.close()
        self._file = None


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
            os.replace(file.name, path)  # While it is still locked.
        sync_folder(folder_of(path))
    except OSError as error:
        raise HoldallError(f"cannot write {path!r}: {error.strerror or error}") from error
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(file.name)


def sync_folder(folder: str) -> None:
    with contextlib.suppress(OSError):  # Not every file system can.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
