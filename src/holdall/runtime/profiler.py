"""Times each kernel call of a session's runs, in memory that is taken before they start."""

from __future__ import annotations

import numpy as np

from holdall import _native
from holdall.compiler.summary import PlanSummary
from holdall.ir.types import Array

TRACED_EVENTS = 1 << 16


class Profiler:
    """Times the kernel calls of the first plan that runs, or of the stage with the most arithmetic.

    Its first run loads the weights, and so counts only if it is the only one.

    Attributes:
        totals: For each position of the plan and for its end, the nanoseconds of the call and of waits before it.
    """

    def __init__(self) -> None:
        self.plan: PlanSummary | None = None
        self.totals = np.zeros((0, 2), np.int64)
        self._events = np.empty((TRACED_EVENTS, 4), np.int64)
        self._last, self._started = _native.Outcome(), 0

    def outcome_for(self, plan: PlanSummary, is_stage: bool) -> _native.Outcome:
        outcome = _native.Outcome()
        if self.plan is None or (is_stage and plan.flops > self.plan.flops):
            self._started = 0
            self.plan, self.totals = plan, np.zeros((len(plan.origin.sized.outline.calls) + 1, 2), np.int64)
        if plan is self.plan:
            self._last, self._started = outcome, self._started + 1
            if self._started == 2:
                self.totals[:] = 0
            outcome.record_into(self.totals, self._events)
        return outcome

    @property
    def runs(self) -> int:
        """How many runs `totals` add up."""
        return max(self._started - 1, 1)

    @property
    def events(self) -> Array:
        """The last run's events: a position, 1 for a wait or 0 for a call, and its start and end in nanoseconds."""
        return self._events[: self._last.event_count]

    @property
    def lost_events(self) -> int:
        """How many of the last run's events there was no room for. `totals` include them."""
        return max(self._last.event_count - TRACED_EVENTS, 0)
