"""Turns a plan that copies weights from their files into one whose calls map them, each for as long as it runs.

That suits a run which does little arithmetic for each byte, as a token of a language model does: copying would take
longer than the run. A call also touches only the pages that it needs, such as the used part of a key-value cache.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from holdall.ir.types import Array
from holdall.plan.pack import pack
from holdall.plan.problem import Home, Storage
from holdall.plan.residency import pinned_bytes
from holdall.plan.schedule import Buffer, CallStep, LoopStep, Place, Schedule, Step, TransferStep, WaitStep, columns
from holdall.plan.scheduler import Solution


def mapping(solution: Solution, capacity: int, movable: Sequence[Home], alignment: int) -> Solution:
    """The same calls, with as many of the `movable` weights kept in memory as `capacity` allows, and the rest mapped.

    The result may need more than `capacity`. The solution's schedule is used up.
    """
    schedule, residency = solution
    homes = _homes(schedule, movable)
    weights = [buffer for buffer in schedule.buffers if homes.get(buffer.index) is buffer]
    windows = _windows(schedule, homes, weights)
    schedule.steps = _Redirection(homes).steps(schedule.steps, ())
    arena = schedule.at(Place.ARENA)
    for buffer in arena:
        buffer.size *= buffer.index not in homes
    if (packing := pack(*columns(arena, alignment), effort=0)).arena_bytes < schedule.arena_bytes:
        for buffer, offset in zip(arena, packing.offsets.tolist(), strict=True):
            buffer.offset = offset
        schedule.arena_bytes = packing.arena_bytes
    schedule.max_live_bytes = packing.max_live_bytes

    other_bytes = residency.fixed_bytes - sum(_held_bytes(x, x.size) for x in weights if x.place == Place.MEMORY)
    held_bytes = _pin(weights, windows, _too_large(weights, capacity), capacity - other_bytes - schedule.arena_bytes)
    read_bytes, written_bytes = (sum(_moved(schedule, schedule.steps, writes)) for writes in (False, True))
    read_bytes += sum(each.size for each in weights if each.place == Place.FILE)
    fixed_bytes = other_bytes + held_bytes
    return Solution(
        schedule, replace(residency, fixed_bytes=fixed_bytes, read_bytes=read_bytes, written_bytes=written_bytes)
    )


def _storage(buffer: Buffer) -> Storage:
    assert isinstance(buffer.owner, Storage)
    return buffer.owner


def _held_bytes(weight: Buffer, size: int) -> int:
    return pinned_bytes(replace(_storage(weight), size=size))


def _all(steps: Sequence[Step]) -> Iterator[Step]:
    for step in steps:
        yield step
        yield from _all(step.body) if isinstance(step, LoopStep) else ()


def _homes(schedule: Schedule, movable: Sequence[Home]) -> dict[int, Buffer]:
    """For each buffer that holds a weight or a tile of one, the weight's own buffer.

    A weight is left as it is if a tile of it is no single stretch of its file, or is written to.
    """
    held = [x for x in schedule.buffers if isinstance(x.owner, Storage) and x.owner.home in movable]
    own = {each.owner: each for each in held if each.place != Place.ARENA}
    homes = {each.index: own[each.owner] for each in held if each.owner in own}
    steps, copied = list(_all(schedule.steps)), set[int]()
    written = {x for step in steps if isinstance(step, CallStep) for x in step.buffers[len(step.task.reads) :]}
    for stream in (x for step in steps if isinstance(step, LoopStep) for x in step.streams):
        if stream.source[0] in homes and stream.rows == 1 and stream.tile not in written:
            homes[stream.tile] = homes[stream.source[0]]
        else:
            copied.update(end for end, _ in (stream.source, stream.target))
    return {index: home for index, home in homes.items() if home.index not in copied}


def _windows(schedule: Schedule, homes: Mapping[int, Buffer], weights: Sequence[Buffer]) -> Array:
    """For each weight and each call, the most that the call would map of it."""
    calls = [step for step in _all(schedule.steps) if isinstance(step, CallStep) and homes.keys() & step.buffers]
    rows, windows = {x: row for row, x in enumerate(weights)}, np.zeros((len(weights), len(calls)), np.int64)
    for column, step in enumerate(calls):
        for index in homes.keys() & step.buffers:
            windows[rows[homes[index]], column] += _held_bytes(homes[index], _storage(schedule.buffers[index]).size)
    return windows


def _too_large(weights: Sequence[Buffer], capacity: int) -> set[Buffer]:
    """The changing weights that are never kept. Those of one size go together, and the smallest are counted first.

    Such a cache is mostly unused, while every run reads all the other weights. And if a part of it stayed, plans with
    arenas of different sizes would each keep another part, and copy the difference whenever they took turns.
    """
    changing = [each for each in weights if _storage(each).home == Home.STATE]
    totals = {size: sum(x.size for x in changing if x.size <= size) for size in {each.size for each in changing}}
    return {each for each in changing if totals[each.size] > capacity}


def _pin(weights: Sequence[Buffer], windows: Array, left_out: set[Buffer], room: int) -> int:
    """Gives each weight its place, and returns the most that they hold at once.

    What changes is kept first, to spare the disk. Next comes a weight so large that its window would take most of
    its room anyway, and then the smallest, since each mapping has a fixed cost.
    """
    mapped, kept_bytes = windows.sum(0), 0

    def rank(row: int) -> tuple[bool, bool, int]:
        saving = mapped.max(initial=0) - (mapped - windows[row]).max(initial=0)
        return _storage(weights[row]).home != Home.STATE, 2 * saving < weights[row].size, weights[row].size

    for row in sorted(range(len(weights)), key=rank):
        weight, rest = weights[row], mapped - windows[row]
        with_it = kept_bytes + _held_bytes(weight, weight.size)
        weight.place = Place.FILE
        if weight not in left_out and with_it + rest.max(initial=0) <= room:
            weight.place, kept_bytes, mapped = Place.MEMORY, with_it, rest
    return kept_bytes + int(mapped.max(initial=0))


def _moved(schedule: Schedule, steps: Sequence[Step], writes: bool) -> Iterator[int]:
    """The bytes that are still copied to the disk, or from it."""
    for step in steps:
        if isinstance(step, TransferStep) and (schedule.buffers[step.source].place == Place.ARENA) == writes:
            yield schedule.buffers[step.source].size
        elif isinstance(step, LoopStep):
            yield from (x.span_bytes * x.rows for x in step.streams if (x.target if writes else x.source)[0] >= 0)
            yield step.loop.iterations * sum(_moved(schedule, step.body, writes))


class _Redirection:
    """Points the calls at the weights' own buffers, and drops the transfers that served them."""

    def __init__(self, homes: Mapping[int, Buffer]) -> None:
        self._homes, self._count = homes, 0
        self._kept: list[int] = []  # The old numbers of the transfers that are left.

    def steps(self, steps: Sequence[Step], tiles: tuple[set[int], ...]) -> list[Step]:
        """`tiles` has, for each loop around the steps, the tiles that it no longer fills."""
        return [new for step in steps if (new := self._step(step, tiles)) is not None]

    def _step(self, step: Step, tiles: tuple[set[int], ...]) -> Step | None:
        homes = self._homes
        match step:
            case CallStep(task, buffers):
                cuts = tuple(
                    tuple(cut._replace(span=0) if x in gone else cut for cut, x in zip(own, buffers, strict=False))
                    for own, gone in zip(task.cuts, tiles, strict=True)
                )
                return CallStep(replace(task, cuts=cuts), [homes[x].index if x in homes else x for x in buffers])
            case LoopStep(loop, streams, body):
                gone = {each.tile for each in streams if each.tile in homes}
                return LoopStep(loop, [x for x in streams if x.tile not in gone], self.steps(body, (*tiles, gone)))
            case TransferStep(source, _):
                self._kept += [self._count] * (source not in homes)
                self._count += 1
                return None if source in homes else step
            case WaitStep(transfer):
                return WaitStep(earlier - 1) if (earlier := bisect_right(self._kept, transfer)) else None
        return step
