"""A schedule at given sizes, in the compact form that a cache of plans can afford to keep."""

from __future__ import annotations

from itertools import compress
from typing import NamedTuple

import numpy as np

from holdall.compiler.binding import Bound
from holdall.compiler.encoding import Encoded, Words
from holdall.compiler.lowered import Lowered
from holdall.compiler.outline import Outline
from holdall.ir.types import Array
from holdall.plan.problem import Storage
from holdall.plan.schedule import Place, columns
from holdall.plan.scheduler import Solution


class PlannedBuffer(NamedTuple):
    """Bytes of the arena, in use during the kernel calls `[lower, upper)`. A loop's calls count once."""

    name: str
    lower: int
    upper: int
    size: int
    offset: int


class SizedSchedule(NamedTuple):
    """An encoded schedule with the size and offset of each buffer."""

    encoded: Encoded
    rows: Array  # Each buffer's space, offset and size.
    arena_rows: Array  # Which of those are in the arena. `names` and `lifetimes` have an entry for each.
    names: list[str]
    lifetimes: Array
    arena_bytes: int
    max_live_bytes: int
    fixed_bytes: int  # Held outside the arena.
    spill_bytes: int
    read_bytes: int
    written_bytes: int
    outline: Outline
    on_demand_bytes: int = 0  # The part of `fixed_bytes` that is for the experts which runs have lately chosen.

    @property
    def peak_bytes(self) -> int:
        return self.fixed_bytes + self.arena_bytes

    def words(self, bound: Bound) -> Words:
        return self.encoded.words(bound, self.rows, self.arena_bytes, self.spill_bytes)

    def recomputed_flops(self, bound: Bound) -> int:
        return int(bound.flops[[*compress(self.outline.calls, self.outline.recomputed)]].sum())

    def buffers(self) -> list[PlannedBuffer]:
        """The arena's buffers that are not empty."""
        numbers = np.column_stack([self.lifetimes.T, self.rows[self.arena_rows][:, [2, 1]]]).tolist()
        return [PlannedBuffer(name, *row) for name, row in zip(self.names, numbers, strict=True) if row[2]]


def sized_schedule(solution: Solution, lowered: Lowered, extra_bytes: int = 0) -> SizedSchedule:
    """Encodes what the planner found. `extra_bytes` are held beside it."""
    schedule, residency = solution
    arena, encoded = schedule.at(Place.ARENA), Encoded(schedule, lowered)
    return SizedSchedule(
        encoded,
        encoded.rows,
        np.array([buffer.index for buffer in arena], np.int64),
        [buffer.owner.name if isinstance(buffer.owner, Storage) else "scratch" for buffer in arena],
        columns(arena)[:2],
        schedule.arena_bytes,
        schedule.max_live_bytes,
        residency.fixed_bytes + extra_bytes,
        schedule.spill_bytes,
        residency.read_bytes,
        residency.written_bytes,
        Outline(schedule, residency.seconds),
    )
