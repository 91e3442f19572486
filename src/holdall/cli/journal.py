"""`--log`: a line of JSON for each step and each evaluation."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Mapping
from typing import Any


class Journal:
    """Keeps the lines up to the step that is resumed, if any. Those about later steps go, since they come again."""

    def __init__(self, path: str | None, resumed: int | None) -> None:
        self._path = path
        if path is not None:
            with open(path, "ab") as file:
                file.truncate(0 if resumed is None else _bytes_up_to(path, resumed))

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
