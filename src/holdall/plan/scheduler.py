"""From a residency to a schedule: a buffer for each stay, offsets for the buffers, and the steps in their order."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from holdall import _native
from holdall.plan.pack import pack
from holdall.plan.problem import Block, Home, Storage, Task, aligned, live_bytes, replaced_by, tasks_in
from holdall.plan.residency import Residency, Stay, Timeline, tile_spans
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
        self.homes = [self._add(Place.ARENA, stay.root, stay.root.size, *self._calls(stay)) for stay in self.stays]
        arriving: dict[int, list[Buffer]] = defaultdict(list)
        for stay, buffer in zip(self.stays, self.homes, strict=True):
            arriving[stay.first].append(buffer)
        self.work: list[Step] = []
        for position, block in enumerate(timeline.blocks):
            self.memory.update((each.owner, each) for each in arriving[position] if isinstance(each.owner, Storage))
            self.work.append(self._step(block, self.starts[position], self.memory))

    def _add(self, place: Place, owner: Storage | Task, size: int, lower: int, upper: int) -> Buffer:
        self.schedule.buffers.append(Buffer(len(self.schedule.buffers), place, owner, size, lower, upper))
        return self.schedule.buffers[-1]

    def _calls(self, stay: Stay) -> tuple[int, int]:
        return self.starts[stay.start], self.starts[stay.end + 1]

    def _file(self, storage: Storage) -> int:
        root = self.roots[storage]
        if root not in self.files:
            usage = self.timeline.usages[root]
            lower, upper = min(usage.uses + usage.streamed), max(usage.uses + usage.streamed) + 1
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
        arena = self.schedule.at(Place.ARENA)
        lower, upper, sizes = columns(arena)
        offsets = np.array([buffer.offset for buffer in arena], np.int64)
        ends, row = offsets + sizes, {buffer: index for index, buffer in enumerate(arena)}
        starts, clock = np.array(self.starts), self.timeline.clock
        reach = clock[-1] * LOOKAHEAD_SHARE
        for writes in (True, False):
            for stay, buffer in zip(self.stays, self.homes, strict=True):
                if not (stay.stores if writes else stay.loaded):
                    continue
                sharing = (offsets < buffer.offset + buffer.size) & (ends > buffer.offset)
                if writes:
                    taken = lower[sharing & (lower >= buffer.upper)].min(initial=starts[-1])
                    free = int(starts.searchsorted(taken, "right")) - 2
                    # Half of a hole is left for the load that may come next.
                    wanted = min(int(clock.searchsorted(clock[stay.last] + reach)), (stay.end + free + 1) // 2)
                    stay.end = max(stay.end, min(free, stay.latest, wanted))
                else:
                    free = int(starts.searchsorted(upper[sharing & (upper <= buffer.lower)].max(initial=0)))
                    wanted = int(clock.searchsorted(clock[stay.first] - reach))
                    stay.start = min(stay.start, max(free, stay.earliest, wanted))
                buffer.lower, buffer.upper = lower[row[buffer]], upper[row[buffer]] = self._calls(stay)

    def finish(self) -> Schedule:
        self._use_holes()
        starting: dict[int, list[tuple[bool, int, TransferStep]]] = defaultdict(list)
        for stay, buffer in zip(self.stays, self.homes, strict=True):
            for move in stay.moves():
                ends = (buffer.index, self._file(stay.root))
                starting[move.start].append(
                    (not move.writes, move.due, TransferStep(*ends[:: 1 if move.writes else -1]))
                )

        steps, due_at = self.schedule.steps, dict[int, int]()  # The last transfer that a position waits for.
        started, awaited = 0, -1
        commit = next((position for position, block in enumerate(self.timeline.blocks) if replaced_by(block)), None)
        for position in range(len(self.work) + 1):
            # Stores go first, and those that are due are awaited, since a load may take over their bytes.
            for loading in (False, True):
                for _, due, transfer in sorted(each for each in starting[position] if each[0] == loading):
                    steps.append(transfer)
                    due_at[due], started = started, started + 1
                if due_at.get(position, -1) > awaited:
                    awaited = due_at[position]
                    steps.append(WaitStep(awaited))
            steps += [CommitStep()] * (position == commit) + self.work[position : position + 1]
        self.schedule.spill_bytes = _pack(self.schedule.at(Place.SPILL), _native.DISK_BLOCK_BYTES, 0)
        spans = columns(self.schedule.at(Place.ARENA), self.timeline.disk.alignment).T.tolist()
        self.schedule.max_live_bytes = int(live_bytes(spans, self.starts[-1]).max())
        return self.schedule


def _starts(blocks: Sequence[Block], first: int) -> list[int]:
    counts = (1 if isinstance(block, Task) else sum(1 for _ in tasks_in([block])) for block in blocks)
    return list(accumulate(counts, initial=first))


def _pack(buffers: Sequence[Buffer], alignment: int, effort: int) -> int:
    packing = pack(*columns(buffers, alignment), effort=effort)
    for buffer, offset in zip(buffers, packing.offsets.tolist(), strict=True):
        buffer.offset = offset
    return packing.arena_bytes
