"""The search for the best plan within a capacity, and for the plan of `min`.

Tiling, recomputing and spilling trade against each other, and no formula says how. So the search makes candidates and
prices each with one model of time. Writes wear the disk, so it first looks for a plan that writes nothing. Failing that
it tiles under a few tactics, recomputes ever more under the best (the rungs of a ladder), and lets `residency` spill
the rest. The ratios here are round numbers that spread the candidates out, not tuned optima: another ratio could change
which plan wins, but never a result or the promise of the budget.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from heapq import nsmallest
from itertools import chain, islice
from typing import NamedTuple

from holdall.plan.batches import Batch, Work, batch_of
from holdall.plan.candidates import Analysis, Candidates, Tactic
from holdall.plan.checkpoints import Drops
from holdall.plan.costs import DiskCosts
from holdall.plan.coupling import CoupledBatch, coupled_batch_of
from holdall.plan.order import ordered
from holdall.plan.pack import QUICK_EFFORT
from holdall.plan.problem import Block, Home, Storage, Task
from holdall.plan.residency import LEADS, TRANSFER_SHARES, Priced, Timeline, movable_homes
from holdall.plan.scheduler import Scheduler, Solution
from holdall.plan.tile.geometry import Geometry
from holdall.plan.unwritten import preferred_segments, unwritten_plans
from holdall.plan.variants import postponed

FINALISTS = 2  # The best may prove impossible to pack.
PACKING_SLACK = 0.01  # The share of the room that is left for the packer to waste. It is content with that much.
PACKING_ATTEMPTS = 8
SPARING_RATIO = 1.5  # A plan may take this many times as long as the fastest, if it spares the disk:
SPARING_SHARE = 0.5  # by writing nothing, or else at most this share of what the fastest writes.
FILE_RATIO = 8  # Writing any less will do where checkpoints make the spill file this many times smaller.
GOOD_RATIO = 1.03  # Of the time with no budget. No micro-batches are sought beside a plan that takes less.
WORKING_RATIO = 1.5  # A guess at a step's memory, as a multiple of what waits for the backward pass.
NEAR_MISS = 1.25  # Of the capacity. If a plan that writes nothing comes this close, the leanest such is tried.
SLOWEST_RATIO = 2  # The plan of `min` may take this many times as long as the leanest without loops,
SLOWEST_SECONDS = 0.25  # or this much longer, so that a model whose runs are brief can still shrink.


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
        self.whole = Analysis(Work(self.tasks, geometry))
        self.plain = Candidates(self.whole, disk, movable_homes(spill))
        self.seconds = sum(task.seconds for task in tasks)

    @cached_property
    def batch(self) -> Batch | CoupledBatch | None:
        if not self.geometry:
            return None
        problem = self.tasks, self.geometry, self.whole.checkpoints.waiting
        return batch_of(*problem) or coupled_batch_of(*problem)

    def fastest(self, capacity: int) -> Solution | None:
        """The fastest plan that fits, or one not much slower that spares the disk. None if it finds none."""
        if capacity <= self.plain.fixed_bytes:
            return None
        aim = capacity - math.ceil((capacity - self.plain.fixed_bytes) * PACKING_SLACK)
        for plan in self._ranked(aim):
            if solution := min(packings(plan.timeline, aim, capacity), key=lambda each: each.waste, default=None):
                return solution
        return None

    def _ranked(self, aim: int) -> Iterator[Priced]:
        """Yields the best candidates in order. It looks for those that spill only once they may be wanted."""
        plans = _quickest(self._unwritten(aim)) if self.geometry else []
        # Where little waits for a backward pass, recomputing after the tiling may do better than checkpoints.
        is_roomy = bool(plans) and self.whole.checkpoints.waiting_bytes < 2 * (aim - self.plain.fixed_bytes)
        while plans and plans[0].seconds <= (GOOD_RATIO if is_roomy else SPARING_RATIO) * self.seconds:
            yield plans.pop(0)
        finalists = self._finalists(aim)
        tactics = dict.fromkeys(each.tactic for each in finalists if each.tactic)
        plans += [_cheapest(*finalists.pop()[:2], self.plain.effort.patience) for _ in range(len(finalists))]
        if self.geometry and self.spill:
            plans += _quickest(self._with_spilled_state(aim))
        if not plans:
            return
        fastest = min(plans, key=lambda each: each.seconds)
        few_bytes = self._few_bytes(fastest.written_bytes) if self.geometry else 0
        if few_bytes > max(self.whole.held_bytes[Home.STATE] - aim, 0):
            plans += nsmallest(1, self._checkpointed(tactics, aim, few_bytes), key=lambda each: each.written_bytes)

        def rank(plan: Priced) -> tuple[float, float]:
            spares = self.geometry and plan.seconds <= SPARING_RATIO * fastest.seconds
            return plan.written_bytes if spares and plan.written_bytes <= few_bytes else math.inf, plan.seconds

        yield from sorted(plans, key=rank)

    def _few_bytes(self, written_bytes: int) -> float:
        """The most that a plan may write and still count as sparing the disk, beside one that writes so much."""
        checkpoints, state_bytes = self.whole.checkpoints, self.whole.held_bytes[Home.STATE]
        file_bytes = min(state_bytes + checkpoints.waiting_bytes, written_bytes)
        if file_bytes >= FILE_RATIO * (state_bytes + preferred_segments(checkpoints).need):
            return max(written_bytes - 1, 0)
        return SPARING_SHARE * written_bytes

    def _unwritten(self, aim: int) -> Iterator[Priced]:
        """Yields plans that write nothing: of the whole batch at once, and of the micro-batches that suit the room."""
        tried, best = [Candidates(self.whole, self.disk, movable_homes(False))], math.inf
        if (room := aim - tried[0].fixed_bytes) <= 0:
            return
        for plan in unwritten_plans(tried[0], aim):
            best = min(best, plan.seconds)
            yield plan
        for analysis in self._micro_batches(room) if best > GOOD_RATIO * self.seconds else ():
            tried.append(Candidates(analysis, self.disk, movable_homes(False)))
            yield from unwritten_plans(tried[-1], aim) if tried[-1].fixed_bytes < aim else ()
        nearest = min(tried, key=lambda each: each.lowest_bytes)
        if aim < nearest.lowest_bytes <= NEAR_MISS * aim:
            leanest = _leanest(nearest, SLOWEST_RATIO * self.seconds, recomputes=True)
            yield from [leanest.priced(aim)] if leanest and leanest.floor_bytes <= aim else ()

    def _micro_batches(self, room: int) -> Iterator[Analysis]:
        """The work in the largest micro-batches that are likely to fit with nothing recomputed, and with all."""
        if not (batch := self.batch):
            return
        checkpoints, pieces, chosen = self.whole.checkpoints, batch.pieces(), set[int]()
        room -= batch.carried_bytes
        for need in (checkpoints.waiting_bytes, preferred_segments(checkpoints).need):
            most = room * batch.units / (WORKING_RATIO * need)
            if not chosen or most < batch.units:
                chosen.add(max((piece for piece in pieces if piece <= most), default=pieces[0]))
        yield from (Analysis(batch.work(piece)) for piece in sorted(chosen))

    def _with_spilled_state(self, aim: int) -> Iterator[Priced]:
        """Yields plans of micro-batches that write nothing but the weights that change, once each."""
        room = aim - self.plain.fixed_bytes
        frees_much = self.whole.held_bytes[Home.STATE] > room // 8
        if frees_much and self.batch and self.batch.carried_bytes < room:
            for analysis in self._micro_batches(room):
                candidates = Candidates(analysis, self.disk, (Home.FILE, Home.STATE))
                yield from unwritten_plans(candidates, aim) if candidates.fixed_bytes < aim else ()

    def _checkpointed(self, tactics: Iterable[Tactic], aim: int, few_bytes: float) -> Iterator[Priced]:
        """Yields plans that recompute all but their checkpoints, and so have little else to spill."""
        segments, analyses = preferred_segments(self.whole.checkpoints), [self.whole]
        if segments.kept_bytes - aim > few_bytes:
            return
        if WORKING_RATIO * segments.segment_bytes > aim and self.batch and self.batch.carried_bytes < aim // 2:
            analyses.append(Analysis(self.batch.work(self.batch.pieces()[0])))
        for analysis in analyses:
            candidates = Candidates(analysis, self.disk, movable_homes(True))
            drops = Drops(analysis.checkpoints, preferred_segments(analysis.checkpoints))
            dropped = drops.dropped(drops.total_bytes)
            room = aim - candidates.fixed_bytes
            widest = Tactic(room, room // 4, streams=True)  # Its loops can hold what is made again and its readers.
            tilings = [candidates.tilings(tactic, dropped) for tactic in dict.fromkeys([widest, *tactics])]
            if segments.segment_bytes < aim:  # Then loops that stream only weights may leave it room.
                unwritten = Candidates(analysis, self.disk, movable_homes(False))
                tilings.append(unwritten.tilings(Tactic(aim // 4, aim // 16, True), dropped))
            for tiling in chain.from_iterable(tilings):
                if (timeline := candidates.timeline(tiling.blocks, tiling.tactic)).floor_bytes <= aim:
                    yield timeline.priced(aim)

    def _priced(self, blocks: Sequence[Block], aim: int) -> Iterator[Priced]:
        """Yields the rungs that fit in `aim` bytes, with their times."""
        for timeline in self.plain.rungs(blocks, None):
            if timeline.floor_bytes <= aim:
                yield timeline.priced(aim)
            elif timeline.widest_bytes > aim:
                return

    def _finalists(self, aim: int) -> list[Finalist]:
        """The tilings of the whole batch whose first rung that fits is fastest."""
        plain, finalists = self.plain, list[Finalist]()

        def enter(blocks: Sequence[Block], tactic: Tactic | None) -> None:
            has_a_chance = len(finalists) < FINALISTS or sum(x.seconds for x in blocks) < finalists[0].first.seconds
            if has_a_chance and (first := next(rest := self._priced(blocks, aim), None)):
                finalists.append(Finalist(first, rest, tactic))
                finalists[:] = sorted(finalists, key=lambda each: each.first.seconds)[:FINALISTS]

        if not self.geometry:
            enter(self.tasks, None)
        for tactic in plain.tactics(aim) if self.geometry else ():
            for tiling in plain.tilings(tactic, {}):
                enter(tiling.blocks, tactic)
        if finalists and (best := finalists[0].tactic):
            for variant in postponed(plain.lifetimes, finalists[0].first.timeline.blocks, best.huge, self.disk):
                enter(plain.tile(variant, best), best)
        return finalists

    def smallest(self) -> Solution:
        """The plan of `min`. No budget is looked at, so its size always works. `fastest` may still fit a slower one."""
        best = min(_lowest_rungs(self.plain, self.tasks, None), key=lambda each: each.floor_bytes)
        if self.geometry:
            slowest = _slowest(best)
            others = [] if self.spill else list(self._smallest_unwritten(slowest))
            if all(
                2 * each.floor_bytes > self.whole.checkpoints.waiting_bytes for each in others
            ):  # Or it has no hope.
                best = _halved(self.plain, None, best, slowest)
            best = min([best, *others], key=lambda each: each.floor_bytes)
        return min(packings(best, 0, math.inf), key=lambda solution: solution.peak_bytes)

    def _smallest_unwritten(self, slowest: float) -> Iterator[Timeline]:
        """Yields the least that tiling reaches with checkpoints, and for the smallest micro-batch also without."""
        for analysis in [*([Analysis(self.batch.work(self.batch.pieces()[0]))] if self.batch else []), self.whole]:
            candidates, floor_bytes = Candidates(analysis, self.disk, movable_homes(False)), math.inf
            for recomputes in (True,) if analysis is self.whole else (True, False):
                has_hope = analysis.checkpoints.waiting_bytes < 2 * floor_bytes
                if has_hope and (timeline := _leanest(candidates, slowest, recomputes)):
                    floor_bytes = min(floor_bytes, timeline.floor_bytes)
                    yield timeline
            if floor_bytes < self.plain.fixed_bytes + self.whole.checkpoints.segmentings[-1].kept_bytes:
                return  # The whole batch's checkpoints alone take more.


def _leanest(candidates: Candidates, slowest: float, recomputes: bool) -> Timeline | None:
    """The least that tiling reaches within `slowest` seconds, keeping only the fewest checkpoints or else all."""
    checkpoints = candidates.analysis.checkpoints
    drops = Drops(checkpoints, checkpoints.segmentings[-1])
    dropped = drops.dropped(drops.total_bytes * recomputes)
    untiled = candidates.timeline(candidates.tiling(None, dropped).blocks, None)
    return _halved(candidates, dropped, untiled, slowest) if untiled.priced(0).seconds <= slowest else None


def _lowest_rungs(candidates: Candidates, body: Sequence[Block], tactic: Tactic | None) -> Iterator[Timeline]:
    """The rungs that may need least. Recomputing lowers the floor only where nothing can be spilled."""
    return islice(candidates.rungs(body, tactic), 1 if candidates.spills_values else None)


def _slowest(untiled: Timeline) -> float:
    seconds = untiled.priced(0).seconds
    return max(SLOWEST_RATIO * seconds, seconds + SLOWEST_SECONDS)


def _halved(candidates: Candidates, dropped: Mapping[Storage, int] | None, best: Timeline, slowest: float) -> Timeline:
    """The least that is found by halving the limit, until that gains nothing or takes more than `slowest` seconds.

    A tiling must save a 64th of the memory that can move, as less is not worth more loops. Only a saving of an eighth
    of the limit counts as full progress. It takes two misses to stop, since a limit that the plan already meets gains
    nothing where the next may. The values to recompute are either `dropped` before tiling, or else sought after it.
    """
    limit, misses = best.floor_bytes - candidates.fixed_bytes, 0
    while misses < 2 and limit > 0:
        limit, misses = limit // 2, misses + 1
        for large in (limit // 4,) if candidates.spills_values else (limit // 4, limit // 256):
            for blocks, tactic, _ in candidates.tilings(Tactic(limit, large, streams=True), dropped or {}):
                for timeline in islice(_lowest_rungs(candidates, blocks, tactic), None if dropped is None else 1):
                    gain = best.floor_bytes - timeline.floor_bytes
                    is_worthwhile = gain * 64 > timeline.floor_bytes - candidates.fixed_bytes
                    if is_worthwhile and timeline.priced(0).seconds <= slowest:
                        best, misses = timeline, min(misses, gain * 8 < limit)
                if candidates.spills_values:
                    break
    return best


def _quickest(plans: Iterable[Priced]) -> list[Priced]:
    return nsmallest(FINALISTS, plans, key=lambda each: each.seconds)


def _cheapest(best: Priced, higher_rungs: Iterator[Priced], patience: int) -> Priced:
    misses = 0
    for each in higher_rungs:
        best, misses = (each, 0) if each.seconds < best.seconds else (best, misses + 1)
        if misses == patience:
            break
    return best


def packings(timeline: Timeline, aim: int, capacity: float) -> Iterator[Solution]:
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
