"""Finds the loop over micro-batches: the tasks that can run on a few examples at a time, through a whole step.

It follows one axis from an early value, forward to all that depends on it and then back to what only those tasks read.
What remains runs once: before the loop, such as a loss's divisor, or after it, such as all that needs a finished sum.
The body is then planned as a whole run is, with loops, recomputing and transfers of its own.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence, Set
from dataclasses import replace
from typing import NamedTuple

from holdall.plan.problem import Cut, Home, Storage, Task, replaced_by
from holdall.plan.tile.geometry import Axis, Geometry
from holdall.plan.tile.region import joined

SEEDS = 3  # The earliest values may be beside the point, as a table of angles is.
SLIGHT_RATIO = 8  # An input that is this much smaller than the seed's result is not worth coarser pieces.
ADDED_SHARE, ADDED_SECONDS = 0.5, 0.05  # The iterations may add this share of the time, or so much to a brief run.


class Work(NamedTuple):
    """Tasks of which the `body` runs on a `piece` of `units` at a time. By default it runs once, and is all of them."""

    body: Sequence[Task]
    geometry: Callable[[Task], Geometry] | None
    before: Sequence[Task] = ()
    after: Sequence[Task] = ()
    units: int = 1
    piece: int = 1
    earlier: Work | None = None  # It runs before all of these, with a loop of its own.

    @property
    def tasks(self) -> list[Task]:
        return [*(self.earlier.tasks if self.earlier else ()), *self.before, *self.body, *self.after]


class Batch:
    """The tasks that can follow one axis of a seed, each with the axis that it is cut along."""

    def __init__(self, tasks: Sequence[Task], geometry: Callable[[Task], Geometry], seed: Task, axis: Axis) -> None:
        self._tasks, self._geometry = tasks, geometry
        self.units, self._quantum, self._seed_bytes = axis.extent, axis.quantum, max(x.size for x in seed.writes)
        self._members: dict[Task, Axis] = {}
        self._spans: dict[Storage, int] = {}  # Written piece by piece.
        self.late: set[Storage] = set()  # Not whole until the loop ends.
        self._readers: dict[Storage, list[Task]] = defaultdict(list)
        for task in tasks:
            for storage in task.reads:
                self._readers[storage].append(task)
            if task is seed:
                self._join(task, axis)
            elif not self.late.isdisjoint(task.reads) or not self._follows(task):
                self.late.update(task.writes)
        needed: set[Storage] = set()
        for task in reversed(tasks):
            if task not in self._members and self.late.isdisjoint(task.writes):
                self._pull(task, needed)
            if task in self._members or not needed.isdisjoint(task.writes):
                needed.update(task.reads)

    def _join(self, task: Task, axis: Axis) -> bool:
        """Adds a task, unless it changes a weight, leaves a single piece, or reads another part of a weight in each."""
        units, quantum = joined(self.units, self._quantum, axis)
        cut = [each for each, span in zip(task.reads, axis.span_bytes, strict=False) if span]
        if quantum >= units or replaced_by(task) or any(each.home in (Home.FILE, Home.STATE) for each in cut):
            return False
        written = list(zip(task.writes, axis.span_bytes[len(task.reads) :], strict=True))
        if any(span and storage.size % span for storage, span in written):
            return False
        self._members[task], self.units, self._quantum = axis, units, quantum
        self._spans.update((storage, span) for storage, span in written if span)
        self.late.update(storage for storage, span in written if not span)
        return True

    def _follows(self, task: Task) -> bool:
        """Adds a task that reads the loop's results, if it cuts them alike. False if it must wait for the end."""
        spans = [(index, self._spans[each]) for index, each in enumerate(task.reads) if each in self._spans]
        return not spans or any(
            all(axis.span_bytes[index] == span for index, span in spans) and self._join(task, axis)
            for axis in self._geometry(task).axes
        )

    def _pull(self, task: Task, needed: Set[Storage]) -> None:
        """Adds a task whose results members read, all through one cut.

        Any other reader follows it in, as a bias's gradient does. It must read nothing else, and not be `needed`.
        """
        wanted, followers = [], dict[Task, None]()
        for position, storage in enumerate(task.writes, len(task.reads)):
            for reader in self._readers[storage]:
                if reader in self._members:
                    spans = zip(reader.reads, self._members[reader].span_bytes, strict=False)
                    wanted += [(position, span) for each, span in spans if each is storage]
                elif needed.isdisjoint(reader.writes) and set(reader.reads) <= set(task.writes):
                    followers[reader] = None
                else:
                    return
        is_slight = sum(each.size for each in task.writes) * SLIGHT_RATIO < self._seed_bytes
        for axis in self._geometry(task).axes if wanted else ():
            if is_slight and joined(self.units, self._quantum, axis) != (self.units, self._quantum):
                continue
            if not axis.summed and all(axis.span_bytes[at] == span for at, span in wanted) and self._join(task, axis):
                for reader in followers:
                    self._follows(reader)
                return

    def trim(self, waiting: Set[Storage]) -> None:
        """Puts off until after the loop each last task whose result would take more room than what it reads.

        So the gradient of a large table is made in the loop only for a batch that is larger still.
        """
        for task in reversed(self._tasks):
            is_last = task in self._members and not any(
                x in self._members for y in task.writes for x in self._readers[y]
            )
            if is_last and waiting.isdisjoint(task.reads):
                written = sum(each.size for each in task.writes if each.home == Home.TEMPORARY)
                if written > sum(each.size for each in set(task.reads) if self.is_tile(each)):
                    del self._members[task]
                    self._spans = {each: span for each, span in self._spans.items() if each not in task.writes}

    def makes(self, storage: Storage) -> bool:
        """Whether each iteration writes its own piece of a storage."""
        return storage in self._spans

    def is_tile(self, storage: Storage) -> bool:
        """Whether a storage is made and used up in one iteration, so that only a tile of it exists."""
        is_own = storage in self._spans and storage.home == Home.TEMPORARY
        return is_own and all(map(self._members.__contains__, self._readers[storage]))

    @property
    def carried_bytes(self) -> int:
        """The size of the sums, which stay whole while the loop runs."""
        return sum(each.size for task in self._members for each in task.writes if each in self.late)

    def pieces(self) -> list[int]:
        """The micro-batches that divide the batch and are not so small that their calls are slow, smallest first."""
        each_seconds = sum(axis.iteration_seconds for axis in self._members.values())
        most = 1 + max(ADDED_SHARE * sum(task.seconds for task in self._tasks), ADDED_SECONDS) / each_seconds
        counts = range(int(min(most, self.units // self._quantum)), 1, -1)
        return [self.units // count for count in counts if self.units % (count * self._quantum) == 0]

    def work(self, piece: int) -> Work:
        """The tasks around and inside a loop whose iterations take `piece` units."""
        needed, before, after = {each for task in self._members for each in task.reads}, [], []
        for task in reversed(self._tasks):
            if task in self._members:
                continue
            if needed.isdisjoint(task.writes):
                after.append(task)
            else:
                before.append(task)
                needed.update(task.reads)
        iterations, body = self.units // piece, [task for task in self._tasks if task in self._members]
        tiles = {each: each.copy(each.size // iterations) for each in filter(self.is_tile, self._spans)}
        early, own, late = ({x for task in part for x in task.reads + task.writes} for part in (before, body, after))
        crossing = (each for each in (own - tiles.keys()) | (early & late) if each.home == Home.TEMPORARY)
        storages = tiles | {each: replace(each, home=Home.CARRIED, swapped=False) for each in crossing}

        def moved(task: Task) -> Task:
            return task.on(*(tuple(map(storages.get, part, part)) for part in (task.reads, task.writes)))

        inside: dict[int, Geometry] = {}  # By call.
        seen: dict[tuple[int, int, tuple[bool, ...]], tuple[Geometry, tuple[Cut, ...]]] = {}

        def cut(task: Task) -> Task:
            axis, whole, inner = self._members[task], self._geometry(task), moved(task)
            in_tile = tuple(map(tiles.__contains__, task.reads + task.writes))
            if (key := (id(whole), axis.label, in_tile)) not in seen:
                seen[key] = whole.in_piece(axis, in_tile, self.units, piece), whole.cuts(axis, in_tile)
            inside[task.call], inner.cuts = seen[key][0], (seen[key][1],)
            inner.seconds = (task.seconds + (iterations - 1) * axis.iteration_seconds) / iterations
            return inner

        outside = self._geometry
        return Work(
            [*map(cut, body)],
            lambda task: inside[task.call] if task.cuts else outside(task),
            [*map(moved, reversed(before))],
            [*map(moved, reversed(after))],
            self.units,
            piece,
        )


def batch_of(tasks: Sequence[Task], geometry: Callable[[Task], Geometry], waiting: Sequence[Storage]) -> Batch | None:
    """The loop that turns most of the `waiting` values into tiles, if that is at least half of their bytes."""
    if batch := best_batch(tasks, geometry, waiting, Batch.is_tile):
        batch.trim(set(waiting))
    return batch


def best_batch(
    tasks: Sequence[Task],
    geometry: Callable[[Task], Geometry],
    waiting: Sequence[Storage],
    gains: Callable[[Batch, Storage], bool],
) -> Batch | None:
    """The loop that `gains` most of the `waiting` values, if that is at least half of their bytes."""
    total = sum(each.size for each in waiting)
    large = {each for each in waiting if each.size * len(waiting) * 8 >= total}
    seeds = [task for task in tasks if not large.isdisjoint(task.writes)][:SEEDS]
    best, most = None, math.ceil(total / 2) - 1
    for batch in (Batch(tasks, geometry, x, axis) for x in seeds for axis in geometry(x).axes if not axis.summed):
        if (gained := sum(each.size for each in waiting if gains(batch, each))) > most and batch.pieces():
            best, most = batch, gained
            if 16 * gained >= 15 * total:
                break
    return best
