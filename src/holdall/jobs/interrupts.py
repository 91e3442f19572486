"""Signals: a command unwinds on any that would end it, and a training puts them off until its step can be saved."""

from __future__ import annotations

import math
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from types import FrameType
from typing import TYPE_CHECKING, NoReturn

if TYPE_CHECKING:
    from holdall.api.model import Model

# All that end a process and can be caught, but for faults such as SIGSEGV, after which it cannot go on.
_NAMES = "HUP INT QUIT TRAP ABRT USR1 USR2 ALRM TERM STKFLT XCPU VTALRM PROF POLL PWR SYS"
ENDING = [
    *(getattr(signal, f"SIG{name}") for name in _NAMES.split() if hasattr(signal, f"SIG{name}")),
    *range(getattr(signal, "SIGRTMIN", 1), getattr(signal, "SIGRTMAX", 0) + 1),
]
_INSISTING = (signal.SIGINT, signal.SIGTERM, signal.SIGQUIT)  # The system itself repeats others, such as SIGXCPU.
ECHO_SECONDS = 0.5  # `timeout` and launchers pass on a signal that the process has also had directly.


class Stopped(KeyboardInterrupt):
    """A signal has ended the command. It unwinds as Ctrl-C does, so that no partial file is left.

    Attributes:
        model: The model as tuned so far, if the training had no file to keep its work in.
    """

    def __init__(self, number: int, model: Model | None = None) -> None:
        self.number, self.model = number, model


def signal_name(number: int) -> str:
    return next((each.name for each in signal.Signals if each == number), f"signal {number}")


def _stop(number: int, frame: FrameType | None) -> NoReturn:
    raise Stopped(number)


@contextmanager
def _handled(numbers: Iterable[int], handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    is_main = threading.current_thread() is threading.main_thread()  # Only that one may handle signals.
    before = {number: signal.signal(number, handler) for number in numbers if is_main}
    try:
        yield
    finally:
        for number, old in before.items():
            signal.signal(number, old)


def _handled_by(*handlers: object) -> list[int]:
    return [number for number in ENDING if signal.getsignal(number) in handlers]


def unwinding_on_signals() -> AbstractContextManager[None]:
    """Turns each signal that would end the process into `Stopped`. One that is ignored, as by nohup, stays so."""
    return _handled(_handled_by(signal.SIG_DFL, signal.default_int_handler), _stop)


def noting_signals(note: Callable[[int, FrameType | None], None]) -> AbstractContextManager[None]:
    """Gives `note` each signal that would have unwound the command, for work that ends in its own time."""
    return _handled(_handled_by(_stop, signal.SIG_DFL, signal.default_int_handler), note)


class Interrupts:
    """The signals that a training has had. A hang-up only asks for a checkpoint; any other also stops it."""

    def __init__(self) -> None:
        self.number, self.has_hung_up = 0, False
        self._notice, self._insisted_at = "", math.inf

    def outliving_the_terminal(self) -> AbstractContextManager[None]:
        return _handled({signal.SIGHUP}.intersection(_handled_by(_stop)), self._hang_up)

    def deferred(self, notice: str) -> AbstractContextManager[None]:
        """Puts signals off: the first only sets `number`. A second Ctrl-C or SIGTERM acts at once."""
        self._notice = notice
        return _handled(_handled_by(_stop, signal.default_int_handler), self._note)

    def _hang_up(self, number: int, frame: FrameType | None) -> None:
        self.has_hung_up = True

    def _note(self, number: int, frame: FrameType | None) -> None:
        if number in _INSISTING:
            if time.monotonic() - self._insisted_at > ECHO_SECONDS:
                raise Stopped(number)
            self._insisted_at = min(self._insisted_at, time.monotonic())
        if self.number:
            return
        self.number = number
        if self._notice:
            with suppress(OSError, ValueError):  # Past the stream's buffer, which the signal may have found in use.
                os.write(sys.stderr.fileno(), ("\n" * sys.stderr.isatty() + f"{self._notice}\n").encode())
