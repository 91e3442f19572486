"""What is remembered of a schedule, so that it can be described later. The schedule itself is too large to keep."""

from __future__ import annotations

from array import array
from collections.abc import Sequence

from holdall.plan.problem import Storage
from holdall.plan.schedule import CallStep, LoopStep, Schedule, Step, TransferStep

SCRATCH = -1


class Outline:
    """A position is a kernel call's place in the plan, where a loop's body counts once."""

    def __init__(self, schedule: Schedule, seconds: float) -> None:
        self.seconds = seconds  # By the planner's model of time, at the sizes that the schedule was made for.
        self.calls = array("i")  # These three have an entry for each position.
        self.turns = array("q")
        self.recomputed = array("b")
        self.operands = array("i")  # The buffers of each position's reads and writes, end to end.
        self.loops: list[tuple[int, int, int]] = []  # First position, the one after the last, and turns.
        self.slots = array("i", (x.owner.value if isinstance(x.owner, Storage) else SCRATCH for x in schedule.buffers))
        self.loaded = bytearray(len(schedule.buffers))
        self.stored = bytearray(len(schedule.buffers))
        self._add(schedule.steps, 1)

    def _add(self, steps: Sequence[Step], turns: int) -> None:
        for step in steps:
            match step:
                case CallStep(task, buffers):
                    self.calls.append(task.call)
                    self.turns.append(turns)
                    self.recomputed.append(task.recomputed)
                    self.operands.extend(buffers[:-1])
                case LoopStep(loop, streams, body):
                    first = len(self.calls)
                    self._add(body, turns * loop.turns)
                    self.loops.append((first, len(self.calls), loop.turns))
                    for stream in streams:
                        self.loaded[stream.tile] = stream.source[0] >= 0
                        self.stored[stream.tile] = stream.target[0] >= 0
                case TransferStep(source, target):
                    self.stored[source] = self.loaded[target] = True
