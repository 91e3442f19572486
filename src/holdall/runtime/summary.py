"""`Plan`: what a run will hold and do, known before it starts."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from holdall.compiler.compiler import Compiler, Sized
    from holdall.runtime.options import Budget


class PlannedBuffer(NamedTuple):
    """Bytes of the arena, in use during the kernel calls `[lower, upper)`. A loop's calls count once."""

    name: str
    lower: int
    upper: int
    size: int
    offset: int


class Source(NamedTuple):
    """What a plan was made from. It is enough to describe the plan in full, and to make others like it."""

    compiler: Compiler
    bindings: Mapping[str, int]
    budget: Budget
    sized: Sized


@dataclass(frozen=True)
class Plan:
    """The figures of one run or training step at one set of shapes. A notebook shows it as a page."""

    peak_bytes: int
    arena_bytes: int
    max_live_bytes: int
    plain_bytes: int
    weight_bytes: int
    shared_bytes: int
    spill_bytes: int
    flops: int
    recomputed_flops: int
    read_bytes: int
    written_bytes: int
    plan_seconds: float
    _list_buffers: Callable[[], list[PlannedBuffer]] = field(repr=False, compare=False)
    _source: Source = field(repr=False, compare=False)
    _largest_stage: Plan | None = field(default=None, repr=False, compare=False)  # Of a run in stages.

    @property
    def buffers(self) -> list[PlannedBuffer]:
        """The name, lifetime, size and offset of each buffer in the arena."""
        return self._list_buffers()

    def to_dict(self) -> dict[str, int | float]:
        """The figures, under the keys that `--json` gives them."""
        return {each.name: getattr(self, each.name) for each in fields(self) if each.repr}

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Writes one self-contained page that shows where the memory goes, and what other budgets would cost.

        It plans the work again at several budgets and batch sizes, which can take many seconds.
        """
        from holdall.report.page import save_page
        from holdall.report.plan import PlanReport

        save_page(path, PlanReport(self))

    def _repr_html_(self) -> str:
        from holdall.report.page import framed_page
        from holdall.report.plan import PlanReport

        return framed_page(PlanReport(self))
