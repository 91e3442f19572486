"""A command's result as lines for people. It shows the same figures as the JSON."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from holdall.base.units import format_size
from holdall.report.terminal import counted, format_seconds

MOST_NAME_GROUPS = 24
LONGEST_BAR = 50
MOST_PROFILE_ROWS = 20


def _flops(count: int) -> str:
    power = min((len(str(count)) - 1) // 3, 5)
    return f"{count / 1000**power:.4g} {' kMGTP'[power].strip()}FLOP"


def _median_seconds(times: list[float]) -> str:
    return format_seconds(sorted(times)[(len(times) - 1) // 2])


_ROWS: tuple[tuple[str, str, Callable[[Any], str], str], ...] = (
    ("process_bytes", "predicted process", format_size, "peak resident size, Python included"),
    ("measured_process_bytes", "measured process", format_size, ""),
    ("peak_bytes", "peak", format_size, "the most that the run holds at once"),
    ("plain_bytes", "plain peak", format_size, "the same with a buffer for each value"),
    ("weight_bytes", "weights", format_size, "with any optimizer state, in memory or not"),
    ("shared_bytes", "shared", format_size, "the part of the peak that other processes can share"),
    ("arena_bytes", "arena", format_size, "the working memory that all values share"),
    ("max_live_bytes", "most live", format_size, "no arena can be smaller"),
    ("flops", "arithmetic", _flops, ""),
    ("recomputed_flops", "recomputed", _flops, ""),
    ("spill_bytes", "spill file", format_size, ""),
    ("read_bytes", "read from disk", format_size, "in each run or step"),
    ("written_bytes", "written to disk", format_size, "in each run or step"),
    ("plan_seconds", "planning", format_seconds, ""),
    ("step_seconds", "time", _median_seconds, "the median run or step"),
)


def figure_lines(figures: Mapping[str, Any]) -> list[str]:
    lines = [
        f"{label:<18}{show(figures[key]):>12}  {meaning}".rstrip()
        for key, label, show, meaning in _ROWS
        if key in figures
    ]
    return [*lines, *_profile_lines(figures["profile"])] if "profile" in figures else lines


def _profile_lines(profile: Mapping[str, Any]) -> Iterator[str]:
    kernels, waits = profile["kernel_seconds"], profile["disk_wait_seconds"]
    total = kernels + waits or 1.0
    for group in ("op", "shape", "layer", "phase"):
        rows = profile[f"{group}s"]
        if group == "phase" and len(rows) < 2:
            continue
        yield ""
        yield f"{'time':>10}{'share':>8}{'calls':>8}{'GFLOP/s':>9}{'GB/s':>8}  by {group}"
        shown, rest = rows[:MOST_PROFILE_ROWS], rows[MOST_PROFILE_ROWS:]
        if rest:
            sums = {key: sum(row[key] for row in rest) for key in ("seconds", "calls", "flops", "bytes")}
            shown.append({"name": f"{len(rest):,} more", **sums})
        yield from (_profile_line(row, total) for row in shown)
    yield ""
    yield (
        f"{format_seconds(kernels)} in kernels and {format_seconds(waits)} ({waits / total:.1%}) waiting for the disk, "
        f"as the mean of {counted(profile['runs'], 'run')}"
    )
    yield f"saved {profile['trace']}, a trace of the last for chrome://tracing or Perfetto"


def _profile_line(row: Mapping[str, Any], total_seconds: float) -> str:
    seconds = row["seconds"]
    flops, moved = (f"{row[key] / seconds / 1e9:.1f}" if row[key] and seconds else "" for key in ("flops", "bytes"))
    time = f"{format_seconds(seconds):>10}{seconds / total_seconds:>8.1%}"
    return f"{time}{row['calls']:>8,}{flops:>9}{moved:>8}  {row['name']}"


def bar_lines(amounts: Mapping[str, Any], show: Callable[[Any], str]) -> list[str]:
    most = max(amounts.values())
    return [
        f"  {label:<11}{show(each):>10}  {'#' * round(LONGEST_BAR * each / most)}" for label, each in amounts.items()
    ]


def grouped_names(names: Iterable[str]) -> list[str]:
    """Lists names so that those which differ only in their numbers share an entry, such as `layer.*.bias (6)`."""
    groups = defaultdict(list)
    for name in names:
        groups[re.sub(r"(?<![^\W_])\d+(?![^\W_])", "*", name)].append(name)
    entries = [f"{pattern} ({len(same)})" if len(same) > 1 else same[0] for pattern, same in groups.items()]
    if hidden := sum(map(len, list(groups.values())[MOST_NAME_GROUPS:])):
        return [*entries[:MOST_NAME_GROUPS], f"and {hidden} more"]
    return entries
