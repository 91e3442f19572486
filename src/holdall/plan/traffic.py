"""What a plan's transfers cost, found by playing them against the arithmetic on a disk that does one at a time."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from typing import NamedTuple

from holdall.plan.costs import TOLL, DiskCosts
from holdall.plan.problem import Block, Loop, Storage, streams_in

NARROWEST_PANEL_BYTES = 256


class Move(NamedTuple):
    """A transfer that starts before the block at `start`, and must be done before the one at `due`."""

    start: int
    due: int
    size: int
    writes: bool
    runs: int = 1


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


def _streamed(loop: Loop, position: int, panels: Mapping[Storage, int]) -> Iterator[Move]:
    for (_, whole, span_bytes, loads, stores), inner, repeats in streams_in([loop]):
        runs = span_bytes // panels[whole] if whole in panels else whole.size // span_bytes * inner.iterations
        for writes in [False] * loads + [True] * stores:
            yield Move(position, position, whole.size * repeats, writes, runs * repeats)


def simulate(blocks: Sequence[Block], moves: Iterable[Move], panels: Mapping[Storage, int], disk: DiskCosts) -> Traffic:
    starting: dict[int, list[Move]] = defaultdict(list)
    for move in sorted(moves, key=lambda move: (not move.writes, move.due)):
        starting[move.start].append(move)
    done_by: dict[int, float] = {}
    now = disk_free = toll = 0.0
    totals = [0, 0]

    def busy(move: Move) -> float:
        nonlocal toll
        totals[move.writes] += move.size
        toll += disk.takes_a_core * TOLL.of(move.size, writes=move.writes, runs=move.runs)
        return disk.of(move.size, writes=move.writes, runs=move.runs)

    for position, block in enumerate([*blocks, None]):
        now = max(now, done_by.get(position, 0.0))
        for move in starting.get(position, ()):
            disk_free = done_by[move.due] = max(disk_free, now) + busy(move)
        now = max(now, done_by.get(position, 0.0))
        if isinstance(block, Loop) and (streaming := sum(map(busy, _streamed(block, position, panels)))):
            hidden = min(streaming, block.seconds) * (1 - 1 / block.iterations) if block.slots == 2 else 0
            now = disk_free = max(now, disk_free) + block.seconds + streaming - hidden
        elif block:
            now += block.seconds
    return Traffic(totals[False], totals[True], now + toll)
