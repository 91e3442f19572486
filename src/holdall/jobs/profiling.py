"""`--profile`, for the commands that run a model."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from holdall.base.units import MIB
from holdall.jobs.files import require_new, require_output
from holdall.report.terminal import say
from holdall.runtime import Session

PROFILE_BYTES = 4 * MIB  # The events of one run, and the description of the plan's steps.


def trace_path(arguments: Namespace) -> str | None:
    return None if arguments.profile is None else arguments.profile or f"{Path(arguments.model).stem}-trace.json"


class Profile:
    """Does nothing without the flag. With it, `nbytes` of the budget are set aside."""

    def __init__(self, arguments: Namespace, inputs: Iterable[str]) -> None:
        self.nbytes, self._profiler = 0, None
        if (path := trace_path(arguments)) is None:
            return
        from holdall.runtime.profiler import Profiler

        self.nbytes, self._profiler = PROFILE_BYTES, Profiler()
        self._path = path
        if not arguments.profile:
            require_new(path, "--profile")
        require_output(self._path, 0, inputs, "--profile")

    def watch(self, session: Session) -> None:
        session.profiler = self._profiler

    def finish(self) -> dict[str, Any]:
        """Saves the trace, and returns the figures."""
        if self._profiler is None or self._profiler.plan is None:
            return {}
        from holdall.report.profile import profile_figures, save_trace
        from holdall.report.steps import PlanSteps

        steps = PlanSteps(self._profiler.plan.origin)
        save_trace(self._path, self._profiler, steps)
        if lost := self._profiler.lost_events:
            say(f"the trace leaves out the last {lost:,} calls and waits of the run; the tables count them")
        return {"profile": {**profile_figures(self._profiler, steps), "trace": self._path}}
