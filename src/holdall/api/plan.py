"""`Plan`: what a run will hold and do, as users see it."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from typing import Any

from holdall.compiler.sized import PlannedBuffer
from holdall.compiler.summary import PlanFigures, PlanSummary


@dataclass(frozen=True)
class Plan(PlanFigures):
    """What one run or training step will hold and do, at one set of shapes. A notebook shows it as a page.

    Attributes:
        peak_bytes: The most that Holdall holds at once: the arena, the outputs and the weights in memory.
        arena_bytes: The size of the arena, the one block of memory that holds the intermediate values.
        max_live_bytes: The most bytes in use in the arena at once. No packing could be smaller.
        plain_bytes: The peak of the plain plan, which has a buffer for each value.
        weight_bytes: The size of all weights and optimizer state, wherever they are kept.
        shared_bytes: The weights that are mapped from the model's file, which other processes can share.
        spill_bytes: The size of the spill file.
        flops: The arithmetic of one run, with what is recomputed.
        recomputed_flops: The part of `flops` that is done a second time to save memory.
        read_bytes: What each run reads from disk.
        written_bytes: What each run writes to disk.
        plan_seconds: How long the planning took.
    """

    _summary: PlanSummary = field(repr=False, compare=False)

    @property
    def buffers(self) -> list[PlannedBuffer]:
        """The name, lifetime, size and offset of each buffer in the arena."""
        return self._summary.origin.sized.buffers()

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Writes one self-contained page that shows where the memory goes, and what other budgets would cost.

        It plans the work again at several budgets and batch sizes, which can take many seconds.
        """
        from holdall.report.page import save_page  # Late, so that running a model loads no report.
        from holdall.report.plan import PlanReport

        save_page(path, PlanReport(self._summary))

    def _repr_html_(self) -> str:
        from holdall.report.page import framed_page
        from holdall.report.plan import PlanReport

        return framed_page(PlanReport(self._summary))


def public_plan(summary: PlanSummary) -> Plan:
    """Wraps what a session has planned, for a user."""
    figures: dict[str, Any] = summary.to_dict()
    return Plan(**figures, _summary=summary)
