"""What a run will hold and do, known before it starts."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, NamedTuple

from holdall.base.units import Budget
from holdall.compiler.sized import SizedSchedule

if TYPE_CHECKING:
    from holdall.compiler.compiler import Compiler


class Origin(NamedTuple):
    """What a plan was made from. It is enough to describe the plan in full, and to make others like it."""

    compiler: Compiler
    bindings: Mapping[str, int]
    budget: Budget
    sized: SizedSchedule


@dataclass(frozen=True)
class PlanFigures:
    """The figures of one run at one set of shapes. The public `Plan` says what each means."""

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

    def to_dict(self) -> dict[str, int | float]:
        """The figures, under the keys that `--json` gives them."""
        return {each.name: getattr(self, each.name) for each in fields(PlanFigures)}


@dataclass(frozen=True)
class PlanSummary(PlanFigures):
    """A plan's figures, with what a report needs to explain them. A run in stages is explained by its largest."""

    origin: Origin = field(repr=False, compare=False)
    largest_stage: PlanSummary | None = field(default=None, repr=False, compare=False)
