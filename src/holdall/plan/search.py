"""The search for the fastest plan within a capacity, and for the plan of `min`.

Tiling, recomputing and spilling trade against each other, and no formula says how. So the search tiles under a few
tactics, recomputes ever more under each (the rungs of a ladder), lets `residency` spill the rest, and prices every
candidate with one model of time. The ratios here are round numbers that spread the candidates out, not tuned optima:
another ratio could change which plan wins, but never a result or the promise of the budget.
"""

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
PACKING_SLACK = 0.01  # The share of the room that is left for the packer to waste. It is content with that much.
PACKING_ATTEMPTS = 8
SLOWEST_RATIO = 2  # The plan of `min` may take this many times as long as the leanest without loops,
SLOWEST_SECONDS = 0.25  # or this much longer, so that a model whose runs are brief can still shrink.

# Each pair divides the room, to give a tactic's `limit` and `large`. Most have `large` at a quarter of `limit`, so that
# a call's two inputs and its result fit beside one more value. A limit below the room leaves the rest to the values
# that wait for the backward pass. A tiny `large` draws nearly every temporary into long loops, and (1, 1) cuts only
# what cannot run whole.
RESIDENT_TACTICS = ((1, 4), (3, 12), (1, 256))  # Of the room beside the weights, which all stay in memory.
STREAMING_TACTICS = ((1, 1), (1, 4), (2, 8), (1, 64), (4, 16))


class Tactic(NamedTuple):
    """The settings of one tiling. `limit` and `large` are those of `Rules`."""

    limit: int
    large: int
    streams: bool

    @property
    def huge(self) -> int:
        """The size above which a storage is streamed, if any is: four such fill the limit."""
        return self.limit // 4


class Effort(NamedTuple):
    """How hard to try recomputing. Each further ladder starts from the lowest rung so far, where that is fullest."""

    ladders: int
    rungs: int
    patience: int  # For so many rungs in a row that gain nothing.


WITH_TILINGS, WITHOUT_TILINGS = Effort(1, 8, 3), Effort(4, 24, 6)  # With one candidate, there is time to try more.


class Priced(NamedTuple):
    seconds: float
    timeline: Timeline


class Finalist(NamedTuple):
    first: Priced
    higher_rungs: Iterator[Priced]
    tactic: Tactic | None


class Search:
    """Searches among the plans of one list of tasks. Without a `geometry`, nothing is tiled."""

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
        """Yields the tactic's loops, and again with any huge value that passes between two made twice instead."""
        blocks = self._tile(self.tasks, tactic)
        yield blocks
        for variant in made_twice(self.lifetimes, blocks, tactic.huge):
            yield self._tile(variant, tactic)

    def _rungs(self, blocks: Sequence[Block]) -> Iterator[Timeline]:
        """Yields the blocks as they are, and then with more and more recomputed."""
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
        if spare > room // 8:  # With less, loops would be cut too fine just to keep the weights in memory.
            yield from (Tactic(spare // limit, spare // large, streams=False) for limit, large in RESIDENT_TACTICS)
        yield from (Tactic(room // limit, room // large, streams=True) for limit, large in STREAMING_TACTICS)

    def _priced(self, blocks: Sequence[Block], aim: int) -> Iterator[Priced]:
        """Yields the rungs that fit in `aim` bytes, with their times."""
        for timeline in self._rungs(blocks):
            if timeline.floor_bytes <= aim:
                yield Priced(timeline.residency(aim).seconds, timeline)
            elif timeline.widest_bytes > aim:
                return

    def fastest(self, capacity: int) -> Solution | None:
        """The fastest plan that fits, or None. Tilings compete by their first rung, and the best climb further."""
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

        A tiling must save a 64th of the memory that can move, as less is not worth more loops. Only a saving of an
        eighth of the limit counts as full progress. It takes two misses to stop, since a limit that the plan already
        meets gains nothing where the next may.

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
                        is_worthwhile = gain * 64 > timeline.floor_bytes - self.fixed_bytes
                        if is_worthwhile and timeline.residency(0).seconds <= slowest:
                            best, misses = timeline, min(misses, gain * 8 < limit)
                    if self.spill:
                        break
        return min(_packings(best, 0, math.inf), key=lambda solution: solution.peak_bytes)

    def _lowest_rungs(self, blocks: Sequence[Block]) -> Iterator[Timeline]:
        """The rungs that may need least. Recomputing lowers the floor only where nothing can be spilled."""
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
