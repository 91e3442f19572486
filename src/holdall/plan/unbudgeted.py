"""The plan that needs no search."""

from __future__ import annotations

import math
from collections.abc import Sequence

from holdall.plan.alias import in_place_roots, weight_roots
from holdall.plan.costs import DiskCosts
from holdall.plan.order import ordered
from holdall.plan.problem import Task, replaced_by
from holdall.plan.residency import Timeline, movable_homes
from holdall.plan.scheduler import Scheduler, Solution


def unbudgeted(tasks: Sequence[Task], disk: DiskCosts, optimize: bool, effort: int | None = None) -> Solution:
    """Plans with the savings that cost no time, or with none. Without an `effort`, the caller packs the arena."""
    blocks = ordered(tasks) if optimize else sorted(tasks, key=lambda task: bool(replaced_by(task)))
    timeline = Timeline(
        blocks, in_place_roots(blocks) if optimize else weight_roots(blocks), disk, movable_homes(False)
    )
    residency = timeline.residency(math.inf)
    scheduler = Scheduler(timeline, residency)
    if effort is not None:
        scheduler.place(effort)
    return Solution(scheduler.finish(), residency)
