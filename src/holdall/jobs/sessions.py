"""What a job tells the user about its session's disk, and the time of its runs."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from holdall.base.units import format_size
from holdall.ir.types import Array
from holdall.jobs.memory import Fit
from holdall.report.terminal import say
from holdall.runtime import Session

WARNING_SHARE = 0.2  # Of the time so far,
WARNING_SECONDS = 1.0  # and no less than this.


def reserve_disk(fit: Fit, unit: str | None) -> None:
    """Takes the room that the spill file needs, and says where it is, and what each `unit` of the job writes."""
    for shapes in fit.shapes:
        fit.session.reserve(shapes)
    if spill_bytes := fit.figures["spill_bytes"]:
        size, written = format_size(spill_bytes), format_size(fit.figures["written_bytes"])
        writes = f"; each {unit} writes {written} to it" if unit else ""
        say(f"spilling to {fit.session.spill_folder}: a file of {size}{writes}")


class Stopwatch:
    """Times each run, and warns once if the disk cannot keep up."""

    def __init__(self, session: Session, warn: Callable[[str], object] = say) -> None:
        self.seconds: list[float] = []
        self._warn = warn
        self._session, self._total, self._waited, self._has_warned = session, 0.0, 0.0, False

    def run(self, feed: Mapping[str, Array], times: int) -> dict[str, Array]:
        """Runs a feed so many times, and returns the last outputs."""
        outputs: dict[str, Array] = {}
        for _ in range(times):
            outputs.clear()  # The budget has room for one run's outputs.
            with self.lap():
                outputs.update(self._session.run(feed))
        return outputs

    @contextmanager
    def lap(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.seconds.append(time.perf_counter() - started)
        self._total += self.seconds[-1]
        self._waited += self._session.disk_wait_seconds
        if self._waited > max(WARNING_SHARE * self._total, WARNING_SECONDS) and not self._has_warned:
            self._has_warned = True
            self._warn(
                f"warning: {self._waited / self._total:.0%} of the time goes in waiting for the disk; "
                "a larger --budget or a faster disk would help"
            )
