"""When each storage is in memory, and the transfers that move it out and back.

A storage must be in memory while a block uses it. The interval between two uses costs either memory or transfers; a
weight has one more, from the end of one run to the start of the next. Intervals are spent in memory in order of the
time that they save for the scarce memory that they take, and what room is left lets transfers overlap the arithmetic.
"""

import math
import mmap
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from holdall.ir.types import Array
from holdall.plan.alias import Roots
from holdall.plan.costs import DiskCosts
from holdall.plan.problem import Block, Home, Loop, Storage, Task, aligned, live_bytes
from holdall.plan.traffic import Move, panel_widths, simulate

TRANSFER_SHARES = (0.15, 0.08, 0.04)  # Of the room: what may be kept free for transfers in flight,
TRANSFER_BYTES = 96 << 20  # up to this much.
LEADS = (1, 3, 8)  # Every transfer gets its own duration to hide in, and then more, since it waits behind others.


@dataclass(eq=False, slots=True)
class Stay:
    """A stretch of blocks during which a storage has bytes in the arena. It is used from `first` to `last`.

    For its transfers' sake it holds them from `start` to `end`, which stay between `earliest` and `latest`.
    """

    root: Storage
    first: int
    last: int
    loaded: bool
    start: int
    end: int
    earliest: int
    latest: int
    stores: list[tuple[int, int | None]] = field(default_factory=list)  # After which block, and which next writes it.

    def moves(self) -> Iterator[Move]:
        if self.loaded:
            yield Move(self.start, self.first, self.root.size, writes=False)
        for write, rewrite in self.stores:
            yield Move(write + 1, self.end + 1 if rewrite is None else rewrite, self.root.size, writes=True)


@dataclass(eq=False, slots=True)
class Usage:
    """The positions of the blocks that use a root and its successors."""

    uses: list[int] = field(default_factory=list)
    writes: list[int] = field(default_factory=list)
    streamed: list[int] = field(default_factory=list)
    swaps: list[int] = field(default_factory=list)  # The writes after which it must leave memory.
    read_first: bool = False


class Interval(NamedTuple):
    """The blocks between two uses of a storage, which it spends in memory or on disk."""

    root: Storage
    after: int
    before: int


@dataclass(eq=False, slots=True)
class Residency:
    """What is in memory when, and what that costs."""

    pinned: list[Storage]  # In memory for the whole run, outside the arena.
    stays: list[Stay]
    fixed_bytes: int
    peak_bytes: int
    read_bytes: int
    written_bytes: int
    seconds: float


def movable_homes(spill: bool) -> tuple[Home, ...]:
    """The homes of the storages that can wait on disk."""
    return (Home.FILE, Home.TEMPORARY, Home.STATE) if spill else (Home.FILE,)


def pinned_bytes(storage: Storage) -> int:
    """The memory that a storage takes outside the arena. A mapped weight may start anywhere in a page."""
    if storage.home == Home.FILE:
        return aligned(storage.size + mmap.PAGESIZE - 1, mmap.PAGESIZE)
    return aligned(storage.size, mmap.PAGESIZE) if storage.home == Home.STATE else storage.size


def tile_spans(loop: Loop, roots: Roots) -> dict[Storage, list[int]]:
    """The first and last block of a loop's body that uses each tile, but for those of streams."""
    others = {roots[each] for each in (*loop.reads, *loop.writes, *(stream.tile for stream in loop.streams))}
    spans: dict[Storage, list[int]] = {}
    for position, block in enumerate(loop.body):
        for root in map(roots.__getitem__, block.reads + block.writes):
            if root not in others:
                spans.setdefault(root, [position, position])[1] = position
    return spans


def workspace_bytes(block: Block, roots: Roots) -> int:
    """What a block needs besides the storages that it reads and writes."""
    if isinstance(block, Task):
        return block.scratch
    live = np.array([workspace_bytes(each, roots) for each in block.body])
    for root, (first, last) in tile_spans(block, roots).items():
        live[first : last + 1] += aligned(root.size)
    return int(live.max()) + block.slots * sum(aligned(root.size) for root in {roots[s.tile] for s in block.streams})


