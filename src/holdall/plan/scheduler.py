"""From a residency to a schedule: a buffer for each stay, offsets for the buffers, and the steps in their order."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from holdall import _native
from holdall.ir.types import Array
from holdall.plan.pack import pack
from holdall.plan.problem import Block, Home, Loop, Storage, Task, aligned, replaced_by, tasks_in
from holdall.plan.residency import Residency, Timeline, tile_spans
from holdall.plan.schedule import (
    Buffer,
    CallStep,
    CommitStep,
    LoopStep,
    Place,
    Schedule,
    Step,
    StreamStep,
    TransferStep,
    WaitStep,
    columns,
)
from holdall.plan.uses import summed

LOOKAHEAD_SHARE = 0.05  # Of a run's time: the furthest that a transfer is moved from its use.


class Solution(NamedTuple):
    """What the planner gives: a schedule, and the residency that it was made from."""

    schedule: Schedule
    residency: Residency

    @property
    def peak_bytes(self) -> int:
        return self.residency.fixed_bytes + self.schedule.arena_bytes

    @property
    def waste(self) -> float:
        return self.schedule.arena_bytes / max(self.schedule.max_live_bytes, 1) - 1


class Scheduler:
    """Turns a residency into buffers. `place` gives them offsets, and `finish` then writes the steps."""

    def __init__(self, timeline: Timeline, residency: Residency) -> None:
        self.timeline, self.roots, self.stays = timeline, timeline.roots, residency.stays
        self.schedule = Schedule()
        self.starts = _starts(timeline.blocks, 0)
        calls = self.starts[-1]
        self.memory = {root: self._add(Place.MEMORY, root, root.size, 0, calls) for root in residency.pinned}
        self.files: dict[Storage, Buffer] = {}
        self._extents = dict(zip(timeline.uses.roots, np.column_stack(timeline.uses.extents()).tolist(), strict=True))
        self.homes: list[Buffer] = []
        arriving: dict[int, dict[Storage, Buffer]] = defaultdict(dict)
        for number, first, (lower, upper) in zip(
            self.stays.root.tolist(), self.stays.first.tolist(), self._calls().tolist(), strict=True
        ):
            root = timeline.uses.roots[number]
            arriving[first][root] = buffer = self._add(Place.ARENA, root, root.size, lower, upper)
            self.homes.append(buffer)
        self.work: list[Step] = []
        for position, block in enumerate(timeline.blocks):
            self.memory.update(arriving.get(position, ()))
            self.work.append(self._step(block, self.starts[position], self.memory))

    def _add(self, place: Place, owner: Storage | Task, size: int, lower: int, upper: int) -> Buffer:
        self.schedule.buffers.append(Buffer(len(self.schedule.buffers), place, owner, size, lower, upper))
        return self.schedule.buffers[-1]

    def _calls(self) -> Array:
        """For each stay, the first call during which it holds its bytes, and the one after the last."""
        return np.asarray(np.array(self.starts)[np.column_stack([self.stays.start, self.stays.end + 1])])

    def _file(self, storage: Storage) -> int:
        root = self.roots[storage]
        if root not in self.files:
            lower, upper = self._extents[root]
            place = Place.SPILL if root.home == Home.TEMPORARY else Place.FILE
            self.files[root] = self._add(place, root, root.size, self.starts[lower], self.starts[upper])
        return self.files[root].index

    def _step(self, block: Block, start: int, memory: Mapping[Storage, Buffer]) -> Step:
        if isinstance(block, Task):
            operands = [memory[self.roots[each]].index for each in block.reads + block.writes]
            return CallStep(block, [*operands, self._add(Place.ARENA, block, block.scratch, start, start + 1).index])
        starts = _starts(block.body, start)
        inside = {root: memory[root] for root in map(self.roots.__getitem__, block.reads + block.writes)}
        for root, (first, last) in tile_spans(block, self.roots).items():
            inside[root] = self._add(Place.ARENA, root, root.size, starts[first], starts[last + 1])
        streams: dict[Storage, StreamStep] = {}
        for stream in block.streams:
            root = self.roots[stream.tile]
            if root not in streams:
                inside[root] = self._add(Place.ARENA, root, aligned(root.size) * block.slots, start, starts[-1])
                streams[root] = StreamStep(
                    inside[root].index, stream.span_bytes, stream.whole.size // stream.span_bytes
                )
            end = self._file(stream.whole), self.timeline.panels.get(stream.whole, 0)
            if stream.loads:
                streams[root].source = end
            if stream.stores:
                streams[root].target = end
        body = [self._step(each, first, inside) for each, first in zip(block.body, starts, strict=False)]
        return LoopStep(block, list(streams.values()), body)

    def place(self, effort: int) -> int:
        """Packs the arena, and returns its size."""
        self.schedule.arena_bytes = _pack(self.schedule.at(Place.ARENA), self.timeline.disk.alignment, effort)
        return self.schedule.arena_bytes

    def _use_holes(self) -> None:
        """Lets each transfer begin or end further from its use, for as long as its bytes lie idle anyway."""
        stays, starts, clock = self.stays, np.array(self.starts), self.timeline.clock
        stored, loaded = stays.last_stores()[0], np.flatnonzero(stays.loaded)
        if not len(stored) + len(loaded):
            return
        # The stays are the first buffers of the arena.
        arena = self.schedule.at(Place.ARENA)
        rows = np.array([(x.lower, x.upper, x.offset, x.offset + aligned(x.size)) for x in arena], np.int64)
        reach = clock[-1] * LOOKAHEAD_SHARE

        taken = np.empty_like(stored)
        _native.next_tenants(rows, rows[stored], self.starts[-1], taken)
        free, end = starts.searchsorted(taken, "right") - 2, stays.end[stored]
        # Half of a hole is left for the load that may come next.
        wanted = np.minimum(clock.searchsorted(clock[stays.last[stored]] + reach), (end + free + 1) // 2)
        stays.end[stored] = np.maximum(end, np.minimum.reduce([free, stays.latest[stored], wanted]))
        rows[: len(self.homes), :2] = self._calls()

        taken, backwards = np.empty_like(loaded), np.column_stack([-rows[:, 1], -rows[:, 0], rows[:, 2:]])
        _native.next_tenants(backwards, backwards[loaded], 0, taken)
        wanted = clock.searchsorted(clock[stays.first[loaded]] - reach)
        sooner = np.maximum.reduce([starts.searchsorted(-taken), stays.earliest[loaded], wanted])
        stays.start[loaded] = np.minimum(stays.start[loaded], sooner)
        for buffer, calls in zip(self.homes, self._calls().tolist(), strict=True):
            buffer.lower, buffer.upper = calls

    def finish(self) -> Schedule:
        self._use_holes()
        moves, roots = self.stays.moves(), self.timeline.uses.roots
        starting: dict[tuple[int, bool], list[tuple[int, TransferStep]]] = defaultdict(list)
        for stay, root, start, due, writes in np.column_stack(
            [moves.stay, self.stays.root[moves.stay], moves.start, moves.due, moves.writes]
        ).tolist():
            memory, file = self.homes[stay].index, self._file(roots[root])
            starting[start, writes].append((due, TransferStep(memory, file) if writes else TransferStep(file, memory)))

        steps, due_at = self.schedule.steps, dict[int, int]()  # The last transfer that a position waits for.
        started, awaited = 0, -1
        opening, closing = {x.start: x for x in self.timeline.repeats}, {x.end for x in self.timeline.repeats}
        commit = next((position for position, block in enumerate(self.timeline.blocks) if replaced_by(block)), None)
        for position in range(len(self.work) + 1):
            # Stores go first, and those that are due are awaited, since a load may take over their bytes.
            for writes in (True, False):
                for due, transfer in sorted(starting.get((position, writes), ())):
                    steps.append(transfer)
                    due_at[due], started = started, started + 1
                if due_at.get(position, -1) > awaited:
                    awaited = due_at[position]
                    steps.append(WaitStep(awaited))
                if writes and position in closing:
                    steps = self.schedule.steps
                if writes and (repeat := opening.get(position)):
                    loop = Loop(repeat.units, repeat.piece, 1, [], [], (), (), (), (), frozenset(), 0)
                    self.schedule.steps.append(LoopStep(loop, [], steps := []))
            steps += [CommitStep()] * (position == commit) + self.work[position : position + 1]
        self.schedule.spill_bytes = _pack(self.schedule.at(Place.SPILL), _native.DISK_BLOCK_BYTES, 0)
        lower, upper, sizes = columns(self.schedule.at(Place.ARENA), self.timeline.disk.alignment)
        self.schedule.max_live_bytes = int(summed(lower, upper, sizes, self.starts[-1]).max())
        return self.schedule


def _starts(blocks: Sequence[Block], first: int) -> list[int]:
    counts = (1 if isinstance(block, Task) else sum(1 for _ in tasks_in([block])) for block in blocks)
    return list(accumulate(counts, initial=first))


def _pack(buffers: Sequence[Buffer], alignment: int, effort: int) -> int:
    packing = pack(*columns(buffers, alignment), effort=effort)
    for buffer, offset in zip(buffers, packing.offsets.tolist(), strict=True):
        buffer.offset = offset
    return packing.arena_bytes
