"""The checkpoints of one long job: where they go, when one is due, and the disk space that is held for the next."""

from __future__ import annotations

import itertools
import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from holdall.io.atomic import Reservation
from holdall.train import checkpoints
from holdall.train.checkpoints import FILE_NAME, LOCK_NAME, Checkpoint

LEAST_SECONDS = 30.0
SAVES_APART = 25  # Times the length of the last save. That is 4% of the time, so the next may be a quarter slower.
ASSUMED_BYTES_PER_SECOND = 50e6  # Until a save has been timed.
_MOST_NAME_BYTES = 230  # A file's name has room for 255.


class Pace:
    """Says when a checkpoint is due: as often as 5% of the time allows, and at most every 30 seconds."""

    def __init__(self, nbytes: int, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._wait(nbytes / ASSUMED_BYTES_PER_SECOND)

    @property
    def is_due(self) -> bool:
        return self._clock() >= self._due_at

    def timed(self, save: Callable[[], None]) -> None:
        started = self._clock()
        try:
            save()
        finally:
            self._wait(self._clock() - started)

    def _wait(self, save_seconds: float) -> None:
        self._due_at = self._clock() + max(LEAST_SECONDS, SAVES_APART * save_seconds)


def default_folder(output: str, number: int) -> str:
    """The folder beside an output for a job's checkpoint. Unfinished jobs with one output get the numbers from 1 on."""
    folder, name = os.path.split(output.rstrip(os.sep))
    name = os.fsencode(name)[:_MOST_NAME_BYTES].decode(errors="ignore")
    return os.path.join(folder, f"{name}.checkpoint" + f"-{number}" * (number > 1))


def unfinished(output: str) -> Iterator[tuple[int, Mapping[str, Any]]]:
    """The number and the notes of each default checkpoint beside an output."""
    first = Path(default_folder(output, 1))
    with suppress(OSError):
        for name in sorted(each for each in os.listdir(first.parent) if each.startswith(first.name)):
            digits = name.removeprefix(first.name).removeprefix("-") or "1"
            notes = checkpoints.notes_in(first.with_name(name))
            if digits.isdecimal() and Path(default_folder(output, int(digits))).name == name and notes.get("default"):
                yield int(digits), notes


def recorded_revisions(source: str, output: str, folder: str | None) -> list[str]:
    """The commits of the hub model `source` that were trained in a folder, or else in those beside the output."""
    found = [notes for _, notes in unfinished(output)] if folder is None else [checkpoints.notes_in(folder)]
    return list(dict.fromkeys(x["revision"] for x in found if x.get("source") == source and x.get("revision")))


def free_number(output: str) -> int:
    """The first number whose default folder holds nothing that anyone could miss."""
    return next(number for number in itertools.count(1) if _is_free(default_folder(output, number)))


def _is_free(folder: str) -> bool:
    try:
        names = os.listdir(folder)
    except OSError:
        return not os.path.lexists(folder)
    if not all(name == LOCK_NAME or name.startswith(f".{FILE_NAME}.") for name in names):
        return False
    return not checkpoints.is_locked(folder)


class Keeper:
    """Holds a checkpoint folder for a job. A default folder goes when it is closed with no checkpoint in it."""

    def __init__(self, folder: str, *, is_default: bool) -> None:
        self.folder, self.is_default, self.path = folder, is_default, os.path.join(folder, FILE_NAME)
        self._lock = ExitStack()
        self._lock.enter_context(checkpoints.locked(folder))
        self._room, self.pace = Reservation(self.path, 0), Pace(0)

    def start(self, nbytes: int) -> None:
        """Holds the room for a checkpoint from now on, so that a disk that fills cannot take the work with it."""
        self._room, self.pace = Reservation(self.path, nbytes), Pace(nbytes)
        self._room.take()

    def save(self, checkpoint: Checkpoint) -> None:
        self.pace.timed(lambda: self._write(checkpoint))

    def _write(self, checkpoint: Checkpoint) -> None:
        self._room.release()
        try:
            checkpoint._replace(notes={**checkpoint.notes, "default": self.is_default}).write(self.folder)
        finally:
            self._room.take()

    def succeed(self) -> None:
        """Removes a default checkpoint, now that the job's result is saved."""
        if self.is_default:
            with suppress(OSError):
                os.unlink(self.path)

    def close(self) -> None:
        self._room.release()
        if self.is_default and not checkpoints.exists(self.folder):
            with suppress(OSError):
                os.unlink(os.path.join(self.folder, LOCK_NAME))
                self._lock.close()  # On NFS, a file that is open stays in its folder.
                os.rmdir(self.folder)
        self._lock.close()
