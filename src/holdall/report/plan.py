"""A plan's answers to "why does this need so much, and what would less cost?", for the terminal and the page."""

from __future__ import annotations

import textwrap
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

from holdall.base.units import format_size
from holdall.compiler.summary import PlanSummary
from holdall.report.attribution import Phase
from holdall.report.contents import Contents, Kind
from holdall.report.steps import PlanSteps
from holdall.report.sweep import Allowance, Batches, Point, Sweep
from holdall.report.terminal import counted, format_seconds

TEXT_COLUMNS = 100
BAR_CELLS = 48
LISTED_LAYERS = 5
OVERHEAD, GAPS = "Python and data", "gaps"


class PlanReport:
    """Explains a plan. Each part is worked out once, when asked for; `points` and `batches` take searches."""

    def __init__(self, plan: PlanSummary, allowance: Allowance | None = None) -> None:
        plan = plan.largest_stage or plan
        self.plan, self.allowance = plan, allowance or Allowance.of(plan)
        self.steps = PlanSteps(plan.origin)
        self.contents = Contents(self.steps)
        self._sweep = Sweep(plan, self.allowance)

    @cached_property
    def points(self) -> list[Point]:
        return self._sweep.points()

    @cached_property
    def batches(self) -> Batches | None:
        return self._sweep.batches()

    @cached_property
    def peaks(self) -> dict[str, dict[str, int]]:
        """What fills the peak of the plain plan, of the plan with no budget, and of this one."""
        free = self._sweep.unbudgeted
        unbudgeted = Contents(PlanSteps(self.plan.origin._replace(sized=free)))
        return {
            "plain": self._parts(self.contents.plain_by_kind(), self.plan.plain_bytes),
            "unbudgeted": self._parts(unbudgeted.peak_by_kind(), free.peak_bytes),
            "current": self._parts(self.contents.peak_by_kind(), self.plan.peak_bytes),
        }

    def _parts(self, sizes: Counter[Kind], peak_bytes: int) -> dict[str, int]:
        kinds = {kind.value: sizes[kind] for kind in Kind}
        return {OVERHEAD: self.allowance.overhead_bytes, **kinds, GAPS: peak_bytes - sizes.total()}

    @property
    def unit(self) -> str:
        return "step" if any(call.phase == Phase.UPDATE for call in self.steps.calls) else "run"

    def cause(self) -> str:
        """A sentence on what takes the memory when nothing holds it back."""
        parts = self.peaks["unbudgeted"]
        total, (first, second) = sum(parts.values()), sorted(Kind, key=lambda kind: -parts[kind])[:2]
        named = [first] + [second] * (parts[second] > parts[first] / 4)
        largest = " and ".join(f"{format_size(parts[kind])} is {kind}" for kind in named)
        return f"With no budget a {self.unit} takes {format_size(total)}, of which {largest}."

    def levers(self) -> str:
        """A sentence on what this plan does to need less."""
        plan, done = self.plan, []
        if tiled := sum(call.iterations > 1 for call in self.steps.calls):
            done.append(f"cuts {tiled:,} of its {counted(len(self.steps.calls), 'kernel call')} into pieces")
        if plan.recomputed_flops:
            done.append(
                f"recomputes {_share(plan.recomputed_flops, plan.flops - plan.recomputed_flops)} of its arithmetic"
            )
        if plan.read_bytes:
            done.append(f"reads {format_size(plan.read_bytes)} from disk")
        if plan.written_bytes:
            done.append(f"writes {format_size(plan.written_bytes)} to disk")
        if not done:
            return "This plan runs at full speed: nothing is cut into pieces, recomputed or moved to disk."
        listed = " and ".join(filter(None, [", ".join(done[:-1]), done[-1]]))
        return f"To need less, each {self.unit} {listed}."

    def batch_limits(self) -> str | None:
        if self.batches is None:
            return None
        budget_bytes, largest, fast, tried = self.batches
        budget = format_size(budget_bytes)
        if fast == tried:
            return f"A batch of {tried:,}, the largest tried, fits in {budget} at full speed."
        speed = f"at full speed the largest is {fast:,}" if fast else "no batch does at full speed"
        if largest == tried:
            return f"A batch of {tried:,}, the largest tried, still fits in {budget}; {speed}."
        return f"The largest batch that fits in {budget} is {largest:,}; {speed}."

    def summary_lines(self) -> Iterator[str]:
        if not self.steps.calls:
            return
        yield from (*textwrap.wrap(f"{self.cause()} {self.levers()}", TEXT_COLUMNS), "")
        yield from _table({"this plan": self.peaks["current"], "no budget": self.peaks["unbudgeted"]})
        layers = Counter[str]()
        for each in self.contents.at_peak():
            layers[each.layer] += each.size
        call = self.steps.calls[self.contents.peak_position]
        yield from ("", f"by layer, during the {call.phase} {call.op} of {call.layer}")
        listed = [each for each in layers.most_common(LISTED_LAYERS) if each[1] * 100 >= layers.total()]
        if others := len(layers) - len(listed):
            listed.append((counted(others, "other"), layers.total() - sum(size for _, size in listed)))
        yield from (*(f"{format_size(size):>12}  {layer}" for layer, size in listed), "")

    def sweep_figures(self) -> dict[str, Any]:
        batches = self.batches
        return {
            "sweep": [point._asdict() for point in self.points],
            "largest_batch": batches and batches.largest,
            "largest_batch_at_full_speed": batches and batches.largest_at_full_speed,
        }

    def sweep_lines(self) -> Iterator[str]:
        original_flops, fastest = self.plan.flops - self.plan.recomputed_flops, self.points[-1].estimated_seconds
        row = "{:>10}{:>11}{:>10}{:>12}{:>12}{:>12}  {}".format
        yield row("budget", "estimate", "relative", "recomputed", "read", "written", "").rstrip()
        for point in self.points:
            time = (
                format_seconds(point.estimated_seconds),
                f"{point.estimated_seconds / fastest if fastest else 1:.2f}x",
            )
            recomputed = _share(point.recomputed_flops, original_flops) if point.recomputed_flops else "-"
            traffic = (format_size(size) if size else "-" for size in (point.read_bytes, point.written_bytes))
            note = "this plan" if point.is_current else ""
            yield row(format_size(point.budget_bytes), *time, recomputed, *traffic, note).rstrip()
        yield f"Estimates are for one {self.unit} on a nominal machine, so trust their ratios more than their seconds."
        yield from filter(None, [self.batch_limits()])


def _share(part: int, whole: int) -> str:
    return f"{part / whole:.1%}" if 1000 * part >= whole > 0 else "<0.1%"


def _table(columns: Mapping[str, Mapping[str, int]]) -> Iterator[str]:
    """Sizes side by side, with bars on one scale. A column that repeats the first is left out."""
    first = next(iter(columns.values()))
    shown = {title: parts for title, parts in columns.items() if parts is first or parts != first}
    most = max(max(parts.values()) for parts in shown.values()) or 1
    cells = BAR_CELLS // len(shown)
    yield f"{'at the peak':<18}" + "".join(f"{title:>12}  {'':{cells}}" for title in shown).rstrip()
    for part in first:
        sizes = [parts[part] for parts in shown.values()]
        if max(sizes) * 1000 > most or (part in tuple(Kind) and any(sizes)):
            bars = (f"{format_size(size):>12}  {'#' * round(cells * size / most):{cells}}" for size in sizes)
            yield f"  {part:<16}{''.join(bars)}".rstrip()
    totals = (f"{format_size(sum(parts.values())):>12}  {'':{cells}}" for parts in shown.values())
    yield f"  {'in all':<16}{''.join(totals)}".rstrip()
