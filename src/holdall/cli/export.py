"""`holdall export`: a model as a folder that runs from C or C++."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Sequence

from holdall.base.errors import InputError
from holdall.base.units import format_size
from holdall.cli.arguments import keywords
from holdall.cli.result import Result
from holdall.ir.types import show_shapes
from holdall.jobs.export import export
from holdall.report.terminal import counted
from holdall.runtime.feeds import Shapes

_SIZES = {"peak_bytes": "peak", "arena_bytes": "arena", "read_bytes": "reads", "written_bytes": "writes"}


def main(arguments: Namespace) -> Result:
    settings = keywords(arguments)
    settings["shape"] = _sets_of(arguments.shape or ())
    figures = export(**settings)
    lines = [f"saved {arguments.output} ({format_size(figures['folder_bytes'])})"]
    for number, plan in enumerate(figures["plans"]):
        sizes = ", ".join(f"{label} {format_size(plan[key])}" for key, label in _SIZES.items() if plan[key])
        lines.append(f"plan {number}, for {show_shapes(plan['shapes']) or 'no inputs'}: {sizes}")
    threads = counted(figures["threads"], "thread")
    lines.append(f"a small program with one network takes up to {format_size(figures['process_bytes'])} and {threads}")
    return Result(figures, lines, is_summary=True)


def _sets_of(given: Sequence[tuple[str, tuple[int, ...]]]) -> list[Shapes]:
    """The first shape of each name makes the first set, and so on. A name that has one shape has it in all."""
    shapes = {name: [shape for other, shape in given if other == name] for name, _ in given}
    count = max(map(len, shapes.values()), default=0)
    if odd := [name for name, each in shapes.items() if len(each) not in (1, count)]:
        raise InputError(
            f"--shape gives {odd[0]!r} {len(shapes[odd[0]])} shapes, but another input {count}; give it {count}, or one"
        )
    return [{name: each[number % len(each)] for name, each in shapes.items()} for number in range(count)]
