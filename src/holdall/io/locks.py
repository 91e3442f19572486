"""File locks that keep two jobs from writing one file. The system releases them however a process ends."""

from __future__ import annotations

import contextlib
import fcntl
import os
import zlib
from collections.abc import Iterator

from holdall.base.errors import InputError

SHORT_NAME_CHARACTERS = 40  # Of a file's name, in those of the hidden files beside it. Each may take four bytes.


def try_lock(descriptor: int) -> bool:
    """Takes an open file's lock, and returns False if another holds it. Without locks, as on some NFS, nobody does."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return True


def is_still_at(path: str | os.PathLike[str], descriptor: int) -> bool:
    """Whether an open file has this name. Whoever held its lock before may have removed it."""
    try:
        return os.path.samestat(os.stat(path), os.fstat(descriptor))
    except FileNotFoundError:
        return False


@contextlib.contextmanager
def claimed(path: str, flag: str) -> Iterator[None]:
    """Keeps other jobs from claiming `path`, through a hidden lock file beside it. `flag` names it in the refusal."""
    folder, name = os.path.split(os.path.realpath(path))
    lock = os.path.join(folder, f".{name[:SHORT_NAME_CHARACTERS]}.{zlib.crc32(os.fsencode(name)):08x}.lock")
    while True:
        try:
            descriptor = os.open(lock, os.O_CREAT | os.O_RDWR, 0o666)
        except OSError as error:
            raise InputError(f"cannot write {path!r}: {error.strerror}") from None
        try:
            if not try_lock(descriptor):
                raise InputError(f"another job is going to write {path!r}; let it end, or give {flag} another name")
            if is_still_at(lock, descriptor):
                try:
                    yield
                finally:
                    with contextlib.suppress(OSError):
                        os.unlink(lock)
                return
        finally:
            os.close(descriptor)
