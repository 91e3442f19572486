"""`--log`: a line of JSON for each step and each evaluation."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Mapping
from typing import Any


class Journal:
    """Starts after step `done`. What a run that was cut off wrote about later steps goes, since they come again."""

    def __init__(self, path: str | None, done: int) -> None:
        self._path = path
        if path is not None:
            with open(path, "ab") as file:
                file.truncate(_bytes_up_to(path, done) if done else 0)

    def write(self, entry: Mapping[str, Any]) -> None:
        if self._path is not None:
            with open(self._path, "a") as file:
                print(json.dumps(entry), file=file)

    def sync(self) -> None:
        """Before a checkpoint, so that the log is never behind it."""
        if self._path is not None:
            with open(self._path, "ab") as file:
                os.fsync(file.fileno())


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
