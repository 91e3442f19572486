"""The search for the fastest plan within a capacity: `tile` proposes, `plan` prices."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from holdall.plan.alias import in_place_roots
from holdall.plan.costs import DiskCosts
from holdall.plan.order import ordered
from holdall.plan.pack import QUICK_EFFORT
from holdall.plan.problem import Block, Home, Storage, Task, tasks_in
from holdall.plan.recompute import Lifetimes, ladder, recomputing
from holdall.plan.residency import LEADS, TRANSFER_SHARES, Timeline, movable_homes, pinned_bytes
from holdall.plan.scheduler import Scheduler, Solution
from holdall.plan.tile.geometry import Geometry
from holdall.plan.tile.loops import count_readers, tiled
from holdall.plan.tile.region import Rules
from holdall.plan.variants import made_twice, postponed

FINALISTS = 2  # The best may prove impossible to pack.
PACKING_SLACK = 0.01
PACKING_ATTEMPTS = 8
SLOWEST_RATIO = 2  # The plan of `min` may take this many times as long as the leanest without loops,
SLOWEST_SECONDS = 0.25  # or this much longer.


class Tactic(NamedTuple):
    limit: int  # For what any one block holds.
    large: int
    streams: bool

    @property
    def huge(self) -> int:
        """A storage above this size is streamed, if any is."""
        return self.limit // 4


class Effort(NamedTuple):
    """Each further ladder starts from the lowest rung so far, where that is fullest."""

    ladders: int
    rungs: int
    patience: int  # For so many rungs in a row that gain nothing.


WITH_TILINGS, WITHOUT_TILINGS = Effort(1, 8, 3), Effort(4, 24, 6)


class Priced(NamedTuple):
    seconds: float
    timeline: Timeline


class Finalist(NamedTuple):
    first: Priced
    higher_rungs: Iterator[Priced]
    tactic: Tactic | None


class Search:
    """Without a `geometry` the tasks cannot be cut, and nothing is tiled."""

    def __init__(
        self, tasks: Sequence[Task], geometry: Callable[[Task], Geometry] | None, disk: DiskCosts, spill: bool
    ) -> None:
        self.tasks = [block for block in ordered(tasks) if isinstance(block, Task)]
        self.geometry, self.disk, self.spill = geometry, disk, spill
        self.effort = WITH_TILINGS if geometry else WITHOUT_TILINGS
        self.movable = movable_homes(spill)
        self.lifetimes = Lifetimes(self.tasks)
        storages = {each.replaces or each for task in tasks for each in task.reads + task.writes}
        held = [each for each in storages if each.home not in (Home.FEED, Home.TEMPORARY)]
        self.fixed_bytes = sum(pinned_bytes(each) for each in held if each.home not in self.movable)
        self.weight_bytes = sum(pinned_bytes(each) for each in held if each.home in self.movable)

    def _tile(self, untiled: Sequence[Block], tactic: Tactic) -> list[Block]:
        def counts(storage: Storage) -> bool:
            return storage.home == Home.TEMPORARY or (tactic.streams and storage.home in self.movable)

        def streams(storage: Storage) -> bool:
            return tactic.streams and storage.size > tactic.huge and storage.home in self.movable

        assert self.geometry
        tasks = list(tasks_in(untiled))
        readers = count_readers(tasks)
        return tiled(
            tasks, Rules(tactic.limit, tactic.large, counts, streams, self.geometry, readers, self.disk, tactic.streams)
        )

    def _tilings(self, tactic: Tactic) -> Iterator[list[Block]]:
        """The tactic's loops; and again, if a huge value that passes between two of them can be made twice instead."""
        blocks = self._tile(self.tasks, tactic)
        yield blocks
        for variant in made_twice(self.lifetimes, blocks, tactic.huge):
            yield self._tile(variant, tactic)

    def _rungs(self, blocks: Sequence[Block]) -> Iterator[Timeline]:
        """The blocks as they are, and then with more and more recomputed."""
        yield (lowest := self._timeline(blocks))
        for climb in range(self.effort.ladders):
            foot, lifetimes = lowest, Lifetimes(lowest.blocks)
            pivot = int(foot.needed.argmax()) if climb else lifetimes.fullest()
            for dropped in ladder(lifetimes, pivot, self.effort.rungs):
                yield (timeline := self._timeline(recomputing(lifetimes, dropped)))
                lowest = min(lowest, timeline, key=lambda each: each.floor_bytes)
            if lowest is foot:
                return

    def _timeline(self, blocks: Sequence[Block]) -> Timeline:
        return Timeline(blocks, in_place_roots(blocks), self.disk, self.spill)

    def _tactics(self, capacity: int) -> Iterator[Tactic]:
        room = capacity - self.fixed_bytes
        spare = room - self.weight_bytes
        if spare > room // 8:
            for limit, large in ((spare, spare // 4), (spare // 3, spare // 12), (spare, spare // 256)):
                yield Tactic(limit, large, streams=False)
        for limit, large in (
            (room, room),
            (room, room // 4),
            (room // 2, room // 8),
            (room, room // 64),
            (room // 4, room // 16),
        ):
            yield Tactic(limit, large, streams=True)

    def _priced(self, blocks: Sequence[Block], aim: int) -> Iterator[Priced]:
        """The rungs that fit."""
        for timeline in self._rungs(blocks):
            if timeline.floor_bytes <= aim:
                yield Priced(timeline.residency(aim).seconds, timeline)
            elif timeline.widest_bytes > aim:
                return

    def fastest(self, capacity: int) -> Solution | None:
        """Compares the tilings by their first rung that fits, and has the best few recompute more while that pays."""
        if capacity <= self.fixed_bytes:
            return None
        aim = capacity - math.ceil((capacity - self.fixed_bytes) * PACKING_SLACK)
        finalists: list[Finalist] = []

        def enter(blocks: Sequence[Block], tactic: Tactic | None) -> None:
            has_a_chance = len(finalists) < FINALISTS or sum(x.seconds for x in blocks) < finalists[0].first.seconds
            if has_a_chance and (first := next(rest := self._priced(blocks, aim), None)):
                finalists.append(Finalist(first, rest, tactic))
                finalists[:] = sorted(finalists, key=lambda each: each.first.seconds)[:FINALISTS]

        if not self.geometry:
            enter(self.tasks, None)
        for tactic in self._tactics(aim) if self.geometry else ():
            for blocks in self._tilings(tactic):
                enter(blocks, tactic)
        if finalists and (best := finalists[0].tactic):
            for variant in postponed(self.lifetimes, finalists[0].first.timeline.blocks, best.huge, self.disk):
                enter(self._tile(variant, best), best)
        ranked = [_cheapest(*finalists.pop()[:2], self.effort.patience) for _ in range(len(finalists))]
        for _, timeline in sorted(ranked, key=lambda each: each.seconds):
            if solution := min(_packings(timeline, aim, capacity), key=lambda solution: solution.waste, default=None):
                return solution
        return None

    def smallest(self) -> Solution:
        """The plan of `min`, found by halving the limit until that gains nothing or costs too much time.

        No budget is looked at, so its size always works. `fastest` may still fit a slower plan into less.
        """
        best = min(self._lowest_rungs(self.tasks), key=lambda each: each.floor_bytes)
        untiled = best.residency(0).seconds
        slowest = max(SLOWEST_RATIO * untiled, untiled + SLOWEST_SECONDS)
        limit, misses = best.floor_bytes - self.fixed_bytes, 0
        while self.geometry and misses < 2 and limit > 0:
            limit, misses = limit // 2, misses + 1
            for large in (limit // 4,) if self.spill else (limit // 4, limit // 256):
                for blocks in self._tilings(Tactic(limit, large, streams=True)):
                    for timeline in self._lowest_rungs(blocks):
                        gain = best.floor_bytes - timeline.floor_bytes
                        if (
                            gain * 64 > timeline.floor_bytes - self.fixed_bytes
                            and timeline.residency(0).seconds <= slowest
                        ):
                            best, misses = timeline, min(misses, gain * 8 < limit)
                    if self.spill:
                        break
        return min(_packings(best, 0, math.inf), key=lambda solution: solution.peak_bytes)

    def _lowest_rungs(self, blocks: Sequence[Block]) -> Iterator[Timeline]:
        """Recomputing lowers the floor only where nothing can be spilled."""
        return iter([self._timeline(blocks)]) if self.spill else self._rungs(blocks)


def _cheapest(best: Priced, higher_rungs: Iterator[Priced], patience: int) -> Priced:
    misses = 0
    for each in higher_rungs:
        best, misses = (each, 0) if each.seconds < best.seconds else (best, misses + 1)
        if misses == patience:
            break
    return best


def _packings(timeline: Timeline, aim: int, capacity: float) -> Iterator[Solution]:
    """Asks less of the packer, by shorter prefetches and then less memory, until it fits and wastes next to nothing."""
    share, residency = min(((x, timeline.residency(aim, x)) for x in TRANSFER_SHARES), key=lambda pair: pair[1].seconds)
    for attempt in range(PACKING_ATTEMPTS):
        if attempt:
            leads = LEADS[: max(len(LEADS) - attempt, attempt < PACKING_ATTEMPTS - 2)]
            residency = timeline.residency(aim, share, leads)
        scheduler = Scheduler(timeline, residency)
        peak_bytes = residency.fixed_bytes + scheduler.place(QUICK_EFFORT)
        if peak_bytes <= capacity:
            yield (solution := Solution(scheduler.finish(), residency))
            if solution.waste <= PACKING_SLACK:
                break
        if attempt + 1 >= len(LEADS):
            if aim <= timeline.floor_bytes:
                break
            aim = min(aim, residency.peak_bytes) - (peak_bytes - residency.peak_bytes)
