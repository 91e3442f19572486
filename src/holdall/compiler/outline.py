"""What is remembered of a schedule, so that it can be described later. The schedule itself is too large to keep."""

from __future__ import annotations

from array import array
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from holdall.compiler.lowered import Lowered, Slot
from holdall.plan.problem import Storage
from holdall.plan.schedule import CallStep, LoopStep, Schedule, Step, TransferStep

SCRATCH = -1


class Write(NamedTuple):
    position: int
    slot: Slot


class Outline:
    """The calls of a schedule by position, which is a call's place in the plan with a loop's body counted once."""

    def __init__(self, schedule: Schedule, seconds: float) -> None:
        self.seconds = seconds  # By the planner's model of time, at the sizes that the schedule was made for.
        self.calls = array("i")  # These three have an entry for each position.
        self.iterations = array("q")
        self.recomputed = array("b")
        self.operands = array("i")  # The buffers of each position's reads and writes, end to end.
        self.loops: list[tuple[int, int, int]] = []  # First position, the one after the last, and iterations.
        self.slots = array("i", (x.owner.value if isinstance(x.owner, Storage) else SCRATCH for x in schedule.buffers))
        self.loaded = bytearray(len(schedule.buffers))
        self.stored = bytearray(len(schedule.buffers))
        self._add(schedule.steps, 1)

    def writes(self, lowered: Lowered) -> dict[int, list[Write]]:
        """The values that are written to each buffer, in order. There are several where calls work in place."""
        writes, buffers = defaultdict(list), iter(self.operands)
        for position, call in enumerate(map(lowered.calls.__getitem__, self.calls)):
            for index, (slot, buffer) in enumerate(zip(call.slots, buffers, strict=False)):
                if index >= lowered.signatures[call.signature].input_count:
                    writes[buffer].append(Write(position, slot))
        return writes

    def _add(self, steps: Sequence[Step], iterations: int) -> None:
        for step in steps:
            match step:
                case CallStep(task, buffers):
                    self.calls.append(task.call)
                    self.iterations.append(iterations)
                    self.recomputed.append(task.recomputed)
                    self.operands.extend(buffers[:-1])
                case LoopStep(loop, streams, body):
                    first = len(self.calls)
                    self._add(body, iterations * loop.iterations)
                    self.loops.append((first, len(self.calls), loop.iterations))
                    for stream in streams:
                        self.loaded[stream.tile] = stream.source[0] >= 0
                        self.stored[stream.tile] = stream.target[0] >= 0
                case TransferStep(source, target):
                    self.stored[source] = self.loaded[target] = True
