"""Messages and the progress bar. They go to standard error, so that standard output holds only the result."""

from __future__ import annotations

import io
import math
import os
import sys
import time
from typing import TextIO

from holdall.base.errors import printable
from holdall.base.units import format_size

BAR_CELLS = 20
REDRAW_SECONDS = 0.1
LOG_SECONDS = 10.0  # Between lines, where there is no terminal to redraw.
_CLEAR_LINE = "\r\x1b[K"


def say(message: str) -> None:
    """Prints a line on standard error, if anything still reads that."""
    _show((_CLEAR_LINE if sys.stderr.isatty() else "") + printable(message) + "\n")


def _show(text: str) -> None:
    """A lost terminal, a closed pipe or a full disk ends the messages, and not the work."""
    try:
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
        return os.get_terminal_size(sys.stderr.fileno()).columns or 80
    except OSError:  # The terminal has just gone.
        return 80


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_seconds(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{seconds * 1000:.3g} ms"
    if seconds < 60:
        return f"{seconds:.3g} s"
    hours, rest = divmod(round(seconds), 3600)
    return f"{hours} h {rest // 60} min" if hours else f"{rest // 60} min {rest % 60} s"


class Tally:
    """Says now and then how far a long job has come."""

    def __init__(self, total: int, noun: str) -> None:
        self._total, self._shown = counted(total, noun), time.monotonic()

    def show(self, done: int) -> None:
        if time.monotonic() - self._shown >= LOG_SECONDS:
            self._shown = time.monotonic()
            say(f"{done:,} of {self._total}")


class ProgressBar:
    """Redraws one line on a terminal. A log gets a line now and then."""

    def __init__(self, steps: int, budget_bytes: int, first: int = 1) -> None:
        self._steps, self._budget_bytes, self._first = steps, budget_bytes, first
        self._started, self._shown = time.monotonic(), -math.inf

    def show(self, step: int, loss: float, memory_bytes: int) -> None:
        now, redraws, last = time.monotonic(), sys.stderr.isatty(), step == self._steps
        if now - self._shown < (REDRAW_SECONDS if redraws else LOG_SECONDS) and not last:
            return
        self._shown = now
        left = format_seconds((now - self._started) / max(step - self._first, 1) * (self._steps - step))
        if step == self._first:
            self._started = now  # The first step also loads the weights, so it says little about the rest.
        count = f"step {step:>{len(str(self._steps))}}/{self._steps}"
        memory = f"{format_size(memory_bytes)} of {format_size(self._budget_bytes)}"
        facts = f"loss {loss:.4f}  {'done' if last else f'{left} left'}  {memory}"
        if not redraws:
            say(f"{count}  {facts}")
            return
        columns = _columns() - 1  # A line that wraps cannot be redrawn.
        cells = max(0, min(BAR_CELLS, columns - len(count) - len(facts) - 6))
        bar = ("#" * (cells * step // self._steps)).ljust(cells, ".")
        line = f"{count}  [{bar}]  {facts}"[:columns]
        _show(_CLEAR_LINE + line + "\n" * last)
