"""Micro-batches on both sides of tasks that need the whole batch, as a loss does that compares all examples.

A first loop runs the forward pass, and keeps only what those tasks read. They then run once. A second loop runs the
forward pass again, and with it the backward pass, so nothing that waits for that is ever whole.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import compress, count

from holdall.plan.batches import Batch, Work, batch_of, best_batch
from holdall.plan.problem import Home, Storage, Task, replaced_by
from holdall.plan.recompute import Lifetimes
from holdall.plan.tile.geometry import Geometry

LARGE_RATIO = 4  # What needs the whole batch reads nothing of even this part of the usual waiting value.
FIRST_RATIO = 2  # The first loop's tiles take this much less than all that the second makes, which may drop some.


class CoupledBatch:
    """Two loops over micro-batches. It stands in for a `Batch`, whose figures are those of the second loop."""

    def __init__(self, second: Batch, geometry: Callable[[Task], Geometry], waiting: Sequence[Storage]) -> None:
        self._second, self._geometry, self._waiting = second, geometry, waiting
        self.units, self.carried_bytes, self.pieces = second.units, second.carried_bytes, second.pieces

    def work(self, piece: int) -> Work:
        """The work in which the second loop takes `piece` units, and the first holds no more than that does."""
        work = self._second.work(piece)
        made = {each for task in work.before for each in task.writes}
        if not (first := batch_of(work.before, self._geometry, [each for each in self._waiting if each in made])):
            return work
        pieces, each_bytes = first.pieces(), Lifetimes(work.before).live_bytes().max() / first.units
        most = Lifetimes(work.body).live_bytes().max() / (FIRST_RATIO * each_bytes)
        earlier = first.work(max((each for each in pieces if each <= most), default=pieces[0]))
        return work._replace(before=(), earlier=earlier)


def coupled_batch_of(
    tasks: Sequence[Task], geometry: Callable[[Task], Geometry], waiting: Sequence[Storage]
) -> CoupledBatch | None:
    """The two loops, if one can make most of the `waiting` values, and another can make them again and use them up."""
    if not (forward := best_batch(tasks, geometry, waiting, Batch.makes)):
        return None
    large_bytes = sum(each.size for each in waiting) / len(waiting) / LARGE_RATIO
    is_backward = (
        not forward.late.isdisjoint(task.writes) and any(forward.makes(x) and x.size > large_bytes for x in task.reads)
        for task in tasks
    )
    twice, copies = _forward_twice(tasks, next(compress(count(), is_backward), len(tasks)), forward.late)
    second = batch_of(twice, geometry, [copies[each] for each in waiting if each in copies])
    return CoupledBatch(second, geometry, waiting) if second else None


def _forward_twice(tasks: Sequence[Task], turn: int, late: set[Storage]) -> tuple[list[Task], dict[Storage, Storage]]:
    """The tasks, of which those from position `turn` on make their own copies of all that they read but what is `late`.

    It returns those copies too.
    """
    commits, others = [x for x in tasks if replaced_by(x)], [x for x in tasks if not replaced_by(x)]
    early = {
        task
        for task in others
        if task.repeatable and task.reads and all(x.home == Home.TEMPORARY and x not in late for x in task.writes)
    }

    def with_sources(chosen: set[Task]) -> list[Task]:
        needed, found = set[Storage](), []
        for task in reversed([*others, *commits]):  # No weight changes until the second pass has read it.
            if task in chosen or (task in early and not needed.isdisjoint(task.writes)):
                found.append(task)
                needed.update(task.reads)
        return found[::-1]

    second = with_sources({*tasks[turn:], *commits})
    first = with_sources(set(tasks).difference(second))
    copies, repeated = dict[Storage, Storage](), set(first)

    def moved(task: Task) -> Task:
        copies.update((each, each.copy(each.size)) for each in task.writes if task in early)
        again = task.on(*(tuple(map(copies.get, part, part)) for part in (task.reads, task.writes)))
        again.recomputed |= task in repeated
        return again

    return [*first, *map(moved, second)], copies
