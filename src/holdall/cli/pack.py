"""`holdall pack`: offsets for a table of buffers."""

import time
from argparse import Namespace

from holdall.base.errors import BudgetError
from holdall.cli.result import Result
from holdall.io.atomic import atomic_write
from holdall.io.buffer_csv import format_buffers, read_buffers
from holdall.jobs.files import require_output
from holdall.plan.pack import FULL_EFFORT, pack
from holdall.report.terminal import counted, format_seconds


def main(arguments: Namespace) -> Result:
    table, capacity = read_buffers(arguments.buffers), arguments.capacity
    if arguments.output is not None:
        require_output(arguments.output, len(format_buffers(table, table.sizes)), [arguments.buffers])
    started = time.perf_counter()
    packing = pack(table.lower, table.upper, table.sizes, capacity=capacity, effort=FULL_EFFORT)
    seconds, arena, bound = time.perf_counter() - started, packing.arena_bytes, packing.max_live_bytes
    if capacity is not None and arena > capacity:
        reason = f"{bound} bytes are live at once" if bound > capacity else "the search found no packing"
        raise BudgetError(f"a capacity of {capacity} cannot be met: {reason}; --capacity {arena} works", arena)
    excess = f"{arena / bound - 1:.2%} above the {bound:,}" if arena > bound else "exactly the most"
    lines = [
        f"{counted(len(table.ids), 'buffer')} in {counted(arena, 'byte')}: {excess} that are live at once "
        f"({format_seconds(seconds)})"
    ]
    if arguments.output is not None:
        with atomic_write(arguments.output) as file:
            file.write(format_buffers(table, packing.offsets).encode())
        lines.append(f"saved {arguments.output}")
    return Result({"arena_bytes": arena, "max_live_bytes": bound, "plan_seconds": seconds}, lines)
