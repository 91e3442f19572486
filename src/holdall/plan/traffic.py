"""What a plan's transfers cost, found by playing them against the arithmetic on a disk that does one at a time."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import NamedTuple

import numpy as np

from holdall.ir.types import Array
from holdall.plan.costs import TOLL, DiskCosts
from holdall.plan.problem import Block, Loop, Repeat, Storage, run_counts, streams_in

NARROWEST_PANEL_BYTES = 256


class Moves(NamedTuple):
    """Transfers, each of which starts before the block at `start` and must be done before the one at `due`."""

    stay: Array
    start: Array
    due: Array
    size: Array
    writes: Array
    times: Array  # How often it is made in a run.


class Traffic(NamedTuple):
    read_bytes: int
    written_bytes: int
    seconds: float  # Of the whole run, arithmetic included.


def panel_widths(blocks: Iterable[Block], never_whole: Set[Storage]) -> dict[Storage, int]:
    """The panel width of each temporary that is always streamed along one inner axis, so a piece is one run."""
    cuts: dict[Storage, set[tuple[int, int]]] = defaultdict(set)
    unsuited = set()
    for stream, loop, _ in streams_in(blocks):
        if stream.whole in never_whole and stream.span_bytes < stream.whole.size:
            cuts[stream.whole].add((stream.span_bytes, stream.span_bytes // loop.units * loop.piece))
        else:
            unsuited.add(stream.whole)
    widths = {each: math.gcd(*(width for _, width in cuts[each])) for each in cuts if each not in unsuited}
    alike = (each for each in widths if len({span for span, _ in cuts[each]}) == 1)
    return {each: widths[each] for each in alike if widths[each] >= NARROWEST_PANEL_BYTES}


class Player:
    """Plays a list of blocks, with the streams of its loops, against any transfers between them."""

    def __init__(
        self, blocks: Sequence[Block], repeats: Sequence[Repeat], panels: Mapping[Storage, int], disk: DiskCosts
    ) -> None:
        self._repeats, self._disk, counts = repeats, disk, run_counts(repeats, len(blocks))
        self._seconds = [*(block.seconds for block in blocks), 0.0]
        self._streams = [False] * len(self._seconds)  # Such a loop first waits for the disk, and then has it alone.
        self._bytes, self._toll = [0, 0], 0.0
        for position, loop in enumerate(blocks):
            if isinstance(loop, Loop):
                streaming = self._streaming(loop, int(counts[position]), panels)
                hidden = min(streaming, loop.seconds) * (1 - 1 / loop.iterations) if loop.slots == 2 else 0
                self._seconds[position] += streaming - hidden
                self._streams[position] = streaming > 0

    def _streaming(self, loop: Loop, count: int, panels: Mapping[Storage, int]) -> float:
        """Counts the streams of a loop that runs `count` times, and returns how long one run keeps the disk busy."""
        seconds = 0.0
        for (_, whole, span_bytes, loads, stores), inner, repeats in streams_in([loop]):
            runs = span_bytes // panels[whole] if whole in panels else whole.size // span_bytes * inner.iterations
            for writes in [False] * loads + [True] * stores:
                self._bytes[writes] += whole.size * repeats * count
                self._toll += TOLL.of(whole.size, writes=writes, runs=runs) * repeats * count
                seconds += self._disk.of(whole.size, writes=writes, runs=runs) * repeats
        return seconds

    def played(self, moves: Moves) -> Traffic:
        order = np.lexsort((moves.due, ~moves.writes, moves.start))
        starts, dues = [*moves.start[order].tolist(), -1], moves.due[order].tolist()
        busy = self._disk.of_each(moves.size, moves.writes)[order].tolist()
        done_by, arrivals = [0.0] * len(self._seconds), []
        now, disk_free, index = 0.0, 0.0, 0
        for position, (seconds, streams) in enumerate(zip(self._seconds, self._streams, strict=True)):
            arrivals.append(now)
            if done_by[position] > now:
                now = done_by[position]
            if starts[index] == position:
                disk_free = max(disk_free, now)
                while starts[index] == position:
                    disk_free = done_by[dues[index]] = disk_free + busy[index]
                    index += 1
                now = max(now, done_by[position])
            if streams:
                now = disk_free = max(now, disk_free) + seconds
            else:
                now += seconds
        now += sum((arrivals[each.end] - arrivals[each.start]) * (each.iterations - 1) for each in self._repeats)
        toll = self._toll + float((TOLL.of_each(moves.size, moves.writes) * moves.times).sum())
        moved = moves.size * moves.times
        read_bytes, written_bytes = int(moved[~moves.writes].sum()), int(moved[moves.writes].sum())
        return Traffic(
            self._bytes[0] + read_bytes, self._bytes[1] + written_bytes, now + toll * self._disk.takes_a_core
        )
