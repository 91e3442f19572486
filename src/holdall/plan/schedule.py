"""The plan as plain data: buffers with offsets, and a tree of steps that use them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple, TypeAlias

import numpy as np

from holdall import _native
from holdall.ir.types import Array
from holdall.plan.problem import Loop, Storage, Task, aligned


class Place(Enum):
    ARENA = "arena"
    SPILL = "spill"
    MEMORY = "memory"  # The storage's own array.
    FILE = "file"  # A weight's own place on disk.


@dataclass(eq=False, slots=True)
class Buffer:
    """Bytes in use during the calls `[lower, upper)`, counted through loop bodies. A task owns its scratch."""

    index: int
    place: Place
    owner: Storage | Task
    size: int
    lower: int
    upper: int
    offset: int = 0


class CallStep(NamedTuple):
    task: Task
    buffers: list[int]  # The operands, then the scratch.


@dataclass(eq=False, slots=True)
class StreamStep:
    tile: int
    span_bytes: int
    rows: int
    source: tuple[int, int] = (-1, 0)  # A buffer, and the width of its panels.
    target: tuple[int, int] = (-1, 0)


class LoopStep(NamedTuple):
    loop: Loop
    streams: list[StreamStep]
    body: list[Step]


class TransferStep(NamedTuple):
    source: int
    target: int


class WaitStep(NamedTuple):
    """Waits for the transfer of this number, and so for all before it."""

    transfer: int


class CommitStep(NamedTuple):
    """The step from which weights change, so that the run must finish."""


Step: TypeAlias = CallStep | LoopStep | TransferStep | WaitStep | CommitStep


@dataclass(eq=False, slots=True)
class Schedule:
    buffers: list[Buffer] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    arena_bytes: int = 0
    max_live_bytes: int = 0
    spill_bytes: int = 0

    def at(self, place: Place) -> list[Buffer]:
        return [buffer for buffer in self.buffers if buffer.place == place]


def columns(buffers: Sequence[Buffer], alignment: int = _native.ALIGNMENT) -> Array:
    """Rows of lower, upper and aligned size."""
    rows = [(buffer.lower, buffer.upper, aligned(buffer.size, alignment)) for buffer in buffers]
    return np.array(rows, np.int64).reshape(-1, 3).T.copy()
