"""Putting off Ctrl-C and SIGTERM until a step is over and can be saved."""

from __future__ import annotations

import os
import signal
import sys
from types import FrameType
from typing import NoReturn


class Interrupts:
    """While it is entered, the first signal only sets `number`. A second one acts at once."""

    def __init__(self, notice: str) -> None:
        self.number, self._notice = 0, notice
        handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
        self._before = {number: handler for number, handler in handlers.items() if callable(handler)}

    def __enter__(self) -> Interrupts:
        for number in self._before:
            signal.signal(number, self._note)
        return self

    def __exit__(self, *error: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler)

    def _note(self, number: int, frame: FrameType | None) -> None:
        self.number = number
        self.__exit__()
        if self._notice:  # Past the stream's buffer, which the signal may have found in use.
            os.write(sys.stderr.fileno(), ("\n" * sys.stderr.isatty() + f"{self._notice}\n").encode())


def act_on(number: int) -> NoReturn:
    """As the command would have at once."""
    signal.raise_signal(number)
    raise KeyboardInterrupt  # Another rank got a signal that this one ignores.
