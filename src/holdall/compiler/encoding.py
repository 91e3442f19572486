"""A schedule as the words that native/runtime/program.cpp reads."""

from __future__ import annotations

from array import array
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from holdall import _native
from holdall.compiler.binding import Bound
from holdall.compiler.lowered import Lowered, Slot
from holdall.ir.types import Array
from holdall.plan.problem import Home, Storage
from holdall.plan.schedule import CallStep, LoopStep, Place, Schedule, Step, TransferStep, WaitStep

CALL, LOOP, TRANSFER, WAIT, COMMIT = range(5)
ARENA, SPILL = 0, 1  # The first two spaces. Each of the others is one slot's own array or place in a file.


class External(NamedTuple):
    slot: Slot
    in_file: bool


class Words(NamedTuple):
    """The arguments of a native program."""

    calls: Array
    plan: Array
    buffers: Array
    spaces: Array
    workers: int


class Encoded:
    """The words of a schedule that no size changes. `rows` has each buffer's space, offset and size."""

    def __init__(self, schedule: Schedule, lowered: Lowered) -> None:
        self.externals: list[External] = []
        new_values = {slot.replaces: slot for slot in lowered.slots if slot.replaces}
        rows, before, after = array("q"), [], []
        for buffer in schedule.buffers:
            space = {Place.ARENA: ARENA, Place.SPILL: SPILL}.get(buffer.place)
            if space is None:
                assert isinstance(buffer.owner, Storage)
                space, slot = 2 + len(self.externals), lowered.slots[buffer.owner.value]
                self.externals.append(External(slot, buffer.place == Place.FILE or slot.is_on_demand))
                if slot.home != Home.OUTPUT:
                    before += [buffer.index, slot.index]
                if slot.home in (Home.OUTPUT, Home.STATE):
                    after += [buffer.index, new_values.get(slot, slot).index]
            rows.extend((space, buffer.offset, buffer.size))
        results = len(lowered.outputs) + len({*new_values, *(x for x, _ in self.externals if x.home == Home.STATE)})
        if len(after) != 2 * results:
            raise _native.PlanBug(f"the plan places {len(after) // 2} of {results} results")
        self.rows = np.array(rows, np.int64).reshape(-1, 3)
        words = array("q", [len(before) // 2, *before, len(after) // 2, *after])
        words.extend(step_words(schedule.steps))
        self._plan = np.array(words, np.int64)
        flags = [
            (in_file, slot.home in (Home.OUTPUT, Home.STATE), slot.home == Home.STATE)
            for slot, in_file in self.externals
        ]
        self._flags = np.array([(False, True, False), (True, True, False), *flags], np.int64)
        self._slots = np.array([external.slot.index for external in self.externals], np.int64)

    def words(self, bound: Bound, rows: Array, arena_bytes: int, spill_bytes: int) -> Words:
        sizes = np.concatenate([[arena_bytes, spill_bytes], bound.sizes[self._slots]])
        return Words(bound.calls, self._plan, rows, np.column_stack([sizes, self._flags]), bound.workers)


def step_words(steps: Sequence[Step]) -> Iterator[int]:
    yield len(steps)
    for step in steps:
        match step:
            case CallStep(task, buffers):
                yield from (CALL, task.call, len(buffers) - 1, *buffers)
                yield from (word for cuts in task.cuts for cut in cuts for word in cut)
            case LoopStep(loop, streams, body):
                yield from (LOOP, loop.units, loop.piece, len(streams))
                for each in streams:
                    yield from (each.tile, loop.slots, each.span_bytes, each.rows, *each.source, *each.target)
                yield from step_words(body)
            case TransferStep(source, target):
                yield from (TRANSFER, source, target)
            case WaitStep(transfer):
                yield from (WAIT, transfer)
            case _:
                yield COMMIT