class Timeline:
    """The memory that a list of blocks needs at each of them, with every interval kept and with none."""

    def __init__(self, blocks: Sequence[Block], roots: Roots, disk: DiskCosts, spill: bool) -> None:
        self.blocks, self.roots, self.disk = blocks, roots, disk
        self.usages = _usages(blocks, roots)
        self.clock = np.cumsum([0.0, *(block.seconds for block in blocks)])
        movable = movable_homes(spill)
        self.fixed = [root for root in self.usages if root.home not in (Home.TEMPORARY, *movable)]
        self.fixed_bytes = sum(pinned_bytes(root) for root in self.fixed if root.home != Home.FEED)
        never_whole = {root for root, usage in self.usages.items() if root.home == Home.TEMPORARY and not usage.uses}
        self.panels = panel_widths(blocks, never_whole)
        self.intervals: list[Interval] = []
        self.swaps: list[Interval] = []  # Never kept.
        self.pinnable: list[Storage] = []
        spans: list[tuple[int, int, int]] = []
        for root, usage in self.usages.items():
            if not usage.uses or root.home not in (Home.TEMPORARY, *movable):
                continue
            if root.home != Home.TEMPORARY and not usage.streamed:
                self.pinnable.append(root)
            intervals = [Interval(root, a, b) for a, b in pairwise(usage.uses) if b > a + 1 and root.home in movable]
            swaps = [Interval(root, a, b) for a, b in pairwise(usage.uses) if a in usage.swaps] if usage.swaps else []
            self.intervals += [interval for interval in intervals if interval not in swaps]
            self.swaps += swaps
            intervals += [interval for interval in swaps if interval not in intervals]
            spans.append((usage.uses[0], usage.uses[-1] + 1, aligned(root.size)))
            spans += [(interval.after + 1, interval.before, -aligned(root.size)) for interval in intervals]
        self.needed = live_bytes(spans, len(blocks))
        self._workspaces = [workspace_bytes(block, roots) for block in blocks]
        self.needed[:-1] += np.array(self._workspaces, np.int64)
        self.floor_bytes = self.fixed_bytes + int(self.needed.max())

    @property
    def widest_bytes(self) -> int:
        """What the largest block needs by itself, which no recomputing can lower."""
        widths, fixed = list(self._workspaces), set(self.fixed)
        for root, usage in self.usages.items():
            for position in () if root in fixed else usage.uses:
                widths[position] += root.size
        return self.fixed_bytes + max(widths, default=0)

    def _wanted(self) -> Array:
        """The memory needed with every interval kept and every weight pinned."""
        spans = [(after + 1, before, aligned(root.size)) for root, after, before in self.intervals]
        for root in self.pinnable:
            uses = self.usages[root].uses
            spans.append((uses[0], uses[-1] + 1, -aligned(root.size)))
        return np.asarray(self.needed + live_bytes(spans, len(self.blocks)) + sum(map(pinned_bytes, self.pinnable)))

    def _by_worth(self, shortage: Array) -> list[Interval | Storage]:
        """Sorts the intervals to keep and the weights to pin, by the time saved for the scarce memory taken."""
        scarcity = np.concatenate([[0], np.cumsum(np.maximum(shortage, 0) + 1)]).tolist()

        def worth(choice: Interval | Storage) -> float:
            if isinstance(choice, Interval):
                root, scarce = choice.root, scarcity[choice.before] - scarcity[choice.after + 1]
            else:
                root, scarce = choice, scarcity[-1]
            stored = root.home == (Home.TEMPORARY if isinstance(choice, Interval) else Home.STATE)
            saving = self.disk.of(root.size, writes=False) + stored * self.disk.of(root.size, writes=True)
            return float(saving / (root.size + 1) / scarce)

        choices: list[Interval | Storage] = [*self.intervals, *self.pinnable]
        return sorted(choices, key=worth, reverse=True)

    def _keep(self, live: Array, room: float, share: float) -> tuple[set[Interval], list[Storage]]:
        """Chooses the intervals and weights to keep, and adds them to `live`."""
        wanted = self._wanted()
        if wanted.max() <= room:
            live[:] = wanted
            return set(self.intervals), self.pinnable
        room -= min(share * room, TRANSFER_BYTES)
        kept: set[Interval] = set()
        pinned = []
        inner: dict[Storage, list[Interval]] = {root: [] for root in self.pinnable}
        for interval in self.intervals:
            inner.get(interval.root, []).append(interval)
        for choice in self._by_worth(wanted - room):
            if isinstance(choice, Interval):
                stretch, size = live[choice.after + 1 : choice.before], aligned(choice.root.size)
                if choice not in kept and stretch.max() + size <= room:
                    stretch += size
                    kept.add(choice)
                continue
            uses, size, extra = self.usages[choice].uses, aligned(choice.size), pinned_bytes(choice)
            absent = [live[: uses[0]], live[uses[-1] + 1 :]]
            absent += [live[each.after + 1 : each.before] for each in inner[choice] if each not in kept]
            if max(stretch.max(initial=0) for stretch in absent) + extra <= room:
                for stretch in absent:
                    stretch += size
                live += extra - size
                kept.update(inner[choice])
                pinned.append(choice)
        return kept, pinned

    def _stays(self, root: Storage, dropped: Sequence[Interval]) -> Iterator[Stay]:
        usage, end = self.usages[root], len(self.blocks)
        firsts = [usage.uses[0], *(interval.before for interval in dropped)]
        lasts = [*(interval.after for interval in dropped), usage.uses[-1]]
        from_disk = [*firsts[1:], *usage.streamed, *[end] * (root.home == Home.STATE)]
        for first, last, previous, following in zip(firsts, lasts, [-1, *lasts], [*firsts[1:], end], strict=False):
            # It cannot be loaded before it is on disk.
            earliest = 1 + max([previous, *(position for position in usage.streamed if position < first)])
            stay = Stay(root, first, last, previous >= 0 or usage.read_first, first, last, earliest, following - 1)
            for write, rewrite in zip(usage.writes, [*usage.writes[1:], end], strict=False):
                if first <= write <= last and any(write < position <= rewrite for position in from_disk):
                    stay.stores.append((write, rewrite if rewrite <= last else None))
            yield stay

    def _overlap(self, stays: Sequence[Stay], live: Array, room: float, leads: Sequence[int]) -> None:
        """Starts loads early and ends stores late, where there is room."""
        clock = self.clock.tolist()

        def stretched(stay: Stay, writes: bool, lead: int) -> bool:
            size = aligned(stay.root.size)
            seconds = lead * self.disk.of(size, writes=writes)
            if writes:
                end = min(bisect_left(clock, clock[stay.stores[-1][0] + 1] + seconds), stay.latest + 1)
                stretch = live[stay.end + 1 : end]
            else:
                start = max(bisect_right(clock, clock[stay.first] - seconds) - 1, stay.earliest)
                stretch = live[start : stay.start][::-1]
            count = next((index for index, held in enumerate(stretch.tolist()) if held + size > room), len(stretch))
            if count:
                stretch[:count] += size
                stay.start, stay.end = (stay.start, stay.end + count) if writes else (stay.start - count, stay.end)
            return count == len(stretch)

        wishes = [(stay, False) for stay in stays if stay.loaded] + [(stay, True) for stay in stays if stay.stores]
        wishes.sort(key=lambda wish: wish[0].last if wish[1] else wish[0].first)
        for lead in leads:
            wishes = [wish for wish in wishes if stretched(*wish, lead)]

    def residency(self, capacity: float, share: float = TRANSFER_SHARES[0], leads: Sequence[int] = LEADS) -> Residency:
        """The cheapest residency that it finds within `capacity`, or one at `floor_bytes` if that is larger."""
        live, room = self.needed.copy(), max(capacity, self.floor_bytes) - self.fixed_bytes
        kept, pinned = self._keep(live, room, share)
        dropped: dict[Storage, list[Interval]] = {root: [] for root, usage in self.usages.items() if usage.uses}
        for root in self.fixed + pinned:
            dropped.pop(root, None)
        for interval in self.intervals + self.swaps:
            if interval not in kept:
                dropped[interval.root].append(interval)
        stays = [stay for root, intervals in dropped.items() for stay in self._stays(root, sorted(intervals))]
        if capacity == math.inf:
            room = live.max()  # Or a swap's transfers would take back the memory that it frees.
        self._overlap(stays, live, room, leads)
        traffic = simulate(self.blocks, (move for stay in stays for move in stay.moves()), self.panels, self.disk)
        fixed_bytes = self.fixed_bytes + sum(map(pinned_bytes, pinned))
        return Residency(self.fixed + pinned, stays, fixed_bytes, self.fixed_bytes + int(live.max()), *traffic)


def _usages(blocks: Sequence[Block], roots: Roots) -> dict[Storage, Usage]:
    usages: dict[Storage, Usage] = {}

    def usage_of(storage: Storage) -> Usage:
        return usages.get(roots[storage]) or usages.setdefault(roots[storage], Usage())

    for position, block in enumerate(blocks):
        for storages, writes in ((block.reads, False), (block.writes, True)):
            for usage in map(usage_of, storages):
                if not usage.uses:
                    usage.read_first = not writes
                if usage.uses[-1:] != [position]:
                    usage.uses.append(position)
                if writes and usage.writes[-1:] != [position]:
                    usage.writes.append(position)
        for storage in block.writes:
            if storage.swapped:
                usage_of(storage).swaps.append(position)
        for storage in block.loads + block.stores:
            usage_of(storage).streamed.append(position)
    return usages
