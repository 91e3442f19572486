"""Where a run's time went: as figures, and as a trace for Chrome and Perfetto."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from holdall.io.atomic import atomic_write
from holdall.report.steps import PlannedCall, PlanSteps
from holdall.runtime.profiler import Profiler

EVENTS_IN_A_WRITE = 256
_GROUPS: dict[str, Callable[[PlannedCall], str]] = {
    "ops": lambda call: call.op,
    "shapes": lambda call: f"{call.op} {call.shapes}",
    "layers": lambda call: call.layer,
    "phases": lambda call: call.phase,
}


def profile_figures(profiler: Profiler, steps: PlanSteps) -> dict[str, Any]:
    """The time of a mean run, by op, shape, layer and phase. Each group's rows start with the costliest."""
    seconds, waits = (profiler.totals / (1e9 * profiler.runs)).T.tolist()
    figures = {"runs": profiler.runs, "kernel_seconds": sum(seconds), "disk_wait_seconds": sum(waits)}
    for group, key in _GROUPS.items():
        sums: dict[str, dict[str, Any]] = defaultdict(lambda: {"seconds": 0.0, "calls": 0, "flops": 0, "bytes": 0})
        for call, taken in zip(steps.calls, seconds, strict=False):
            row = sums[key(call)]
            for column, amount in zip(row, (taken, call.iterations, call.flops, call.touched_bytes), strict=True):
                row[column] += amount
        figures[group] = sorted(({"name": name, **row} for name, row in sums.items()), key=lambda row: -row["seconds"])
    return figures


def save_trace(path: str, profiler: Profiler, steps: PlanSteps) -> None:
    """Writes the last run as a trace, a few events at a time, since the budget still holds."""
    events, opening = _trace_events(profiler, steps), '{"displayTimeUnit": "ms", "traceEvents": [\n'
    with atomic_write(path) as file:
        while some := list(islice(events, EVENTS_IN_A_WRITE)):
            file.write((opening + ",\n".join(map(json.dumps, some))).encode())
            opening = ",\n"
        file.write(b"\n]}\n")


def _trace_events(profiler: Profiler, steps: PlanSteps) -> Iterator[dict[str, Any]]:
    yield {"ph": "M", "pid": 1, "name": "process_name", "args": {"name": "holdall"}}
    held, shown = steps.held_bytes().tolist(), None
    for event in profiler.events:
        position, is_wait, start, end = event.tolist()
        moment = {"pid": 1, "tid": 1, "ts": start / 1000}
        span = {"ph": "X", **moment, "dur": (end - start) / 1000}
        if is_wait:
            yield {**span, "name": "waiting for the disk", "cat": "disk"}
            continue
        call = steps.calls[position]
        details = {"node": call.name, "layer": call.layer, "shapes": call.shapes, "pieces": call.iterations}
        yield {**span, "name": call.op, "cat": call.phase, "args": details}
        if held[position] != shown:
            shown = held[position]
            yield {"ph": "C", **moment, "name": "memory", "args": {"bytes": shown}}
