"""What the same work would cost at other budgets, and how large a batch a budget allows."""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from holdall.base.errors import InputError
from holdall.base.units import MIB
from holdall.compiler.binding import Bound
from holdall.compiler.sized import SizedSchedule
from holdall.compiler.summary import PlanSummary
from holdall.ir.sizes import symbol_name
from holdall.plan.problem import Home, aligned

BUDGETS_BETWEEN = 5
LARGEST_BATCH_TRIED = 4096


class Allowance(NamedTuple):
    """A budget, and the part of it that the plan does not get. In the library that is none."""

    budget_bytes: int | None
    overhead_bytes: int = 0
    margin_bytes: int = 0  # By which the overhead may differ in another process.

    @classmethod
    def of(cls, plan: PlanSummary) -> Allowance:
        budget = plan.origin.budget
        return cls(plan.peak_bytes if budget == "min" else budget)

    @property
    def unit_bytes(self) -> int:
        """The precision of a budget. A process is measured no more finely than in mebibytes."""
        return MIB if self.overhead_bytes else 1

    def budget_for(self, peak_bytes: int) -> int:
        return aligned(peak_bytes + self.overhead_bytes + self.margin_bytes, self.unit_bytes)


class Point(NamedTuple):
    """What one budget costs. `estimated_seconds` are those of the planner's nominal machine."""

    budget_bytes: int
    peak_bytes: int
    estimated_seconds: float
    recomputed_flops: int
    read_bytes: int
    written_bytes: int
    is_current: bool


class Batches(NamedTuple):
    """The largest batch that fits, and the largest with nothing tiled, recomputed or moved; 0 if none does."""

    budget_bytes: int
    largest: int
    largest_at_full_speed: int
    largest_tried: int


class Sweep:
    """Plans the same work again at other budgets and batch sizes."""

    def __init__(self, plan: PlanSummary, allowance: Allowance) -> None:
        compiler, self._bindings, _, self._current = plan.origin
        self._compiler = compiler.with_settings(compiler.settings)  # A copy, since its session may be planning too.
        self._bound, self._allowance = self._compiler.bind(self._bindings), allowance
        self.unbudgeted = self._compiler.sized(self._bound, None)

    def points(self) -> list[Point]:
        """The costs at round budgets in even ratios, from the plan of `min` to the one that needs no budget."""
        allowance, smallest, free = self._allowance, self._compiler.sized(self._bound, "min"), self.unbudgeted
        least, most = allowance.budget_for(smallest.peak_bytes), allowance.budget_for(free.peak_bytes)
        current = min(allowance.budget_bytes or most, most)
        points = {current: self._point(current, self._current)}
        rounding = allowance.margin_bytes + allowance.unit_bytes
        if most - current >= rounding:
            points[most] = self._point(most, free)
        if current - least >= rounding:
            points[least] = self._point(least, smallest)
        for lower, budget in pairwise(np.geomspace(max(least, 1), max(most, 1), BUDGETS_BETWEEN + 2)[:-1].tolist()):
            nearest = max(int(budget - lower) // 2, allowance.unit_bytes)  # No two budgets are closer than this.
            unit = 1 << (nearest.bit_length() - 1)
            budget = round(budget / unit) * unit
            if least < budget < most and all(abs(budget - other) >= nearest for other in points):
                sized = self._compiler.sized(self._bound, budget - allowance.overhead_bytes)
                points[budget] = self._point(budget, sized)
        return sorted(points.values())

    def _point(self, budget_bytes: int, sized: SizedSchedule) -> Point:
        seconds = sized.outline.seconds
        if not (sized.read_bytes or sized.written_bytes or sized.outline.loops):  # It may be made for other sizes.
            tasks = self._bound.tasks()
            seconds = sum(tasks[call].seconds for call in sized.outline.calls)
        costs = sized.recomputed_flops(self._bound), sized.read_bytes, sized.written_bytes
        return Point(budget_bytes, sized.peak_bytes, seconds, *costs, sized is self._current)

    def batches(self) -> Batches | None:
        """The largest batches that fit, or None without a budget or if the inputs' first axis is fixed."""
        firsts = [each.shape[0] for each in self._compiler.lowered.inputs.values() if each.shape]
        batch = self._bindings.get(symbol_name(firsts[0]) or "") if firsts else None
        budget, overhead, _ = self._allowance
        if batch is None or budget is None:
            return None
        symbols = [name for name in map(symbol_name, firsts) if name and self._bindings[name] == batch]

        def fits(size: int, at_full_speed: bool) -> bool:
            bindings = {**self._bindings, **dict.fromkeys(symbols, size)}
            if not self._compiler.accepts(bindings):
                return False
            try:
                bound = self._compiler.bind(bindings)
            except InputError:  # Too large to address.
                return False
            room = budget - overhead - (_feed_bytes(bound) - _feed_bytes(self._bound) if overhead else 0)
            return room >= 0 and self._compiler.sized(bound, None if at_full_speed else room).peak_bytes <= room

        most = max(LARGEST_BATCH_TRIED, batch)
        fast = _largest(lambda size: fits(size, at_full_speed=True), 0, most)
        return Batches(
            budget, _largest(lambda size: fits(size, at_full_speed=False), max(batch, fast), most), fast, most
        )


def _feed_bytes(bound: Bound) -> int:
    return sum(int(bound.sizes[slot.index]) for slot in bound.lowered.slots if slot.home == Home.FEED)


def _largest(fits: Callable[[int], bool], fitting: int, most: int) -> int:
    """A size that fits, where the next does not. It halves the ratio between the two, since each try is a search."""
    if fitting == most or fits(most):
        return most
    too_large = most
    while too_large > fitting + 1:
        size = max(int((fitting * too_large) ** 0.5), fitting + 1)
        fitting, too_large = (size, too_large) if fits(size) else (fitting, size)
    return fitting
