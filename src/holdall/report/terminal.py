"""Messages and the progress bar. They go to standard error, so that standard output holds only the result."""

from __future__ import annotations

import io
import math
import os
import sys
import time
from typing import TextIO

from holdall.base.errors import printable

BAR_CELLS = 20
REDRAW_SECONDS = 0.1
LOG_SECONDS = 10.0  # Between lines, where there is no terminal to redraw.
QUIET_SECONDS = 1.0  # A job that is over so soon needs no bar.
USUAL_COLUMNS = 80


def say(message: str) -> None:
    """Prints a line on standard error, if anything still reads that."""
    _show(_line_eraser() + printable(message) + "\n")


def _line_eraser() -> str:
    """What clears the last line, or nothing where it cannot be redrawn. A notebook knows only the carriage return."""
    if sys.stderr is None:
        return ""
    if type(sys.stderr).__module__.startswith(("ipykernel", "marimo")):
        return f"\r{' ' * (USUAL_COLUMNS - 1)}\r"
    return "\r\x1b[K" if sys.stderr.isatty() else ""


def _show(text: str) -> None:
    """Writes to standard error. A lost terminal, a closed pipe or a full disk ends the messages, and not the work."""
    try:
        if sys.stderr:
            print(text, end="", file=sys.stderr, flush=True)
    except OSError:
        _discard(sys.stderr)


def discard_output() -> None:
    """Sends standard output nowhere, once it has failed. Python would otherwise try it again as it exits."""
    _discard(sys.stdout)


def _discard(stream: TextIO) -> None:
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


def prepare_streams() -> None:
    """Makes printing safe where a standard stream is closed, or cannot encode every character."""
    # The first files to be opened would take the numbers of closed streams, and get what libraries print there.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, "w"))  # noqa: SIM115
        if isinstance(stream := getattr(sys, name), io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")


def _columns() -> int:
    try:
        return os.get_terminal_size(sys.stderr.fileno()).columns or USUAL_COLUMNS
    except (OSError, ValueError):  # It is a notebook, or the terminal has just gone.
        return USUAL_COLUMNS


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_seconds(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{seconds * 1000:.3g} ms"
    if seconds < 60:
        return f"{seconds:.3g} s"
    hours, rest = divmod(round(seconds), 3600)
    return f"{hours} h {rest // 60} min" if hours else f"{rest // 60} min {rest % 60} s"


class ProgressBar:
    """Shows how far a job has come: redrawn in a terminal or a notebook, and as a line now and then in a log.

    Args:
        first: The count after the first piece of work, which is above 1 for a job that is resumed.
        is_eager: Whether even a job that is over at once shows it.
    """

    def __init__(self, total: int, noun: str, *, first: int = 1, is_shown: bool = True, is_eager: bool = False) -> None:
        self._total, self._noun, self._first, self._is_shown = total, noun, first, is_shown
        self._started, self._has_shown = time.monotonic(), is_eager
        self._shown = -math.inf if is_eager else self._started + QUIET_SECONDS

    def show(self, done: int, before: str = "", after: str = "") -> None:
        """Updates the bar. The two texts stand around the time that is left."""
        now, clear, last = time.monotonic(), _line_eraser(), done == self._total
        is_due = now - self._shown >= (REDRAW_SECONDS if clear else LOG_SECONDS)
        if not self._is_shown or not (is_due or (last and self._has_shown)):
            return
        self._shown, self._has_shown = now, True
        left = format_seconds((now - self._started) / max(done - self._first, 1) * (self._total - done))
        if done == self._first:
            self._started = now  # The first step also loads the weights, so it says little about the rest.
        count = f"{self._noun} {done:>{len(str(self._total))}}/{self._total}"
        facts = "  ".join(filter(None, [before, "done" if last else f"{left} left", after]))
        if not clear:
            say(f"{count}  {facts}")
            return
        columns = _columns() - 1  # A line that wraps cannot be redrawn.
        cells = max(0, min(BAR_CELLS, columns - len(count) - len(facts) - 6))
        bar = ("#" * (cells * done // self._total)).ljust(cells, ".")
        _show(clear + f"{count}  [{bar}]  {facts}"[:columns] + "\n" * last)
