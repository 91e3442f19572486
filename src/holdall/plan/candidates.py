"""The candidate plans of some work: its tasks, with some values made again, tiled under a tactic."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from holdall.plan.alias import in_place_roots
from holdall.plan.batches import Work
from holdall.plan.checkpoints import Checkpoints
from holdall.plan.costs import DiskCosts
from holdall.plan.problem import Block, Home, Repeat, Storage, tasks_in
from holdall.plan.recompute import Lifetimes, ladder, recomputing
from holdall.plan.residency import Timeline, pinned_bytes
from holdall.plan.tile.loops import count_readers, tiled
from holdall.plan.tile.region import Rules
from holdall.plan.variants import made_twice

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


class Tiling(NamedTuple):
    """The body of some work in loops, with the values that were `dropped` to get them."""

    blocks: Sequence[Block]
    tactic: Tactic | None
    dropped: Mapping[Storage, int]


class Analysis:
    """What is known of some work whatever the budget."""

    def __init__(self, work: Work) -> None:
        self.work, self.lifetimes = work, Lifetimes(work.body)
        storages = {each.replaces or each for task in work.tasks for each in task.reads + task.writes}
        self.held_bytes = dict.fromkeys(Home, 0)
        for each in storages:
            self.held_bytes[each.home] += 0 if each.home <= Home.FEED else pinned_bytes(each)

    @cached_property
    def checkpoints(self) -> Checkpoints:
        return Checkpoints(self.lifetimes)


class Candidates:
    """Makes the tilings and timelines of some work, in which storages of the `movable` homes may wait on disk."""

    def __init__(self, analysis: Analysis, disk: DiskCosts, movable: tuple[Home, ...]) -> None:
        self.analysis, self.work, self.lifetimes = analysis, analysis.work, analysis.lifetimes
        self.disk, self.movable, self.spills_values = disk, movable, Home.TEMPORARY in movable
        self.effort = WITH_TILINGS if self.work.geometry else WITHOUT_TILINGS
        self.weight_bytes = sum(analysis.held_bytes[home] for home in self.movable)
        self.fixed_bytes = sum(analysis.held_bytes.values()) - self.weight_bytes
        self.lowest_bytes = math.inf  # The least floor of the timelines so far.
        self._earlier: dict[Tactic | None, tuple[list[Block], list[Repeat]]] = {}

    def tactics(self, capacity: int) -> Iterator[Tactic]:
        room = capacity - self.fixed_bytes
        spare = room - self.weight_bytes
        if spare > room // 8:  # With less, loops would be cut too fine just to keep the weights in memory.
            yield from (Tactic(spare // limit, spare // large, streams=False) for limit, large in RESIDENT_TACTICS)
        yield from (Tactic(room // limit, room // large, streams=True) for limit, large in STREAMING_TACTICS)

    def tile(self, untiled: Sequence[Block], tactic: Tactic | None, work: Work | None = None) -> Sequence[Block]:
        geometry = (work or self.work).geometry
        if not (tactic and untiled and geometry):
            return untiled
        counted = (Home.TEMPORARY, *self.movable * tactic.streams)
        streamed, huge = self.movable * tactic.streams, tactic.huge

        def counts(storage: Storage) -> bool:
            return storage.home in counted

        def streams(storage: Storage) -> bool:
            return storage.size > huge and storage.home in streamed

        tasks = list(tasks_in(untiled))
        readers = count_readers(tasks)
        return tiled(
            tasks, Rules(tactic.limit, tactic.large, counts, streams, geometry, readers, self.disk, tactic.streams)
        )

    def tiling(self, tactic: Tactic | None, dropped: Mapping[Storage, int]) -> Tiling:
        tasks = recomputing(self.lifetimes, dropped) if dropped else self.work.body
        return Tiling(self.tile(tasks, tactic), tactic, dropped)

    def tilings(self, tactic: Tactic, dropped: Mapping[Storage, int]) -> Iterator[Tiling]:
        """Yields the tactic's loops, and again with any huge value that passes between two made twice instead."""
        yield (first := self.tiling(tactic, dropped))
        if (twice := made_twice(self.lifetimes, first.blocks, tactic.huge)).keys() - dropped.keys():
            yield self.tiling(tactic, {**twice, **dropped})

    def timeline(self, body: Sequence[Block], tactic: Tactic | None) -> Timeline:
        blocks, repeats = self._around(self.work, body, tactic)
        timeline = Timeline(blocks, in_place_roots(blocks), self.disk, self.movable, repeats)
        self.lowest_bytes = min(self.lowest_bytes, timeline.floor_bytes)
        return timeline

    def _around(self, work: Work, body: Sequence[Block], tactic: Tactic | None) -> tuple[list[Block], list[Repeat]]:
        """All the blocks of some work that has this body, and the stretches of them that repeat."""
        if (first := work.earlier) and tactic not in self._earlier:
            self._earlier[tactic] = self._around(first, self.tile(first.body, tactic, first), tactic)
        earlier, repeats = self._earlier[tactic] if first else ([], [])
        before = [*earlier, *self.tile(work.before, tactic, work)]
        own = [Repeat(len(before), len(before) + len(body), work.units, work.piece)] * (work.units > 1)
        return [*before, *body, *self.tile(work.after, tactic, work)], [*repeats, *own]

    def rungs(self, body: Sequence[Block], tactic: Tactic | None) -> Iterator[Timeline]:
        """Yields the blocks as they are, and then with more and more recomputed outside their loops."""
        yield (lowest := self.timeline(body, tactic))
        for climb in range(self.effort.ladders):
            foot, lifetimes = lowest, Lifetimes(lowest.blocks if climb else body)
            pivot = int(foot.needed.argmax()) if climb else lifetimes.fullest()
            for dropped in ladder(lifetimes, pivot, self.effort.rungs):
                yield (timeline := self.timeline(recomputing(lifetimes, dropped), tactic))
                lowest = min(lowest, timeline, key=lambda each: each.floor_bytes)
            if lowest is foot:
                return
