"""A compiler whose plans map the weights that do not fit, in place of copying them."""

from __future__ import annotations

from collections.abc import Iterator

from holdall.base.units import Budget
from holdall.compiler.binding import Bound
from holdall.compiler.compiler import DIRECT_IO_BYTES, Compiler
from holdall.compiler.sized import SizedSchedule, sized_schedule
from holdall.plan.problem import Home
from holdall.plan.scheduler import Solution
from holdall.plan.unbudgeted import unbudgeted


class MappingCompiler(Compiler):
    """Compiles runs that do little arithmetic for each byte of their weights. `plan/mapping.py` says why they map.

    With direct I/O it maps only the weights that change, since a mapping goes through the page cache.
    """

    def _scheduled(self, bound: Bound, budget: Budget) -> SizedSchedule:
        if budget is None:
            return super()._scheduled(bound, budget)
        if budget != "min" and (free := self._unbudgeted(bound, effort=0)).peak_bytes <= budget:
            return free
        from holdall.plan.mapping import mapping

        capacity = 0 if budget == "min" else budget
        movable = [Home.FILE] * (not self.settings.direct_io) + [Home.STATE] * self.settings.spill
        extra = DIRECT_IO_BYTES * self.settings.direct_io
        plans = (
            sized_schedule(mapping(each, capacity - extra, movable, self._disk.alignment), self.lowered, extra)
            for each in self._solutions(bound, capacity - extra)
        )

        def rank(plan: SizedSchedule) -> tuple[int, bool]:
            spills = any(in_file and slot.home == Home.STATE for slot, in_file in plan.encoded.externals)
            return max(plan.peak_bytes, capacity), bool(spills or plan.spill_bytes)

        best = next(plans)
        if rank(best)[1] and self._bytes_at(bound, Home.STATE) < capacity:  # Loops may leave room for what changes.
            best = min(best, next(plans), key=rank)
        while best.peak_bytes > capacity and (plan := next(plans, None)):
            best = min(best, plan, key=rank)
        return best

    def _solutions(self, bound: Bound, capacity: int) -> Iterator[Solution]:
        """Yields the plan that needs no search, then those for the capacity, and last that of `min`."""
        yield unbudgeted(bound.tasks(), self._disk, self.settings.optimize, effort=0)
        from holdall.plan.search import Search

        search = Search(bound.tasks(), bound.geometry, self._disk, self.settings.spill)
        # A window may come on top of the arena that the weight had a place in.
        window_bytes = int(bound.sizes[self._homes == Home.STATE.value].max(initial=0))
        yield from filter(None, map(search.fastest, (capacity, capacity - window_bytes - capacity // 16)))
        yield search.smallest()
