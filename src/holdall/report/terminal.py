"""Messages and the progress bar. They go to standard error, so that standard output holds only the result."""

from __future__ import annotations

import math
import os
import sys
import time

from holdall.budget import format_size
from holdall.errors import printable

BAR_CELLS = 20
REDRAW_SECONDS = 0.1
LOG_SECONDS = 10.0  # Between lines, where there is no terminal to redraw.
_CLEAR_LINE = "\r\x1b[K"


def say(message: str) -> None:
    print((_CLEAR_LINE if sys.stderr.isatty() else "") + printable(message), file=sys.stderr, flush=True)


def discard_output() -> None:
    """Once standard output has failed. Python would otherwise try it again as it exits."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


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
        columns = (os.get_terminal_size(sys.stderr.fileno()).columns or 80) - 1  # A line that wraps cannot be redrawn.
        cells = max(0, min(BAR_CELLS, columns - len(count) - len(facts) - 6))
        bar = ("#" * (cells * step // self._steps)).ljust(cells, ".")
        line = f"{count}  [{bar}]  {facts}"[:columns]
        print(_CLEAR_LINE + line, end="\n" if last else "", file=sys.stderr, flush=True)
