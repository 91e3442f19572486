"""The room that a job's files will take together: on each disk, and in memory where a folder is on tmpfs."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import NamedTuple

from holdall.base.errors import InputError
from holdall.io.atomic import folder_of, is_in_memory, require_room


class Planned(NamedTuple):
    """A file or folder that a job will write, and how many copies of it will exist at once, beyond those there now."""

    path: str
    nbytes: int
    copies: int = 1
    is_folder: bool = False


def require_joint_room(files: Iterable[Planned]) -> None:
    """Raises InputError unless each file could be written now, and those on one disk fit there together."""
    on_disk: dict[int, list[Planned]] = {}
    for file in (each for each in files if each.copies):
        require_room(file.path, file.nbytes, is_folder=file.is_folder)
        on_disk.setdefault(os.stat(folder_of(file.path)).st_dev, []).append(file)
    for together in on_disk.values():
        disk, nbytes = os.statvfs(folder_of(together[0].path)), sum(each.nbytes * each.copies for each in together)
        if disk.f_blocks and (free := disk.f_bavail * disk.f_frsize) < nbytes:
            names = " and ".join(f"{each.copies} copies of " * (each.copies > 1) + repr(each.path) for each in together)
            raise InputError(f"{nbytes:,} bytes are needed for {names}, and the disk has {free:,} free")


def bytes_in_memory(files: Iterable[Planned]) -> int:
    """The bytes of the files that go to tmpfs. A container counts them, though no resident size shows them."""
    return sum(each.nbytes * each.copies for each in files if is_in_memory(each.path))
