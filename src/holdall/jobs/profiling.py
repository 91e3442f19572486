"""The profile of a job: where its time goes, as figures and as a trace."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import PurePath
from typing import Any

from holdall.api.model import Model
from holdall.base.units import MIB
from holdall.jobs.files import require_new, require_output
from holdall.jobs.settings import ModelName, Path, checked_path
from holdall.report.terminal import say
from holdall.runtime import Session

PROFILE_BYTES = 4 * MIB  # The events of one run, and the description of the plan's steps.


def trace_path(asked: Path | None, model: ModelName) -> str | None:
    """The name of the trace. An empty one stands for a name after the model's."""
    stem = "model" if isinstance(model, Model) else PurePath(model).stem
    return None if asked is None else checked_path("profile", asked) or f"{stem}-trace.json"


class Profile:
    """Times a job's kernel calls, if a trace is asked for. That sets `nbytes` of the budget aside."""

    def __init__(self, asked: Path | None, model: ModelName, inputs: Iterable[str]) -> None:
        self.nbytes, self._profiler = 0, None
        if (path := trace_path(asked, model)) is None:
            return
        from holdall.runtime.profiler import Profiler

        self.nbytes, self._profiler, self._path = PROFILE_BYTES, Profiler(), path
        if not asked:
            require_new(path, "--profile")
        require_output(path, 0, inputs, "--profile")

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
