"""The log of a fine-tuning: a line of JSON for each step and each evaluation."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from holdall.report.terminal import say


class TrainingLog:
    """A training's log, which loses lines and not the training when it cannot be written.

    It keeps the lines up to the step that is resumed, if any. Those about later steps go, since they come again.
    """

    def __init__(self, path: str | None, resumed: int | None) -> None:
        self._path, self._has_failed = path, False
        if path is not None:
            with open(path, "ab") as file:
                file.truncate(0 if resumed is None else _bytes_up_to(path, resumed))

    def write(self, entry: Mapping[str, Any]) -> None:
        if self._path is None:
            return
        line = f"{json.dumps(entry)}\n".encode()
        with self._surviving(), open(self._path, "ab", buffering=0) as file:
            start = file.tell()
            try:
                while line:
                    line = line[file.write(line) :]
            except OSError:
                file.truncate(start)  # Half a line would spoil the next one too.
                raise

    def sync(self) -> None:
        """Puts the log on disk. That comes before a checkpoint, so that the log is never behind it."""
        if self._path is not None:
            with self._surviving(), open(self._path, "ab") as file:
                os.fsync(file.fileno())

    @contextmanager
    def _surviving(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if not self._has_failed:
                say(f"warning: cannot write {self._path!r}: {error.strerror}; training goes on, with gaps in the log")
            self._has_failed = True


def _bytes_up_to(path: str, step: int) -> int:
    count = 0
    with open(path, "rb") as file:
        while (line := file.readline(1 << 12)).endswith(b"\n") and _step_of(line) <= step:
            count += len(line)
    return count


def _step_of(line: bytes) -> float:
    try:
        return float(json.loads(line)["step"])
    except (ValueError, TypeError, LookupError, RecursionError):
        return math.inf
