"""The spill file: private, without a name, and with its space reserved before it is used."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import re
from pathlib import Path

from holdall import _native
from holdall.base.errors import SpillError
from holdall.base.units import MIB, format_size
from holdall.ir.types import Array
from holdall.plan.problem import aligned
from holdall.system.limits import auto_budget

MEMORY_FILE_SYSTEMS = ("tmpfs", "ramfs", "devtmpfs", "hugetlbfs")
SMALLEST_DIRTY_LIMIT = 16 * MIB
OTHER_WAYS = "name another folder (--spill-dir, spill_dir=), or forbid spilling (--no-spill, spill=False)"


def wants_direct_io() -> bool:
    return os.environ.get("HOLDALL_DIRECT_IO", "") not in ("", "0")


def default_folder() -> Path:
    cache = os.environ.get("XDG_CACHE_HOME", "")
    return Path(cache if os.path.isabs(cache) else os.path.expanduser("~/.cache"), "holdall")


def new_disk(direct: bool, held_bytes: int) -> _native.Disk:
    """Makes the I/O queue. Dirty pages cannot be reclaimed, so they get a quarter of the memory that is left."""
    return _native.Disk(direct, max((auto_budget() - held_bytes) // 4, SMALLEST_DIRTY_LIMIT))


def bypass_cache(descriptor: int) -> None:
    """Asks for direct I/O. Where the file system has none, transfers still work, through the cache."""
    with contextlib.suppress(OSError):
        fcntl.fcntl(descriptor, fcntl.F_SETFL, fcntl.fcntl(descriptor, fcntl.F_GETFL) | getattr(os, "O_DIRECT", 0))


def file_system(folder: Path, mounts: Path = Path("/proc/self/mounts")) -> str:
    """The type of the file system that a folder is on, or would be; empty if the system does not say."""
    real, found, longest = Path(os.path.realpath(folder)), "", -1
    with contextlib.suppress(OSError):
        for line in os.fsdecode(mounts.read_bytes()).splitlines():
            _, point, kind, *_ = line.split(" ")
            point = re.sub(r"\\([0-7]{3})", lambda escape: chr(int(escape[1], 8)), point)
            if real.is_relative_to(point) and len(point) >= longest:
                found, longest = kind, len(point)
    return found


class SpillFile:
    """A file with no name, whose space the system frees however the process ends."""

    def __init__(self, folder: Path, disk: _native.Disk, direct: bool) -> None:
        self.folder, self.size, self._disk = folder, 0, disk
        if (kind := file_system(folder)) in MEMORY_FILE_SYSTEMS:
            raise SpillError(
                f"the spill folder {str(folder)!r} is on {kind}, which is memory and not a disk; {OTHER_WAYS}"
            )
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self.descriptor = _open_nameless(folder)
        except OSError as error:
            raise SpillError(f"cannot make a spill file in {str(folder)!r}: {error.strerror}; {OTHER_WAYS}") from None
        self._closer = _native.closer_of(self.descriptor)
        if direct:
            bypass_cache(self.descriptor)

    def reserve(self, count: int) -> int:
        """Adds so many zeros, and returns where they start."""
        start, count = self.size, aligned(count, _native.DISK_BLOCK_BYTES)
        try:
            if count and hasattr(os, "posix_fallocate"):
                os.posix_fallocate(self.descriptor, start, count)
            os.ftruncate(self.descriptor, start + count)
        except OSError as error:
            with contextlib.suppress(OSError):
                os.ftruncate(self.descriptor, start)
            status = os.fstatvfs(self.descriptor)
            raise SpillError(
                f"cannot reserve {format_size(count)} in {str(self.folder)!r}, which has "
                f"{format_size(status.f_bavail * status.f_frsize)} free: {error.strerror}; make room, {OTHER_WAYS}"
            ) from None
        self.size += count
        return start

    def move(self, memory: Array, offset: int, *, writes: bool) -> None:
        if code := self._disk.move(writes, self.descriptor, offset, memory):
            raise self.failure(code)

    def failure(self, code: int) -> SpillError:
        reason = os.strerror(code if code > 0 else errno.EIO)
        return SpillError(f"the spill file in {str(self.folder)!r} failed: {reason}; check that disk, {OTHER_WAYS}")


def _open_nameless(folder: Path) -> int:
    with contextlib.suppress(AttributeError, OSError):
        return os.open(folder, os.O_TMPFILE | os.O_EXCL | os.O_RDWR, 0o600)
    path = folder / f"spill-{os.urandom(8).hex()}"
    descriptor = os.open(path, os.O_CREAT | os.O_EXCL | os.O_RDWR, 0o600)
    os.unlink(path)
    return descriptor
